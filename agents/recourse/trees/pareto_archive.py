"""The archive of nondominated cells that the tree searches build for one row."""

from typing import NamedTuple, Self

import numpy as np

from fairveil.agents.actions.constrained.frontier import CHANGES, COST, GAIN
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.batching import copy_row, jit_inline, jit_internal
from fairveil.agents.recourse.branch_and_bound import (
    BRANCH_COUNT,
    SolverWorkspace,
    compute_base_tolerance,
    compute_power,
    minimise_objective,
)
from fairveil.agents.recourse.trees.leaf_boxes import COST_TERM, HIGH, LOW, Int32s, LeafBoxes
from fairveil.mechanisms.typing import Floats

MAX_PLANE_SIZE = 2**18
MAX_ARCHIVE_LENGTH = 4096
DUAL_ASCENT_PASSES = 2
SOLVER_TOLERANCE = 4e-4  # in utility
GAIN_TOLERANCE = 1e-9  # exceeds the rounding error between sums of the same leaves
LENGTH, WORK, RNG_STATE = range(3)  # indices into `ParetoArchive.counters`


class ParetoArchive(NamedTuple):
    """One row's frontier so far, sorted by cost, with one thread's search state.

    After its changes, each action holds its cell, and a flag for whether local search has expanded
    it. `cell` is the cell under evaluation, as an interval index per feature.
    """

    actions: Floats
    counters: Int32s
    cell: Int32s
    feature_order: Int32s  # by increasing number of intervals
    active_boxes: Int32s  # (depths, boxes): those that contain the intervals fixed so far
    active_box_counts: Int32s
    plane_differences: Floats  # a flattened 2-D difference array of gains
    axis_differences: Floats  # (features, intervals + 1): a difference array of gains per feature
    scratch: Floats  # (2, numeric features): dual multipliers, and a point
    zero_weights: Floats
    max_cost: float
    max_cost_weight: float

    @classmethod
    def from_boxes(
        cls, boxes: LeafBoxes, numeric_count: int, max_cost: float, max_cost_weight: float
    ) -> Self:
        """Allocate an archive that matches the dimensions of `boxes`."""
        max_boxes, feature_count = boxes.starts.shape
        return cls(
            np.zeros((MAX_ARCHIVE_LENGTH, CHANGES + 2 * feature_count + 1)),
            np.zeros(3, np.int64),
            np.zeros(feature_count, np.int32),
            np.zeros(feature_count, np.int32),
            np.zeros((feature_count + 1, max_boxes), np.int32),
            np.zeros(feature_count + 1, np.int32),
            np.zeros(MAX_PLANE_SIZE),
            np.zeros((feature_count, boxes.interval_indices.shape[1])),
            np.zeros((2, numeric_count)),
            np.zeros(numeric_count),
            max_cost,
            max_cost_weight,
        )


@jit_inline
def _compute_separable_bound(
    cost_function: CostFunction, boxes: LeafBoxes, cell: Int32s
) -> tuple[float, float]:
    """Return a lower bound on the base cost of `cell`, and the exact cost of its categories.

    The bound is tight for uncorrelated features.
    """
    total = largest = category_cost = 0.0
    for feature in range(len(cell)):
        cost_term = boxes.intervals[feature, cell[feature], COST_TERM]
        if feature < len(cost_function.scales):
            total, largest = total + cost_term, max(largest, cost_term)
        else:
            category_cost += cost_term
    return max(cost_function.sum_bound_factor * total, largest), category_cost


@jit_inline
def _bisect_right(archive: ParetoArchive, column: int, value: float) -> int:
    """Return the index of the first archived action whose `column` exceeds `value`."""
    low, high = 0, archive.counters[LENGTH]
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if archive.actions[middle, column] > value else (middle + 1, high)
    return low


@jit_inline
def compute_required_gain(
    cost_function: CostFunction, boxes: LeafBoxes, gain: float, archive: ParetoArchive
) -> float:
    """Return a gain that `archive.cell` must exceed to be nondominated, or inf if unaffordable.

    It is the best archived gain at a lower bound on the cell's cost. The slower dual bound is
    computed only if the separable bound gives a result below `gain`.
    """
    base, category_cost = _compute_separable_bound(cost_function, boxes, archive.cell)
    for use_dual_bound in range(1 + cost_function.is_correlated):
        if use_dual_bound:
            base = max(base, _compute_dual_bound(cost_function, boxes, archive))
        cost = compute_power(base, 1 / cost_function.root) + category_cost
        if cost > archive.max_cost:
            return np.inf
        required_gain = (
            archive.actions[_bisect_right(archive, COST, cost) - 1, GAIN] + GAIN_TOLERANCE
        )
        if required_gain >= gain:
            break
    return required_gain


@jit_inline
def _compute_dual_bound(
    cost_function: CostFunction, boxes: LeafBoxes, archive: ParetoArchive
) -> float:
    """Return a lower bound on the base cost of `archive.cell`, by dual coordinate ascent.

    Each update projects one feature onto its interval, and moves those correlated with it.
    """
    multipliers, point, lower_bound = archive.scratch[0], archive.scratch[1], 0.0
    for j in range(len(point)):
        multipliers[j] = point[j] = 0
    for _ in range(DUAL_ASCENT_PASSES):
        for j in range(len(point)):
            interval = boxes.intervals[j, archive.cell[j]]
            inverse_curvature = cost_function.inverse_hessian[j, j]
            unconstrained = point[j] - inverse_curvature * multipliers[j]
            update = (
                min(max(unconstrained, interval[LOW]), interval[HIGH]) - unconstrained
            ) / inverse_curvature - multipliers[j]
            if update:
                multipliers[j] += update
                for other in range(len(point)):
                    point[other] += update * cost_function.inverse_hessian[j, other]
    for j in range(len(point)):
        if multipliers[j]:
            active_bound = boxes.intervals[j, archive.cell[j], LOW if multipliers[j] > 0 else HIGH]
            lower_bound += multipliers[j] * (active_bound - point[j] / 2)
    archive.counters[WORK] += 4 * len(point)
    return lower_bound * (1 - 1e-9)


@jit_internal
def insert_cell(
    cost_function: CostFunction,
    boxes: LeafBoxes,
    gain: float,
    archive: ParetoArchive,
    workspace: SolverWorkspace,
) -> None:
    """Find the cheapest action in `archive.cell`, and insert it unless it is dominated.

    `gain` is the cell's gain. Archived actions that the new one dominates are removed.
    """
    actions, length, cell = archive.actions, archive.counters[LENGTH], archive.cell
    dominator = _bisect_right(archive, GAIN, gain - GAIN_TOLERANCE)
    cost_limit = actions[dominator, COST] if dominator < length else archive.max_cost * (1 + 1e-12)
    base, category_cost = _compute_separable_bound(cost_function, boxes, cell)
    if category_cost >= cost_limit or length == MAX_ARCHIVE_LENGTH:
        return
    base_limit = compute_power(cost_limit - category_cost, cost_function.root)
    for feature in range(len(cost_function.scales)):
        interval = boxes.intervals[feature, cell[feature]]
        workspace.low[feature], workspace.high[feature] = interval[LOW], interval[HIGH]
        workspace.incumbent[feature] = workspace.point[feature] = min(
            max(0.0, interval[LOW]), interval[HIGH]
        )
    if cost_function.is_correlated and base < base_limit:
        tolerance = compute_base_tolerance(
            cost_function, base, archive.max_cost_weight, SOLVER_TOLERANCE
        )
        workspace.counters[BRANCH_COUNT] = 0
        base = minimise_objective(
            cost_function, archive.zero_weights, 0.0, 1.0, base_limit, tolerance, workspace
        )
        archive.counters[WORK] += (
            workspace.counters[BRANCH_COUNT] * 4 * len(cost_function.scales) ** 2
        )
    if base >= base_limit:
        return
    cost = compute_power(base, 1 / cost_function.root) + category_cost
    start = max(_bisect_right(archive, COST, cost * (1 - 1e-12)), 1)
    stop = _bisect_right(archive, GAIN, gain + GAIN_TOLERANCE)
    shift = start + 1 - max(stop, start)
    for offset in range(length - stop):
        index = length - 1 - offset if shift > 0 else stop + offset
        copy_row(actions[index], actions[index + shift])
    archive.counters[LENGTH] = length + shift
    action = actions[start]
    action[COST], action[GAIN], action[-1] = cost, gain, False
    for feature in range(len(cell)):
        is_numeric = feature < len(cost_function.scales)
        action[CHANGES + feature] = (
            workspace.incumbent[feature]
            if is_numeric
            else boxes.intervals[feature, cell[feature], LOW]
        )
        action[CHANGES + len(cell) + feature] = cell[feature]
