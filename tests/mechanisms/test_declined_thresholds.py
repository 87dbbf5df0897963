"""Threshold fitting with declined rows (score -inf) and exposures, against brute force."""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from scipy.optimize import linprog
from scored import make_scores

from fairveil.mechanisms.metrics.confusion import ErrorCosts
from fairveil.mechanisms.thresholds.constraints import CONSTRAINTS
from fairveil.mechanisms.thresholds.optimizer import ThresholdOptimizer
from fairveil.mechanisms.thresholds.randomised import solve_randomised_thresholds

COSTS = ErrorCosts(0.35, 0.3)
SHAPES = [(2, 30), (3, 10)]


class Case(NamedTuple):
    scores: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    weights: np.ndarray
    exposures: np.ndarray | None

    def build_optimizer(self, selection_rate=None):
        compared = np.ones(self.groups.max() + 1, bool)
        return ThresholdOptimizer.from_scores(
            *self[:3], range(len(compared)), self.weights, COSTS, compared, self.exposures
        ).with_selection_rate(selection_rate)

    def decide_rows(self, thresholds):
        return (self.scores >= np.asarray(thresholds)[..., self.groups]) & np.isfinite(self.scores)

    def enumerate_decisions(self):
        levels = ([*np.unique(self.scores[self.groups == g]), np.inf] for g in set(self.groups))
        return self.decide_rows(list(product(*levels)))

    def compute_profit(self, accepted):
        amounts = self.weights * (1 if self.exposures is None else self.exposures)
        return accepted @ (amounts * np.where(self.labels, COSTS[1], -COSTS[0]))

    def compute_rates(self, accepted, name):
        by_group = np.eye(self.groups.max() + 1)[self.groups] * self.weights[:, None]
        everyone = np.ones_like(self.labels)
        hits, mask = {
            "acceptance": (accepted, everyone),
            "tpr": (accepted, self.labels),
            "fpr": (accepted, ~self.labels),
            "precision": (self.labels, accepted),
        }[name]
        with np.errstate(invalid="ignore"):
            return (hits * mask) @ by_group / (mask @ by_group)

    def compute_gap(self, accepted, constraint):
        return sum(np.ptp(self.compute_rates(accepted, name), axis=-1) for name in constraint.rates)


@cache
def make_cases(group_count, row_count):
    rng, cases = np.random.default_rng(group_count), []
    for index in range(12):
        scores, labels, groups = make_scores(rng, group_count, row_count, levels=rng.choice([2, 9]))
        is_declined = rng.random(len(scores)) < rng.uniform(0, 0.6, group_count)[groups]
        is_declined |= (groups == 0) & (index == 5)
        weights = rng.lognormal(size=len(scores)) if index % 3 == 0 else np.ones(len(scores))
        exposures = rng.lognormal(10, 1, len(scores)) if index % 4 else None
        cases.append(
            Case(np.where(is_declined, -np.inf, scores), labels, groups, weights, exposures)
        )
    return cases


def find_rate_feasible(case, optimizer, decisions):
    low, high = optimizer.weight_bounds or (0, np.inf)
    return (decisions @ case.weights >= low - 1e-9) & (decisions @ case.weights <= high + 1e-9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("selection_rate", [None, 0.45])
@pytest.mark.parametrize("name", ["dp", "eop", "pp", "eo"])
def test_thresholds_maximise_profit(name, selection_rate, shape):
    constraint = CONSTRAINTS[name]
    for case in make_cases(*shape):
        if name == "pp" and not np.bincount(case.groups, np.isfinite(case.scores)).all():
            continue
        optimizer, decisions = case.build_optimizer(selection_rate), case.enumerate_decisions()
        decisions = decisions[find_rate_feasible(case, optimizer, decisions)]
        for tolerance in (0, 0.05, 0.3, 2):
            feasible = decisions[case.compute_gap(decisions, constraint) <= tolerance + 1e-12]
            solution = optimizer.find_optimum(constraint, tolerance)
            assert (solution is None) == (not len(feasible))
            if solution:
                accepted = case.decide_rows(solution.thresholds)
                expected = case.compute_profit(feasible).max()
                assert case.compute_profit(accepted) == pytest.approx(expected, abs=1e-9)
                assert solution.gap == pytest.approx(case.compute_gap(accepted, constraint))
                assert solution.acceptance == pytest.approx(np.average(accepted, 0, case.weights))


@pytest.mark.parametrize("shape", SHAPES)
def test_common_threshold_maximises_profit_and_meets_the_selection_rate(shape):
    for case in make_cases(*shape):
        decisions = case.decide_rows(np.append(case.scores, np.inf)[:, None].repeat(shape[0], 1))
        accepted = case.decide_rows(case.build_optimizer().common_solution.thresholds)
        assert case.compute_profit(accepted) == pytest.approx(case.compute_profit(decisions).max())
        for rate in (0.3, 0.99):
            min_error = np.abs(np.average(decisions, 1, case.weights) - rate).min()
            error = abs(case.build_optimizer(rate).common_solution.acceptance - rate)
            assert error <= max(min_error, 1 / len(case.scores)) + 1e-8


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("selection_rate", [None, 0.45])
@pytest.mark.parametrize("name", ["maximin", "maximin_tpr"])
def test_maximin_equals_brute_force(name, selection_rate, shape):
    constraint = CONSTRAINTS[name]
    for case, tolerance in product(make_cases(*shape), (0.01, 0.1)):
        optimizer, decisions = case.build_optimizer(selection_rate), case.enumerate_decisions()
        baseline = case.decide_rows(optimizer.common_solution.thresholds)
        total_amount = np.sum(case.weights * (1 if case.exposures is None else case.exposures))
        min_profit = case.compute_profit(baseline) - tolerance * total_amount * np.mean(COSTS)
        rates = case.compute_rates(decisions, *constraint.rates)
        is_feasible = find_rate_feasible(case, optimizer, decisions)
        is_feasible &= case.compute_profit(decisions) >= min_profit
        if selection_rate is None:
            is_feasible &= (rates >= case.compute_rates(baseline, *constraint.rates) - 1e-12).all(1)
        accepted = case.decide_rows(optimizer.find_optimum(constraint, tolerance).thresholds)
        assert case.compute_profit(accepted) >= min_profit
        assert case.compute_rates(accepted, *constraint.rates).min() == pytest.approx(
            rates[is_feasible].min(axis=1).max()
        )


def solve_mixture(case, optimizer, constraint, tolerance):
    """Return the highest profit of any mixture of all thresholds, or None if none is feasible."""
    decisions = np.unique(case.enumerate_decisions(), axis=0)
    rates = [case.compute_rates(decisions, name).T for name in constraint.rates]
    differences = [(values[:, None] - values).reshape(-1, len(decisions)) for values in rates]
    rows = [sum(combination) for combination in product(*differences)]
    limits = [tolerance] * len(rows)
    if optimizer.weight_bounds:
        rows += [-(decisions @ case.weights), decisions @ case.weights]
        limits += [-optimizer.weight_bounds[0], optimizer.weight_bounds[1]]
    result = linprog(-case.compute_profit(decisions), rows, limits, [[1] * len(decisions)], [1])
    return -result.fun if result.success else None


@pytest.mark.parametrize("selection_rate", [None, 0.6])
@pytest.mark.parametrize("name", ["dp", "eop", "eo"])
def test_randomised_thresholds_equal_the_best_mixture(name, selection_rate):
    constraint, relaxed_count = CONSTRAINTS[name], 0
    for case in make_cases(*SHAPES[0]):
        optimizer = case.build_optimizer(selection_rate)
        solution = solve_randomised_thresholds(optimizer, constraint, 0.02)
        probabilities = solution.compute_probabilities(case.scores, case.groups)
        assert not probabilities[np.isinf(case.scores)].any()
        assert solution.gap == pytest.approx(case.compute_gap(probabilities, constraint), abs=1e-7)
        if solution.gap > 0.02 + 1e-7:
            relaxed_count += 1
            assert solve_mixture(case, optimizer, constraint, solution.gap - 1e-5) is None
        expected = solve_mixture(case, optimizer, constraint, max(0.02, solution.gap + 1e-9))
        assert case.compute_profit(probabilities) == pytest.approx(expected, rel=1e-5, abs=1e-2)
    assert bool(relaxed_count) == bool(selection_rate)


def test_default_acceptance_is_the_share_of_favourable_eligible_rows():
    rng = np.random.default_rng(0)
    labels, is_declined = rng.random(2000) < 0.95, rng.random(2000) < 0.3
    scores = np.where(is_declined, -np.inf, rng.normal(0.2 * labels))
    optimizer = ThresholdOptimizer.from_scores(scores, labels, np.arange(2000) % 2, "ab")
    assert optimizer.default_acceptance == pytest.approx((labels & ~is_declined).mean())
