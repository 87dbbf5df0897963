"""`FairClassifier` compared with fairlearn's `ExponentiatedGradient`, on held-out rows."""

import os
import time
from pathlib import Path

import lightgbm
import numpy as np
from fairlearn.reductions import DemographicParity, ExponentiatedGradient
from sklearn.linear_model import LogisticRegression

import fairveil
from fairveil.mechanisms.scorers.linear import DesignMatrixEncoder
from fairveil.scenarios.tables.builder import load_table

SPLITS, TOLERANCE = 10, 0.01
BANK = {"label": "y", "favourable": "yes", "group": "marital", "mutable": [], "missing": []}


def compute_accuracy_and_gap(probabilities, rows):
    """Return the expected accuracy and DP gap on `rows`, since fairlearn's model is randomised."""
    by_group = np.bincount(rows.groups, probabilities) / np.bincount(rows.groups)
    return np.where(rows.labels, probabilities, 1 - probabilities).mean(), np.ptp(by_group)


def evaluate_split(table, scorer, seed):
    """Return accuracy, gap and seconds for fairveil at two tolerances, and then for fairlearn."""
    held_out = table.draw_held_out_mask(np.random.default_rng(seed))
    training, test = table.select_rows(~held_out), table.select_rows(held_out)
    frames = [rows.features.drop(columns=list(table.group_columns)) for rows in (training, test)]
    labels, groups = 1 * training.labels, training.groups

    def evaluate_fairveil(tolerance):
        model = fairveil.FairClassifier(scorer, tolerance=tolerance, acceptance="free")
        start = time.perf_counter()
        model.fit(frames[0], labels, sensitive_features=groups)
        seconds = time.perf_counter() - start
        return *compute_accuracy_and_gap(model.predict(frames[1]), test), seconds

    results = *evaluate_fairveil(TOLERANCE), *evaluate_fairveil(4 * TOLERANCE)
    learner = lightgbm.LGBMClassifier(verbose=-1)
    if scorer == "logistic":
        learner = LogisticRegression(solver="newton-cholesky")
        frames = list(map(DesignMatrixEncoder(frames[0]).build_dense_matrix, frames))
    # fairlearn bounds each group's distance from the mean, which is about half of a gap.
    reduction = ExponentiatedGradient(learner, DemographicParity(difference_bound=TOLERANCE / 2))
    start = time.perf_counter()
    reduction.fit(frames[0], labels, sensitive_features=groups)
    seconds = time.perf_counter() - start
    return (
        *results,
        *compute_accuracy_and_gap(reduction._pmf_predict(frames[1])[:, 1], test),
        seconds,
    )


def run_benchmark():
    """Print the mean results over `SPLITS` splits, for each data set and learner."""
    print(f"\nDP within {TOLERANCE}, held out, over {SPLITS} splits: accuracy, gap and seconds")
    bank = BANK | {"file": Path(os.environ.get("FAIRVEIL_DATA", ""), "bank.csv")}
    sources = {"adult": {"dataset": "adult"}, "credit": {"dataset": "credit"}, "bank": bank}
    for name, source in sources.items():
        table = load_table(fairveil.load_scenario({"population": source}).population)
        for scorer in ("logistic", "boosting"):
            splits = [evaluate_split(table, scorer, seed) for seed in range(SPLITS)]
            tight, loose, baseline = np.mean(splits, axis=0).reshape(3, 3)
            # Interpolate fairveil's accuracy at fairlearn's gap, with a slope of at least 0.
            slope = max(loose[0] - tight[0], 0) / max(loose[1] - tight[1], TOLERANCE)
            advantage = tight[0] + slope * (baseline[1] - tight[1]) - baseline[0]
            figures = "; fairlearn ".join(
                f"{a:.4f} {g:.4f} {s:5.2f}" for a, g, s in (tight, baseline)
            )
            print(
                f"  {name:7}{scorer:9} fairveil {figures}; at its gap {advantage:+.4f}, "
                f"{baseline[2] / tight[2]:.1f}x as fast"
            )
