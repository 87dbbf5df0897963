"""The threshold search and the bootstrap, compared with fairlearn and OxonFair."""

import time

import numpy as np
import oxonfair
from fairlearn import metrics
from fairlearn.postprocessing import ThresholdOptimizer
from scipy.special import expit
from sklearn.base import BaseEstimator

import fairveil

ROWS, BOOTSTRAP_ROWS, RESAMPLES, FAIRLEARN_RESAMPLES = 1_000_000, 100_000, 1000, 20


class IdentityEstimator(BaseEstimator):
    """A prefitted estimator that returns its only input as the score."""

    def fit(self, X, y):
        return self

    def __sklearn_is_fitted__(self):
        return True

    def predict(self, X):
        return X[:, 0]


def generate_table(row_count: int, group_count: int) -> tuple:
    """Return synthetic scores, labels and groups."""
    rng = np.random.default_rng(group_count)
    groups = rng.integers(group_count, size=row_count)
    scores = expit(rng.normal(-groups / group_count, 1.3))
    return scores, 1 * (rng.random(row_count) < scores), groups


def measure_min_time(repeat_count: int, function) -> tuple:
    """Return the minimum seconds of `repeat_count` calls to `function`, and its last result."""
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def compare_thresholds(group_count: int) -> None:
    """Print each toolkit's time, accuracy and gap under demographic parity."""
    data = scores, labels, groups = generate_table(ROWS, group_count)
    inputs, oxonfair_data = (
        scores[:, None],
        oxonfair.DataDict(labels, np.c_[1 - scores, scores], groups),
    )

    def fit_fairlearn():
        estimator = ThresholdOptimizer(
            estimator=IdentityEstimator(), prefit=True, predict_method="predict", tol=0.01
        )
        return estimator.fit(inputs, labels, sensitive_features=groups)

    def fit_oxonfair():
        estimator, rates = oxonfair.FairPredictor(None, oxonfair_data), oxonfair.group_metrics
        estimator.fit(rates.accuracy, rates.pos_pred_rate.max_diff, 0.01)
        return estimator

    print(f"\nDemographic parity within 0.01, {ROWS:,} rows, {group_count} groups")
    fairveil_seconds, rule = measure_min_time(5, lambda: fairveil.fit_thresholds(*data))
    fairlearn_seconds, optimizer = measure_min_time(1, fit_fairlearn)
    oxonfair_seconds, predictor = measure_min_time(3 if group_count == 2 else 1, fit_oxonfair)
    for name, seconds, decisions in (
        ("fairveil", fairveil_seconds, rule.predict(scores, groups)),
        (
            "fairlearn",
            fairlearn_seconds,
            optimizer.predict(inputs, sensitive_features=groups, random_state=0),
        ),
        ("OxonFair", oxonfair_seconds, predictor.predict(oxonfair_data)),
    ):
        gap = np.ptp(np.bincount(groups, decisions) / np.bincount(groups))
        outcome = f"accuracy {np.mean(decisions == labels):.6f}, gap {gap:.4f}"
        print(f"  {name:10}{seconds:8.3f} s {seconds / fairveil_seconds:7.1f}x  {outcome}")
    fixed_rate_seconds, _ = measure_min_time(
        3, lambda: fairveil.fit_thresholds(*data, acceptance=0.7)
    )
    ratio = fixed_rate_seconds / fairveil_seconds
    print(f"  fairveil, accepting 70%: {fixed_rate_seconds:.3f} s, {ratio:.1f}x its free search")


def compare_bootstrap() -> None:
    """Print the time of a bootstrap. fairlearn's is extrapolated from fewer resamples."""
    scores, labels, groups = generate_table(BOOTSTRAP_ROWS, 2)
    decisions = 1 * (scores > 0.5)
    rates = {"acceptance": metrics.selection_rate, "tpr": metrics.true_positive_rate}
    data = {"y_true": labels, "y_pred": decisions, "sensitive_features": groups}
    fairveil_seconds, _ = measure_min_time(
        5, lambda: fairveil.measure(labels, decisions, groups, resamples=RESAMPLES)
    )
    measured_seconds, _ = measure_min_time(
        1,
        lambda: metrics.MetricFrame(
            metrics=rates, **data, n_boot=FAIRLEARN_RESAMPLES, ci_quantiles=[0.025, 0.975]
        ),
    )
    fairlearn_seconds = measured_seconds * RESAMPLES / (FAIRLEARN_RESAMPLES + 1)
    print(f"\n{RESAMPLES:,} resamples of {BOOTSTRAP_ROWS:,} rows")
    print(f"  fairveil, every measure  {fairveil_seconds:8.3f} s")
    print(
        f"  fairlearn, two rates     {fairlearn_seconds:8.3f} s "
        f"{fairlearn_seconds / fairveil_seconds:,.0f}x (scaled from {FAIRLEARN_RESAMPLES})"
    )


def run_benchmark() -> None:
    """Compare the threshold search for 2 and 5 groups, and then the bootstrap."""
    compare_thresholds(2)
    compare_thresholds(5)
    compare_bootstrap()
