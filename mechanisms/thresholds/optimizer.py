"""The optimiser that selects and runs a threshold solver for a fairness constraint."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, Self

import numpy as np

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.metrics.confusion import (
    EQUAL_COSTS,
    RATES,
    UNLABELLED,
    Counts,
    ErrorCosts,
    Labels,
    compute_rates,
)
from fairveil.mechanisms.metrics.groups import select_compared
from fairveil.mechanisms.thresholds.constraints import NONE, Constraint
from fairveil.mechanisms.thresholds.equalised_odds import EqualisedOddsSolver
from fairveil.mechanisms.thresholds.fixed_selection_rate import FixedSelectionRateSolver
from fairveil.mechanisms.thresholds.maximin import MaximinSolver
from fairveil.mechanisms.thresholds.operating_points import (
    GAP_EPSILON,
    Integers,
    OperatingPoints,
    compute_exact_unit,
    round_weights,
)
from fairveil.mechanisms.thresholds.selection_rate import (
    WeightBounds,
    compute_weight_bounds,
    find_common_threshold,
    is_degenerate,
)
from fairveil.mechanisms.thresholds.single_rate import SingleRateSolver
from fairveil.mechanisms.training.split import split_rows_by_group
from fairveil.mechanisms.typing import Bools, Floats, Indexes

TOLERANCE_STEPS = 10_000  # a relaxed tolerance is a multiple of 1 / TOLERANCE_STEPS
# The rates at each operating point, and a function from a tolerance to each group's point.
Solver = tuple[list[list[Floats]], Callable[[float], Integers | None]]
REQUIRED_LABEL_BY_RATE = {"tpr": "favourable", "fpr": "unfavourable"}


@dataclass(frozen=True)
class ThresholdSolution:
    """Thresholds by group, with their gap and confusion counts on the training rows.

    The field names are keys in stored files.
    """

    thresholds: Floats
    tolerance: float
    gap: float
    counts: Counts

    @property
    def accuracy(self) -> float:
        return float(compute_rates(self.counts.sum(axis=0), ["accuracy"])["accuracy"])

    @property
    def acceptance(self) -> float:
        return float(compute_rates(self.counts.sum(axis=0), ["acceptance"])["acceptance"])


def scale_costs(costs: ErrorCosts, total_weight: float) -> ErrorCosts:
    """Return `costs` in a unit so small that rounding a total cost to an integer loses nothing."""
    unit = compute_exact_unit(max(costs) * total_weight)
    return ErrorCosts(*(cost / unit for cost in costs))


@dataclass(eq=False)
class ThresholdOptimizer:
    """An optimiser over each group's operating points, for any constraint and tolerance.

    It minimises the cost of errors, which with equal costs maximises accuracy, and with exposures
    profit. A group outside the mask `compared` is too small for its own threshold: it keeps the
    common one, and enters no gap.
    """

    groups: Sequence[OperatingPoints]
    names: Sequence[object]
    build_pooled_points: Callable[[], OperatingPoints]  # lazy, because it sorts all rows
    compared: Bools
    row_count: int
    acceptance: float | None = None  # the selection rate of every rule, if it is fixed
    # a threshold in use, which replaces the best common one
    status_quo: float | None = None
    eligible_share: float = (
        1.0  # the highest selection rate: that of the rows whose score is not -inf
    )

    def __post_init__(self) -> None:
        self._solvers: dict[Constraint, Solver] = {}

    @classmethod
    def from_scores(
        cls,
        scores: Floats,
        labels: Labels,
        groups: Indexes,
        names: Sequence[object],
        weights: Floats | None = None,
        costs: ErrorCosts = EQUAL_COSTS,
        compared: Bools | None = None,
        exposures: Floats | None = None,
    ) -> Self:
        """Build the optimiser for these rows. `groups` holds indexes into `names`.

        A row with the score -inf is never accepted, and counts in every rate. `exposures`
        multiplies the cost of each row's error.
        """
        total_weight = len(scores) if weights is None else float(weights.sum())
        if weights is not None:
            weights = round_weights(weights, total_weight)
        cost_weights = None
        if exposures is not None:
            cost_weights = round_weights(
                _compute_cost_weights(exposures, labels, weights), total_weight
            )
        scaled_costs = scale_costs(costs, total_weight)
        by_group = [
            OperatingPoints.from_scores(
                scores[rows],
                labels[rows],
                None if weights is None else weights[rows],
                scaled_costs,
                None if cost_weights is None else cost_weights[rows],
            )
            for rows in split_rows_by_group(groups)
        ]
        build_pooled_points = partial(
            OperatingPoints.from_scores, scores, labels, weights, scaled_costs, cost_weights
        )
        compared = select_compared(np.bincount(groups)) if compared is None else compared
        eligible_share = float(np.average(scores > -np.inf, weights=weights))
        return cls(
            by_group,
            names,
            build_pooled_points,
            compared,
            len(scores),
            eligible_share=eligible_share,
        )

    def with_selection_rate(
        self, acceptance: float | None, status_quo: float | None = None
    ) -> Self:
        """Return an optimiser on the same rows whose rules accept the fraction `acceptance`.

        If that exceeds `eligible_share`, they accept every eligible row.
        """
        if (acceptance, status_quo) == (self.acceptance, self.status_quo):
            return self
        return replace(self, acceptance=acceptance, status_quo=status_quo)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solvers": {}}

    @property
    def default_acceptance(self) -> float | None:
        """The share of favourable eligible rows if the common threshold is degenerate, or None.

        A few thousand sampled thresholds decide this, which avoids sorting all rows.
        """
        if not self.eligible_share:
            return None
        step = self.row_count // 4096 + 1
        thresholds = np.unique(
            np.concatenate([points.lowest_accepted[::step] for points in self.groups])
        )[::-1]
        thresholds = thresholds if self.status_quo is None else np.array([self.status_quo])
        point_indexes = [(points, points.find_point(thresholds)) for points in self.groups]
        gains, accepted = np.sum(
            [(points.gain[indexes], points.accepted[indexes]) for points, indexes in point_indexes],
            axis=0,
        )
        eligible_counts = np.sum([points.get_counts(-1) * [0, 1] for points in self.groups], axis=0)
        base_rate = float(compute_rates(eligible_counts, ["base_rate"])["base_rate"])
        if is_degenerate(accepted[gains.argmax()] / eligible_counts.sum(), base_rate):
            return base_rate * self.eligible_share
        return None

    @cached_property
    def common_solution(self) -> ThresholdSolution:
        """The unconstrained solution, with one threshold for all groups."""
        threshold = self._common_threshold_and_bounds[0]
        counts = np.array(
            [points.get_counts(points.find_point(threshold)) for points in self.groups]
        )
        return ThresholdSolution(np.full(len(self.groups), threshold), 0.0, 0.0, counts)

    @cached_property
    def _common_threshold_and_bounds(self) -> tuple[float, WeightBounds | None]:
        """The common threshold, and the bounds on all accepted weight at a fixed selection rate."""
        if self.acceptance is None and self.status_quo is not None:
            return self.status_quo, None
        pooled = self.build_pooled_points()
        bounds = (
            None
            if self.acceptance is None
            else compute_weight_bounds(pooled, self.acceptance, self.row_count)
        )
        status_quo = self.status_quo
        return find_common_threshold(pooled, bounds) if status_quo is None else status_quo, bounds

    @property
    def compared_groups(self) -> list[OperatingPoints]:
        """The operating points of the compared groups."""
        return list(compress(self.groups, self.compared))

    @property
    def weight_bounds(self) -> WeightBounds | None:
        """The bounds on the compared groups' accepted weight, if the selection rate is fixed."""
        if self.acceptance is None or not (bounds := self._common_threshold_and_bounds[1]):
            return None
        excluded_weight = self.common_solution.counts[~self.compared, :, 1].sum()
        return bounds[0] - excluded_weight, bounds[1] - excluded_weight

    def insert_excluded_groups(
        self, rules: Sequence[Any], counts: Counts, to_rule: Callable[[float], Any] = float
    ) -> tuple[list[Any], Counts]:
        """Extend the compared groups' `rules` and `counts` to all groups.

        The other groups get the common threshold, converted by `to_rule`.
        """
        if self.compared.all():
            return list(rules), counts
        rule_iterator, all_counts = iter(rules), self.common_solution.counts.astype(counts.dtype)
        all_counts[self.compared] = counts
        return [
            next(rule_iterator) if is_compared else to_rule(self.common_solution.thresholds[0])
            for is_compared in self.compared
        ], all_counts

    def find_optimum(self, constraint: Constraint, tolerance: float) -> ThresholdSolution | None:
        """Return the optimum, even a trivial one, or None if `tolerance` cannot be met."""
        if constraint.name == NONE:
            return self.common_solution
        group_rates, solver = self._solvers.get(constraint) or self._build_solver(constraint)
        # Cache only the latest solver, because each is large.
        self._solvers = {constraint: (group_rates, solver)}
        if (point_indexes := solver(tolerance)) is None:
            return None
        selection = list(zip(self.compared_groups, point_indexes.tolist(), strict=True))
        achieved_rates = [
            [rate[index] for rate, index in zip(by_group, point_indexes, strict=True)]
            for by_group in group_rates
        ]
        thresholds, counts = self.insert_excluded_groups(
            [points.get_threshold(index) for points, index in selection],
            np.array([points.get_counts(index) for points, index in selection]),
        )
        return ThresholdSolution(
            np.array(thresholds), tolerance, float(np.ptp(achieved_rates, axis=1).sum()), counts
        )

    def find_nontrivial_optimum(
        self, constraint: Constraint, tolerance: float
    ) -> ThresholdSolution:
        """Return the optimum, with `tolerance` relaxed as little as makes it nontrivial.

        A rule is trivial if it accepts over 99% or under 1% of the eligible rows, unless the
        selection rate is fixed or the common threshold does the same.
        """
        solve = partial(self.find_optimum, constraint)
        if (solution := solve(tolerance)) and (constraint.maximin or self._is_nontrivial(solution)):
            return solution
        relaxed = solve(math.inf if callable(constraint.rates[0]) else len(constraint.rates))
        # Only a fixed selection rate can make the largest tolerance infeasible.
        if not relaxed:
            raise InputError(
                f"{constraint.name!r} cannot be fitted while accepting {self.acceptance:.1%}. "
                f"Accept another share, or do without {constraint.name!r}."
            )
        if not self._is_nontrivial(relaxed):
            return solution or relaxed  # the rule is trivial even without the constraint
        low = math.floor(tolerance * TOLERANCE_STEPS)
        high = max(len(constraint.rates), math.ceil(relaxed.gap)) * TOLERANCE_STEPS + 1
        while high - low > 1:
            middle = (low + high) // 2
            if (solution := solve(middle / TOLERANCE_STEPS)) and self._is_nontrivial(solution):
                high, relaxed = middle, solution
            else:
                low = middle
        return relaxed

    def compute_group_rates(self, constraint: Constraint) -> list[list[Floats]]:
        """Return the rates of `constraint`, indexed by rate, compared group and operating point."""
        values = []
        for rate in constraint.rates:
            by_group = [
                points.compute_rate(rate if callable(rate) else RATES[rate])
                for points in self.compared_groups
            ]
            for name, group_rates in zip(
                compress(self.names, self.compared), by_group, strict=True
            ):
                if np.isnan(group_rates[0]) and (
                    rate in REQUIRED_LABEL_BY_RATE or np.isnan(group_rates).all()
                ):
                    raise _build_undefined_rate_error(constraint.name, rate, name)
            values.append(by_group)
        return values

    def _is_nontrivial(self, solution: ThresholdSolution) -> bool:
        """Return whether `solution` is nontrivial, as `find_nontrivial_optimum` defines it."""
        if self.acceptance is not None:
            return True
        low, high = 0.01 * self.eligible_share, 0.99 * self.eligible_share
        if solution.acceptance > high:
            return self.common_solution.acceptance > high
        return solution.acceptance >= low or self.common_solution.acceptance < low

    def _build_solver(self, constraint: Constraint) -> Solver:
        """Return the rates of `constraint`, and the solver that suits it."""
        groups, group_rates = self.compared_groups, self.compute_group_rates(constraint)
        if constraint.maximin:
            return group_rates, self._build_maximin_solver(group_rates)
        if self.weight_bounds:
            return group_rates, FixedSelectionRateSolver(groups, group_rates, self.weight_bounds)
        if len(group_rates) == 1:
            return group_rates, SingleRateSolver(groups, group_rates[0])
        return group_rates, EqualisedOddsSolver(groups)

    def _build_maximin_solver(
        self, group_rates: list[list[Floats]]
    ) -> Callable[[float], Integers | None]:
        """Return a maximin solver, whose tolerance is the allowed loss of accuracy.

        At a fixed selection rate, some group's rate has to fall, so the solver allows that.
        """
        groups = self.compared_groups
        baseline_points = [
            points.find_point(self.common_solution.thresholds[0]) for points in groups
        ]
        gain_per_accuracy = self.common_solution.counts[:, :UNLABELLED].sum() * np.mean(
            groups[0].scaled_costs
        )
        if not self.weight_bounds:
            free_solver = MaximinSolver(groups, group_rates[0], baseline_points)
            return lambda tolerance: free_solver(tolerance * gain_per_accuracy)
        baseline_gain = sum(
            int(points.gain[index]) for points, index in zip(groups, baseline_points, strict=True)
        )
        fixed_solver = FixedSelectionRateSolver(groups, group_rates, self.weight_bounds)
        return lambda tolerance: fixed_solver.solve_maximin(
            baseline_gain - tolerance * gain_per_accuracy * (1 + GAP_EPSILON)
        )


def _compute_cost_weights(exposures: Floats, labels: Labels, weights: Floats | None) -> Floats:
    """Return `weights` times `exposures`, scaled to the total weight of the labelled rows.

    A tolerance on the loss of accuracy then has the same scale with and without exposures.
    """
    labelled_weights = (labels != UNLABELLED) * (1.0 if weights is None else weights)
    cost_weights = labelled_weights * exposures
    return cost_weights * (labelled_weights.sum() / (cost_weights.sum() or 1))


def _build_undefined_rate_error(constraint: str, rate: Any, group: object) -> InputError:
    """Return the error for a `group` in which `rate` is undefined."""
    reason = "a rate that is undefined at every threshold"
    if rate in REQUIRED_LABEL_BY_RATE:
        label = REQUIRED_LABEL_BY_RATE[rate]
        reason = f"no training row with the {label} label, so its {rate.upper()} is undefined"
    return InputError(
        f"{constraint!r} cannot be fitted: group {str(group)!r} has {reason}.",
        hint=f"Merge or remove that group, or do without {constraint!r}.",
    )


def build_tolerance_error(
    key: str, constraint: str, requested: float, min_tolerance: float, acceptance: float | None
) -> InputError:
    """Return the error for a `requested` tolerance below `min_tolerance`."""
    cause = explain_infeasible_tolerance(constraint, requested, acceptance)
    return InputError(f"{cause}. The smallest useful tolerance is {min_tolerance:g}.", key=key)


def explain_infeasible_tolerance(
    constraint: str, requested: float, acceptance: float | None
) -> str:
    """Return a clause that says why the `requested` tolerance gives no nontrivial rule."""
    if acceptance is None:
        return (
            f"within {requested:g}, {constraint!r} is impossible or best met by accepting nearly "
            "everyone or nobody"
        )
    return f"no thresholds that accept {acceptance:.1%} meet {constraint!r} within {requested:g}"
