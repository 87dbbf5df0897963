"""The threshold solver for a fixed selection rate, under any constraint.

Each group takes one operating point, the accepted weights must sum to within given bounds, and
the rates' gaps must be within the tolerance. This multiple-choice knapsack problem is solved by
branch and bound. A branch restricts either the range of a rate or one group's accepted weight.
Its bound is a Lagrangian relaxation of the weight constraint, which makes the groups independent.

The solution is exact unless the work budget is exhausted, which takes many large groups. Branches
that cannot gain `MIN_IMPROVEMENT` are then pruned, and that minimum grows until the search ends.
"""

from collections.abc import Sequence

import numpy as np

from fairveil.mechanisms.runtime.jit import jit_with_cache
from fairveil.mechanisms.thresholds.operating_points import GAP_EPSILON, Integers, OperatingPoints
from fairveil.mechanisms.typing import Floats

# The columns of an option, which is one operating point of one group. An unused rate is 0.
WEIGHT, FIRST_RATE, SECOND_RATE, GAIN, GROUP, POINT = range(6)
# The fields of a branch. Of the first COUNT options, it drops those of SPLIT_GROUP (of any group,
# if that is -1) whose SPLIT_COLUMN is outside [SPLIT_MIN, SPLIT_MAX]. The minimum of rate `r` over
# the groups is at most field LOW + r, and its maximum is at least field HIGH + r.
BOUND, COUNT, SPLIT_GROUP, SPLIT_COLUMN, SPLIT_MIN, SPLIT_MAX, LOW, HIGH = 0, 1, 2, 3, 4, 5, 6, 8
# The fields of the search state: the constraints, the incumbent solution and the work done.
MIN_WEIGHT, MAX_WEIGHT, TOLERANCE, BEST_GAIN, BEST_GAP, MIN_IMPROVEMENT, WORK_COUNT = range(7)

BASE_WORK_BUDGET, WORK_PER_OPTION = 1_000_000, 40
MAX_EXTENSIONS = 12


class FixedSelectionRateSolver:
    """A branch-and-bound solver. `rates` is indexed by rate (at most two), group and point."""

    def __init__(
        self,
        groups: Sequence[OperatingPoints],
        rates: Sequence[Sequence[Floats]],
        weight_bounds: tuple[float, float],
    ) -> None:
        lengths, gains = (
            [len(points.gain) for points in groups],
            np.concatenate([points.gain for points in groups]),
        )
        self._gain_unit = max(int(np.gcd.reduce(gains)), 1)  # so that a bound can be rounded down
        options = np.zeros((len(gains), 6))
        options[:, WEIGHT] = np.concatenate([points.accepted for points in groups])
        for rate_index, by_group in enumerate(rates):
            options[:, FIRST_RATE + rate_index] = np.concatenate(by_group)
        options[:, GAIN] = gains // self._gain_unit
        options[:, GROUP] = np.repeat(np.arange(len(groups)), lengths)
        options[:, POINT] = np.concatenate([np.arange(length) for length in lengths])
        self._options = options[~np.isnan(options).any(axis=1)]
        self._group_count, self._weight_bounds = len(groups), weight_bounds

    def __call__(self, tolerance: float) -> Integers | None:
        """Return each group's operating point, or None if no combination is within `tolerance`."""
        return self._find_solution(self._options.copy(), tolerance, -np.inf)

    def solve_maximin(self, min_gain: float) -> Integers | None:
        """Return the points that maximise the lowest rate with at least `min_gain`, or None."""
        options = self._options.copy()
        rates, options[:, FIRST_RATE] = self._options[:, FIRST_RATE], 0
        min_rates, solution = np.unique(rates), None
        low, high = -1, len(min_rates)
        while high - low > 1:
            middle = (low + high) // 2
            candidate = self._find_solution(
                options[rates >= min_rates[middle]], 0, min_gain / self._gain_unit
            )
            low, high, solution = (
                (low, middle, solution) if candidate is None else (middle, high, candidate)
            )
        return solution

    def _find_solution(self, options: Floats, tolerance: float, min_gain: float) -> Integers | None:
        """Return the best points with at least `min_gain`, or None. `options` is reordered."""
        state = np.array(
            [*self._weight_bounds, tolerance + GAP_EPSILON, np.ceil(min_gain), np.inf, 0, 0]
        )
        solution = np.full(self._group_count, -1)
        _run_branch_and_bound(
            options, state, solution, BASE_WORK_BUDGET + WORK_PER_OPTION * len(options)
        )
        return None if solution[0] < 0 else solution


def _run_branch_and_bound(
    options: Floats, state: Floats, solution: Integers, work_budget: int
) -> None:
    """Search depth first, and write each group's best point to `solution`.

    A branch's options are moved to the front of `options`, so backtracking needs no copy.
    """
    ranges, candidates = np.empty((2, len(solution), 3)), np.empty((3, len(solution)), np.int64)
    inf, extension_count = np.inf, 0
    stack = [np.array([inf, len(options), -1, WEIGHT, -inf, inf, inf, inf, -inf, -inf])]
    while stack and extension_count <= MAX_EXTENSIONS:
        if state[WORK_COUNT] > work_budget * (1 + extension_count / 4):
            extension_count += 1
            state[MIN_IMPROVEMENT] = max(
                1, 4 * state[MIN_IMPROVEMENT], 1e-6 * np.ptp(options[:, GAIN])
            )
        branch = stack.pop()
        if not _prune_options(options, branch, state, solution, ranges, candidates):
            continue
        children = [
            child
            for child in _split_branch(
                options,
                branch,
                _get_branch_tolerance(branch, state),
                ranges,
                options[candidates[:2]],
            )
            if _update_bound(options, child, state, solution, ranges, candidates)
        ]
        stack += (
            children[::-1] if children and children[0][BOUND] > children[-1][BOUND] else children
        )


def _update_bound(
    options: Floats,
    branch: Floats,
    state: Floats,
    solution: Integers,
    ranges: Floats,
    candidates: Integers,
) -> bool:
    """Set the `BOUND` of `branch`, and return whether it can improve on the incumbent.

    Its `COUNT` is left unchanged, because its sibling reorders `options`.
    """
    pruned_branch = branch.copy()
    is_viable = _prune_options(options, pruned_branch, state, solution, ranges, candidates)
    branch[BOUND] = pruned_branch[BOUND]
    return is_viable


@jit_with_cache()
def _get_branch_tolerance(branch: Floats, state: Floats) -> float:
    """Return the largest useful gap. A branch that can at most tie must reduce the best gap."""
    if branch[BOUND] > state[BEST_GAIN]:
        return state[TOLERANCE]
    return min(state[TOLERANCE], state[BEST_GAP] - GAP_EPSILON)


@jit_with_cache()
def _prune_options(
    options: Floats,
    branch: Floats,
    state: Floats,
    solution: Integers,
    ranges: Floats,
    candidates: Integers,
) -> bool:
    """Drop the options that cannot be in a better solution, and return False if there is none.

    `ranges` receives each group's minimum and maximum weight and rates, with shape (2, group, 3).
    This function and its callees use explicit loops, because Numba takes several seconds to compile
    array expressions.
    """
    group_count, count, column = len(solution), int(branch[COUNT]), int(branch[SPLIT_COLUMN])
    tolerance, slack, multiplier, was_relaxed = np.inf, np.inf, 0.0, False
    # By group: the minimum weight, the maximum weight, and the best Lagrangian value.
    limits = np.zeros((3, group_count))
    # Of any two consecutive iterations, at least one drops an option.
    for iteration in range(2 * len(options) + 3):
        required_gain = state[BEST_GAIN] + state[MIN_IMPROVEMENT] * (solution[0] >= 0)
        if branch[BOUND] < required_gain:
            return False
        state[WORK_COUNT] += count + 20
        previous_count, index = count, 0
        ranges[0].fill(np.inf)
        ranges[1].fill(-np.inf)
        while index < count:
            group, weight = int(options[index, GROUP]), options[index, WEIGHT]
            gap = 0.0
            for rate in range(2):
                value = options[index, FIRST_RATE + rate]
                gap += max(branch[HIGH + rate], value) - min(branch[LOW + rate], value)
            if iteration:
                is_retained = (
                    gap <= tolerance
                    and limits[0, group] <= weight <= limits[1, group]
                    and limits[2, group] - options[index, GAIN] - multiplier * weight <= slack
                )
            else:
                is_retained = (
                    0 <= branch[SPLIT_GROUP] != group
                    or branch[SPLIT_MIN] <= options[index, column] <= branch[SPLIT_MAX]
                )
            if is_retained:
                for quantity in range(3):
                    value = options[index, quantity]
                    ranges[0, group, quantity] = min(ranges[0, group, quantity], value)
                    ranges[1, group, quantity] = max(ranges[1, group, quantity], value)
                index += 1
            else:
                count -= 1
                for field in range(6):
                    last = options[count, field]
                    options[count, field], options[index, field] = options[index, field], last

        tolerance = _get_branch_tolerance(branch, state)
        if not _propagate_constraints(branch, state, ranges, limits, tolerance):
            return False
        if not iteration or 8 * count < 7 * previous_count:
            was_relaxed = False
            continue
        multiplier, bound = _solve_relaxation(
            options[:count], state, solution, candidates, limits[2]
        )
        branch[BOUND], branch[COUNT] = min(branch[BOUND], np.floor(bound)), count
        slack = bound - state[BEST_GAIN] - state[MIN_IMPROVEMENT] * (solution[0] >= 0)
        if was_relaxed or slack == np.inf:
            break
        was_relaxed = True
    return slack >= 0


@jit_with_cache()
def _propagate_constraints(
    branch: Floats, state: Floats, ranges: Floats, limits: Floats, tolerance: float
) -> bool:
    """Tighten `limits` and `branch` from the groups' `ranges`, and return False if infeasible."""
    min_total = max_total = gap = 0.0
    for group in range(ranges.shape[1]):
        min_total, max_total = (
            min_total + ranges[0, group, WEIGHT],
            max_total + ranges[1, group, WEIGHT],
        )
    # A group without options makes both totals infinite.
    if min_total > state[MAX_WEIGHT] or max_total < state[MIN_WEIGHT]:
        return False
    for group in range(ranges.shape[1]):
        limits[0, group] = state[MIN_WEIGHT] - max_total + ranges[1, group, WEIGHT]
        limits[1, group] = state[MAX_WEIGHT] - min_total + ranges[0, group, WEIGHT]
    for rate in range(2):
        lowest, highest = np.inf, -np.inf
        for group in range(ranges.shape[1]):
            low, high = ranges[0, group, FIRST_RATE + rate], ranges[1, group, FIRST_RATE + rate]
            lowest, highest = min(lowest, low), max(highest, high)
            branch[LOW + rate] = min(branch[LOW + rate], high)
            branch[HIGH + rate] = max(branch[HIGH + rate], low)
        if lowest > branch[LOW + rate] or highest < branch[HIGH + rate]:
            return False
        gap += max(branch[HIGH + rate] - branch[LOW + rate], 0.0)
    return gap <= tolerance


@jit_with_cache()
def _solve_relaxation(
    options: Floats, state: Floats, solution: Integers, candidates: Integers, best_values: Floats
) -> tuple[float, float]:
    """Return the multiplier on weight that minimises the bound on the gain, and that bound.

    The first two rows of `candidates` receive the best options on either side of the target weight.
    """
    gain, weight = _select_options(options, 0.0, state, solution, candidates[0], best_values)
    for group in range(len(solution)):
        candidates[1, group] = candidates[0, group]
    if state[MIN_WEIGHT] <= weight <= state[MAX_WEIGHT]:
        return 0.0, gain
    sign, target = (
        (1.0, state[MIN_WEIGHT]) if weight < state[MIN_WEIGHT] else (-1.0, state[MAX_WEIGHT])
    )
    far_gain, far_weight = _select_options(
        options, sign * 1e100, state, solution, candidates[1], best_values
    )
    while True:
        multiplier = (gain - far_gain) / (far_weight - weight)
        new_gain, new_weight = _select_options(
            options, multiplier, state, solution, candidates[2], best_values
        )
        epsilon = 1e-13 * (abs(new_gain) + abs(multiplier) * target + 1)
        if new_gain - gain + multiplier * (new_weight - weight) <= epsilon or not (
            sign * weight < sign * new_weight < sign * far_weight
        ):
            return multiplier, new_gain + multiplier * (new_weight - target) + epsilon
        side = int(sign * new_weight >= sign * target)
        if side:
            far_gain, far_weight = new_gain, new_weight
        else:
            gain, weight = new_gain, new_weight
        for group in range(len(solution)):
            candidates[side, group] = candidates[2, group]


@jit_with_cache()
def _select_options(
    options: Floats,
    multiplier: float,
    state: Floats,
    solution: Integers,
    candidate: Integers,
    best_values: Floats,
) -> tuple[float, float]:
    """Select each group's best option at `multiplier`, and return their total gain and weight.

    The selection is written to `candidate`, and also to `solution` if it beats the incumbent.
    """
    best_values.fill(-np.inf)
    for index in range(len(options)):
        group = int(options[index, GROUP])
        value = options[index, GAIN] + multiplier * options[index, WEIGHT]
        if value > best_values[group]:
            best_values[group], candidate[group] = value, index
    gain = weight = gap = 0.0
    for index in candidate:
        gain, weight = gain + options[index, GAIN], weight + options[index, WEIGHT]
    for rate in (FIRST_RATE, SECOND_RATE):
        lowest, highest = np.inf, -np.inf
        for index in candidate:
            lowest, highest = min(lowest, options[index, rate]), max(highest, options[index, rate])
        gap += highest - lowest
    is_feasible = state[MIN_WEIGHT] <= weight <= state[MAX_WEIGHT] and gap <= state[TOLERANCE]
    if is_feasible and (
        gain > state[BEST_GAIN] or (gain == state[BEST_GAIN] and gap < state[BEST_GAP])
    ):
        state[BEST_GAIN], state[BEST_GAP] = gain, gap
        for group in range(len(solution)):
            solution[group] = int(options[candidate[group], POINT])
    return gain, weight


def _split_branch(
    options: Floats, branch: Floats, tolerance: float, ranges: Floats, candidates: Floats
) -> list[Floats]:
    """Return two branches that partition the solutions of `branch`, or none if it is solved."""
    first, second = branch.copy(), branch.copy()
    for child in (first, second):
        child[SPLIT_GROUP], child[SPLIT_MIN], child[SPLIT_MAX] = -1, -np.inf, np.inf
    gap = np.ptp(candidates[..., FIRST_RATE]) + np.ptp(candidates[..., SECOND_RATE])
    max_width, column, sign = 0.0, 0, 0.0
    for rate in range(2):
        below = branch[LOW + rate] - ranges[0, :, FIRST_RATE + rate].min()
        above = ranges[1, :, FIRST_RATE + rate].max() - branch[HIGH + rate]
        if max(below, above) > max_width:
            max_width, column = max(below, above), FIRST_RATE + rate
            sign = 1.0 if above > below else -1.0
    if gap > tolerance and max_width > 0:
        # Either some group's rate is in the outer half of the undecided range, or none is.
        bound_field = (HIGH if sign > 0 else LOW) + column - FIRST_RATE
        values = sign * options[: int(branch[COUNT]), column]
        middle = min(
            sign * branch[bound_field] + max_width / 2, np.nextafter(values.max(), -np.inf)
        )
        first[SPLIT_COLUMN], first[SPLIT_MAX if sign > 0 else SPLIT_MIN] = column, sign * middle
        second[bound_field] = sign * values[values > middle].min()
        return [first, second]
    weight_differences = np.abs(candidates[0, :, WEIGHT] - candidates[1, :, WEIGHT])
    group = weight_differences.argmax()
    middle = (candidates[0, group, WEIGHT] + candidates[1, group, WEIGHT]) / 2
    for child in (first, second):
        child[SPLIT_GROUP], child[SPLIT_COLUMN] = group, WEIGHT
    first[SPLIT_MAX], second[SPLIT_MIN] = middle, np.nextafter(middle, np.inf)
    return [first, second][: 2 * (weight_differences[group] > 0)]
