from itertools import product

import numpy as np
import pandas as pd
import pytest
from fairlearn.postprocessing import ThresholdOptimizer as FairlearnOptimizer
from scipy.optimize import minimize
from scipy.special import expit
from scored import make_scores, measure_thresholds
from sklearn.linear_model import LogisticRegression

from fairveil import InputError, fit_randomised, fit_thresholds
from fairveil.mechanisms.metrics.confusion import ErrorCosts
from fairveil.mechanisms.thresholds import equalised_odds
from fairveil.mechanisms.thresholds.constraints import CONSTRAINTS
from fairveil.mechanisms.thresholds.optimizer import ThresholdOptimizer


@pytest.mark.parametrize("constraint", ["dp", "eop", "pp", "eo"])
@pytest.mark.parametrize(("group_count", "rows"), [(2, 30), (3, 12), (4, 8)])
def test_thresholds_equal_brute_force(constraint, group_count, rows):
    rng = np.random.default_rng(group_count)
    for _ in range(12):
        data = scores, _, groups = make_scores(rng, group_count, rows, levels=rng.choice([1, 2, 5]))
        candidates = [[*np.unique(scores[groups == g]), np.inf] for g in range(group_count)]
        options = [measure_thresholds(*data, choice, constraint) for choice in product(*candidates)]
        optimizer = ThresholdOptimizer.from_scores(*data, range(group_count))
        for tolerance in (0, 0.01, 0.1, 0.25, 0.5):
            feasible = [(-correct, gap) for correct, gap in options if gap <= tolerance + 1e-12]
            fit = optimizer.find_optimum(CONSTRAINTS[constraint], tolerance)
            if not feasible:
                assert fit is None
                continue
            correct, gap = measure_thresholds(*data, fit.thresholds, constraint)
            assert (-correct, gap) == pytest.approx(min(feasible), abs=1e-12)
            assert (fit.accuracy, fit.gap) == pytest.approx((correct / len(scores), gap))


def test_none_is_the_best_common_threshold():
    scores, labels, groups = make_scores(np.random.default_rng(0), 3, 60, levels=3)
    fit = ThresholdOptimizer.from_scores(scores, labels, groups, "abc").find_optimum(
        CONSTRAINTS["none"], 0
    )
    best = max(((scores >= threshold) == labels).mean() for threshold in [*scores, np.inf])
    assert len(set(fit.thresholds)) == 1
    assert ((scores >= fit.thresholds[0]) == labels).mean() == best == fit.accuracy


def test_thinned_equalised_odds_is_feasible_and_close_to_exact(monkeypatch):
    data = make_scores(np.random.default_rng(1), 2, 20_000)
    exact = ThresholdOptimizer.from_scores(*data, "ab").find_optimum(CONSTRAINTS["eo"], 0.05)
    monkeypatch.setattr(equalised_odds, "MAX_PAIRS", 0)
    thinned = ThresholdOptimizer.from_scores(*data, "ab").find_optimum(CONSTRAINTS["eo"], 0.05)
    assert measure_thresholds(*data, thinned.thresholds, "eo")[1] <= 0.05
    assert exact.accuracy - 5e-4 <= thinned.accuracy <= exact.accuracy


def test_thresholds_lie_midway_even_between_neighbouring_floats():
    low = 1.0
    scores = [4, 2, np.nextafter(low, 2), low]
    rule = fit_thresholds(scores, [1, 0, 1, 0], list("aabb"))
    assert rule.thresholds["a"] == 3
    assert rule.predict(scores, list("aabb")).tolist() == [True, False, True, False]


def make_degenerate_data():
    """Only accepting everyone or nobody gives these two groups the same rate to within 0.01."""
    return [3, 2, 1, 2, 1], [1, 1, 0, 1, 0], list("aaabb")


def test_degenerate_tolerance_raises_with_the_smallest_useful_one():
    with pytest.raises(InputError, match=r"smallest useful tolerance is 0\.1667"):
        fit_thresholds(*make_degenerate_data(), tolerance=0.01)
    assert fit_thresholds(*make_degenerate_data(), tolerance=0.1667).accuracy == 1


def test_degenerate_default_tolerance_is_relaxed_with_a_warning():
    with pytest.warns(UserWarning, match=r"relaxed to 0\.1667"):
        assert fit_thresholds(*make_degenerate_data()).gap == pytest.approx(1 / 6)


def test_any_column_shape_and_label_encoding():
    scores, labels, groups = make_scores(np.random.default_rng(0), 2, 300)
    expected = fit_thresholds(scores, labels, groups)
    strings = pd.Series(np.where(labels, "yes", "no"))
    assert fit_thresholds(scores[:, None], strings, list(groups), favourable="yes") == expected


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1, 2], [0, 1], ["a", "a"]), {}, "two or more"),
        (([1, 2], ["yes", "no"], ["a", "b"]), {}, "favourable=1"),
        (([1, 2], [0, 1], ["a", None]), {}, "groups: 1 missing"),
        (([1, np.inf], [0, 1], ["a", "b"]), {}, "finite"),
        (([1, 2, 3], [0, 1], ["a", "b"]), {}, "lengths differ"),
        ((pd.Series([1, 2]), pd.Series([0, 1], [1, 0]), ["a", "b"]), {}, "different indexes"),
        (([1, 2], [0, 1], ["a", "b"]), {"constraint": "eop"}, "'a' has no training row"),
        (([1, 2], [0, 1], ["a", "b"]), {"constraint": "eopp"}, "Did you mean 'eop'"),
        (([1, 2], [0, 1], ["a", "b"]), {"tolerance": -1}, "0 or more"),
    ],
)
def test_invalid_input_is_rejected(arguments, options, message):
    with pytest.raises(InputError, match=message):
        fit_thresholds(*arguments, **options)


def test_an_unseen_group_is_refused():
    rule = fit_thresholds([4, 2, 1, -1], [1, 0, 1, 0], list("aabb"))
    with pytest.raises(InputError, match="'c' did not occur in fitting"):
        rule.predict([1], ["c"])


def enumerate_thresholds(scores, groups):
    return product(*([*np.unique(scores[groups == g]), np.inf] for g in np.unique(groups)))


@pytest.mark.parametrize("constraint", ["dp", "eop", "pp", "eo"])
@pytest.mark.parametrize("group_count", [2, 3])
def test_weights_and_unequal_costs_equal_brute_force(constraint, group_count):
    rng = np.random.default_rng(group_count)
    for _ in range(8):
        data = scores, labels, groups = make_scores(rng, group_count, 12, levels=3)
        weights, costs = rng.lognormal(size=len(scores)), ErrorCosts(*rng.lognormal(size=2))

        def compute_cost(thresholds):
            wrong = (scores >= np.asarray(thresholds)[groups]) != labels
            return weights @ (wrong * np.where(labels, *costs[::-1]))

        feasible = [
            compute_cost(choice)
            for choice in enumerate_thresholds(scores, groups)
            if measure_thresholds(*data, choice, constraint, weights)[1] <= 0.2
        ]
        optimizer = ThresholdOptimizer.from_scores(*data, range(group_count), weights, costs)
        fit = optimizer.find_optimum(CONSTRAINTS[constraint], 0.2)
        assert (compute_cost(fit.thresholds) if fit else None) == pytest.approx(
            min(feasible, default=None)
        )


def test_integer_weights_equal_repeated_rows():
    rng = np.random.default_rng(0)
    data = make_scores(rng, 3, 300)
    weights = rng.integers(4, size=len(data[0]))
    repeated = fit_thresholds(*(np.repeat(column, weights) for column in data))
    assert fit_thresholds(*data, sample_weight=weights) == repeated


@pytest.mark.parametrize("seed", range(6))
def test_never_worse_than_the_papers_grid_and_nelder_mead(seed):
    scores, labels, groups = make_scores(np.random.default_rng(seed), 2, 400)
    data = expit(scores - 0.5), labels, groups

    def count_errors(thresholds):
        correct, gap = measure_thresholds(*data, thresholds, "dp")
        return len(labels) - correct if gap <= 0.01 else 2 * len(labels) + gap

    start = min(product(np.linspace(0, 1, 51), repeat=2), key=count_errors)
    reference_errors = minimize(count_errors, start, method="Nelder-Mead").fun
    assert (
        count_errors(list(fit_thresholds(*data).thresholds.values()))
        <= reference_errors
        < len(labels)
    )


@pytest.mark.parametrize("rate", ["acceptance", "tpr", "accuracy"])
@pytest.mark.parametrize("group_count", [2, 3])
def test_maximin_equals_brute_force_and_never_levels_down(rate, group_count):
    rng = np.random.default_rng(group_count)
    constraint = CONSTRAINTS["maximin" if rate == "acceptance" else f"maximin_{rate}"]
    for tolerance in (0, 0, 0.03, 0.05, 0.1, 0.3):
        data = scores, labels, groups = make_scores(rng, group_count, 14, levels=3)

        def evaluate_thresholds(thresholds):
            accepted = scores >= np.asarray(thresholds)[groups]
            correct = accepted == labels
            mask = labels if rate == "tpr" else np.ones_like(labels)
            hits = correct if rate == "accuracy" else accepted & mask
            return np.bincount(groups, hits) / np.bincount(groups, mask), correct.mean()

        optimizer = ThresholdOptimizer.from_scores(*data, range(group_count))
        before, accuracy = evaluate_thresholds(optimizer.common_solution.thresholds)
        allowed = [
            (rates.min(), correct)
            for rates, correct in map(evaluate_thresholds, enumerate_thresholds(scores, groups))
            if (rates >= before).all() and correct >= accuracy - tolerance - 1e-12
        ]
        rates, correct = evaluate_thresholds(
            optimizer.find_optimum(constraint, tolerance).thresholds
        )
        assert (rates >= before).all()
        assert (rates.min(), correct) == max(allowed)


def test_user_rate_is_equalised_like_a_built_in_one():
    data = make_scores(np.random.default_rng(0), 3, 200)
    rule = fit_thresholds(*data, constraint=lambda tp, fn, fp, tn: tp / (tp + fp))
    assert rule.thresholds == fit_thresholds(*data, constraint="pp").thresholds


def test_rate_that_is_undefined_at_most_thresholds():
    def compute_top_precision(tp, fn, fp, tn):
        return np.where(tp + fp <= 30, tp / (tp + fp), np.nan)

    data = scores, labels, groups = make_scores(np.random.default_rng(0), 2, 50_000)
    rule = fit_thresholds(*data, constraint=compute_top_precision, tolerance=0.05)
    top_scores = [np.sort(scores[groups == group])[-30:] for group in (0, 1)]
    best = max(
        correct
        for correct, gap in (measure_thresholds(*data, c, "pp") for c in product(*top_scores))
        if gap <= 0.05
    )
    assert rule.accuracy == best / len(labels)


@pytest.mark.parametrize(
    ("constraint", "fairlearn_name"),
    [("dp", "demographic_parity"), ("eop", "true_positive_rate_parity"), ("eo", "equalized_odds")],
)
def test_randomised_rule_is_exact_and_as_accurate_as_fairlearn(constraint, fairlearn_name):
    data = scores, labels, groups = make_scores(np.random.default_rng(0), 3, 500, levels=4)
    rule = fit_randomised(*data, constraint=constraint, tolerance=0)
    probabilities = rule.chance(scores, groups)
    for mask in {"dp": [labels | True], "eop": [labels], "eo": [labels, ~labels]}[constraint]:
        assert np.ptp(np.bincount(groups, probabilities * mask) / np.bincount(groups, mask)) < 1e-7
    assert rule.accuracy == pytest.approx(np.where(labels, probabilities, 1 - probabilities).mean())
    assert max(map(len, rule.steps.values())) <= 3

    inputs = scores[:, None]
    reference = FairlearnOptimizer(estimator=LogisticRegression(), constraints=fairlearn_name)
    reference.fit(inputs, 1 * labels, sensitive_features=groups)
    expected = reference._pmf_predict(inputs, sensitive_features=groups)[
        np.arange(len(labels)), 1 * labels
    ]
    assert expected.mean() - 1e-9 <= rule.accuracy <= expected.mean() + 1e-3
    exact = fit_thresholds(*data, constraint=constraint, tolerance=0.2)
    assert (
        fit_randomised(*data, constraint=constraint, tolerance=0.2).accuracy
        >= exact.accuracy - 1e-9
    )


def test_binary_scores_need_randomisation_and_the_seed_fixes_the_draws():
    labels, groups = np.r_[np.arange(500) < 300, np.arange(500) < 200], np.repeat([0, 1], 500)
    with pytest.raises(InputError, match=r"smallest useful tolerance is 0\.2"):
        fit_thresholds(1 * labels, labels, groups, tolerance=0.01)
    first, repeated, reseeded = (
        fit_randomised(1 * labels, labels, groups, tolerance=0, seed=seed) for seed in (0, 0, 1)
    )
    assert first.accuracy == pytest.approx(0.9)
    batched = first.predict(1 * labels, groups)
    sequential = [repeated.predict([1 * y], [g])[0] for y, g in zip(labels, groups, strict=True)]
    assert batched.tolist() == sequential != reseeded.predict(1 * labels, groups).tolist()
    assert abs(batched[:500].mean() - batched[500:].mean()) < 0.06


def test_seeded_randomised_rule_predicts_deterministically():
    scores, labels, groups = make_scores(np.random.default_rng(0), 2, 4000, levels=0.5)
    rule, person_ids = fit_randomised(scores, labels, groups, tolerance=0), np.arange(len(scores))
    probabilities = rule.chance(scores, groups)
    is_random = (probabilities > 0) & (probabilities < 1)
    for person in (None, person_ids):
        accepted = rule.predict(scores, groups, person)
        assert (accepted == rule.predict(scores, groups, person)).all()
        assert accepted[is_random].mean() == pytest.approx(
            probabilities[is_random].mean(), abs=0.04
        )
    assert (rule.predict(scores[::-7], groups[::-7], person_ids[::-7]) == accepted[::-7]).all()


@pytest.mark.parametrize("fit", [fit_thresholds, fit_randomised])
def test_named_group_columns_are_matched_by_name(fit):
    scores, labels, groups = make_scores(np.random.default_rng(0), 4, 400)
    columns = pd.DataFrame({"old": groups % 2, "foreign": groups // 2})
    rule = fit(scores, labels, columns)
    assert (
        rule.predict(scores, columns[["foreign", "old"]]) == rule.predict(scores, columns)
    ).all()
    with pytest.raises(InputError, match="columns in fitting were 'old', 'foreign'"):
        rule.predict(scores, columns.rename(columns={"old": "young"}))


def test_scores_that_rank_the_label_backwards_are_refused():
    scores, labels, groups = make_scores(np.random.default_rng(0), 2, 300)
    with pytest.raises(InputError, match="backwards"):
        fit_thresholds(-scores, labels, groups)
