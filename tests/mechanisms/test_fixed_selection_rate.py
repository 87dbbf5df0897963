from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy.optimize import linprog
from scored import make_scores, measure_thresholds

from fairveil import InputError, fit_randomised, fit_thresholds
from fairveil.mechanisms.thresholds import fixed_selection_rate
from fairveil.mechanisms.thresholds.constraints import CONSTRAINTS
from fairveil.mechanisms.thresholds.optimizer import ThresholdOptimizer


def enumerate_thresholds(share, scores, groups, weights):
    """Return all thresholds that accept `share`, or come as close as a common threshold can."""
    compute_rate = lambda thresholds: np.average(scores >= thresholds, weights=weights)  # noqa: E731
    nearest = min(
        map(compute_rate, [np.inf, *np.unique(scores)[::-1]]),
        key=lambda v: round(abs(v - share), 12),
    )
    tolerance = max(0.005, 1 / len(scores))
    low, high = min(share - tolerance, nearest) - 1e-12, max(share + tolerance, nearest) + 1e-12
    candidates = [[*np.unique(scores[groups == g]), np.inf] for g in np.unique(groups)]
    return [
        choice
        for choice in map(np.array, product(*candidates))
        if low <= compute_rate(choice[groups]) <= high
    ]


@cache
def make_cases(group_count, rows):
    """Return ten cases of data, weights, a selection rate and the thresholds that meet it."""
    rng, cases = np.random.default_rng(group_count), []
    for index in range(10):
        data = scores, _, groups = make_scores(rng, group_count, rows, levels=rng.choice([1, 3, 9]))
        weights = rng.lognormal(size=len(scores)) if index % 3 == 0 else np.ones(len(scores))
        share = rng.uniform(0.1, 0.9)
        cases.append((data, weights, share, enumerate_thresholds(share, scores, groups, weights)))
    return cases


def generate_cases(group_count, rows):
    """Yield each case of `make_cases` with a new optimizer in place of its selection rate."""
    is_compared = np.ones(group_count, bool)
    for data, weights, share, choices in make_cases(group_count, rows):
        optimizer = ThresholdOptimizer.from_scores(
            *data, range(group_count), weights, compared=is_compared
        )
        yield data, weights, optimizer.with_selection_rate(share), choices


def compute_accuracy(data, thresholds, weights):
    scores, labels, groups = data
    return round(np.average((scores >= thresholds[groups]) == labels, weights=weights), 10)


parametrize_shapes = pytest.mark.parametrize(("group_count", "rows"), [(2, 60), (3, 14), (5, 4)])


@parametrize_shapes
@pytest.mark.parametrize("constraint", ["dp", "eop", "pp", "eo"])
def test_thresholds_at_a_fixed_rate_equal_brute_force(constraint, group_count, rows):
    for data, weights, optimizer, choices in generate_cases(group_count, rows):
        options = [
            (
                -compute_accuracy(data, choice, weights),
                measure_thresholds(*data, choice, constraint, weights)[1],
            )
            for choice in choices
        ]
        for tolerance in (0, 0.02, 0.1, 0.3, 2):
            feasible = [option for option in options if option[1] <= tolerance + 1e-12]
            fit = optimizer.find_optimum(CONSTRAINTS[constraint], tolerance)
            assert (fit is None) == (not feasible)
            if fit:
                assert compute_accuracy(data, fit.thresholds, weights) == -min(feasible)[0]
                assert fit.gap <= tolerance + 1e-12
                assert np.ptp(weights) or fit.gap == pytest.approx(min(feasible)[1], abs=1e-9)
                accepted = data[0] >= fit.thresholds[data[2]]
                assert any(((data[0] >= choice[data[2]]) == accepted).all() for choice in choices)


@parametrize_shapes
@pytest.mark.parametrize("constraint", ["maximin", "maximin_tpr", "maximin_accuracy"])
def test_none_and_maximin_at_a_fixed_rate_equal_brute_force(constraint, group_count, rows):
    for data, weights, optimizer, choices in generate_cases(group_count, rows):
        scores, labels, groups = data

        def compute_min_rate(
            thresholds, scores=scores, labels=labels, groups=groups, weights=weights
        ):
            accepted = scores >= thresholds[groups]
            hits = accepted == labels if constraint == "maximin_accuracy" else accepted
            row_weights = weights * labels if constraint == "maximin_tpr" else weights
            return (
                np.bincount(groups, row_weights * hits) / np.bincount(groups, row_weights)
            ).min()

        def is_common(choice, scores=scores, groups=groups):
            accepted = scores >= choice[groups]
            return scores[accepted].min(initial=np.inf) > scores[~accepted].max(initial=-np.inf)

        common_accuracy = max(
            compute_accuracy(data, choice, weights) for choice in choices if is_common(choice)
        )
        assert optimizer.common_solution.accuracy == pytest.approx(common_accuracy)
        for budget in (0, 0.05, 0.2):
            affordable = [
                c
                for c in choices
                if compute_accuracy(data, c, weights) >= common_accuracy - budget - 1e-9
            ]
            fit = optimizer.find_optimum(CONSTRAINTS[constraint], budget)
            assert compute_min_rate(fit.thresholds) == pytest.approx(
                max(map(compute_min_rate, affordable))
            )
            assert fit.accuracy >= common_accuracy - budget - 1e-9


@pytest.mark.parametrize("constraint", ["dp", "eo"])
def test_truncated_search_stays_feasible_and_close(constraint, monkeypatch):
    data = make_scores(np.random.default_rng(1), 4, 3000)
    optimizer = ThresholdOptimizer.from_scores(*data, "abcd").with_selection_rate(0.7)
    exact = optimizer.find_optimum(CONSTRAINTS[constraint], 0.2)
    monkeypatch.setattr(fixed_selection_rate, "BASE_WORK_BUDGET", 0)
    monkeypatch.setattr(fixed_selection_rate, "WORK_PER_OPTION", 15)
    truncated = optimizer.find_optimum(CONSTRAINTS[constraint], 0.2)
    assert measure_thresholds(*data, truncated.thresholds, constraint)[1] <= 0.2
    assert abs(truncated.acceptance - 0.7) <= 0.005
    assert exact.accuracy - 0.003 <= truncated.accuracy <= exact.accuracy


@pytest.mark.parametrize("labelled", [1, 0.6])
def test_randomised_rule_at_a_fixed_rate_equals_the_linear_program(labelled):
    rng = np.random.default_rng(0)
    scores, labels, groups = make_scores(rng, 2, 300)
    is_labelled = rng.random(len(scores)) < labelled
    rule = fit_randomised(
        scores, np.where(is_labelled, labels, np.nan), groups, tolerance=0, acceptance=0.8
    )
    probabilities = rule.chance(scores, groups)
    assert abs(probabilities.mean() - 0.8) <= 0.005 + 1e-9
    assert probabilities[groups == 0].mean() == pytest.approx(probabilities[groups == 1].mean())

    candidates = [(g, threshold) for g in (0, 1) for threshold in [*scores[groups == g], np.inf]]
    accepts = np.array([(groups == g) & (scores >= threshold) for g, threshold in candidates])
    group_ids, rates = np.array([g for g, _ in candidates]), accepts.mean(axis=1)
    signed = accepts.sum(axis=1) / np.bincount(groups)[group_ids] * (1 - 2 * group_ids)
    gain = is_labelled * (2 * labels - 1)
    best = linprog(
        -(accepts @ gain),
        [rates, -rates],
        [0.805, -0.795],
        [group_ids, 1 - group_ids, signed],
        [1, 1, 0],
    )
    assert probabilities @ gain == pytest.approx(-best.fun)


def test_default_selection_rate_is_the_favourable_rate():
    rng = np.random.default_rng(0)
    scores, groups = rng.normal(size=4000), rng.integers(2, size=4000)
    labels = rng.random(4000) < 0.97 + 0.01 * scores
    assert fit_thresholds(scores, labels, groups).acceptance == pytest.approx(
        labels.mean(), abs=0.00501
    )
    for options in ({"acceptance": "free"}, {"false_positive_cost": 1}):
        assert fit_thresholds(scores, labels, groups, **options).acceptance > 0.995
    with pytest.raises(InputError, match="acceptance: give a share"):
        fit_thresholds(scores, labels, groups, acceptance=80)


def test_small_group_keeps_the_common_threshold_and_is_unconstrained():
    scores, labels, groups = make_scores(np.random.default_rng(0), 2, 800)
    groups[:7] = 2
    common = fit_thresholds(scores, labels, groups, constraint="none", acceptance=0.35)
    rule = fit_thresholds(scores, labels, groups, acceptance=0.35)
    assert rule.thresholds[2] == common.thresholds[2] and rule.tolerance == 0.01
    accepted = rule.predict(scores, groups)
    assert abs(accepted[groups == 0].mean() - accepted[groups == 1].mean()) <= 0.01
    assert abs(accepted.mean() - 0.35) <= 0.005
