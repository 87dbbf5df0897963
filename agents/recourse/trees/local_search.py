"""Pareto local search over a row's cells, with seeded random jumps to escape local optima."""

import numpy as np

from fairveil.agents.actions.constrained.frontier import CHANGES
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.batching import jit_inline, jit_internal
from fairveil.agents.recourse.branch_and_bound import SolverWorkspace
from fairveil.agents.recourse.trees.leaf_boxes import HIGH, LOW, LeafBoxes
from fairveil.agents.recourse.trees.pareto_archive import (
    GAIN_TOLERANCE,
    LENGTH,
    RNG_STATE,
    WORK,
    ParetoArchive,
    compute_required_gain,
    insert_cell,
)
from fairveil.mechanisms.typing import Floats

JUMPS_PER_EXPANSION = 32  # on average, for correlated features


@jit_internal
def search_locally(
    cost_function: CostFunction,
    boxes: LeafBoxes,
    box_count: int,
    max_work: int,
    allow_jumps: bool,
    archive: ParetoArchive,
    workspace: SolverWorkspace,
) -> None:
    """Expand the neighbourhood of each archived action, costliest first, within `max_work`.

    Once all are expanded, stop unless `allow_jumps`. Otherwise, repeatedly perturb a random action
    and take up to three greedy steps from there.
    """
    cell, feature_count = archive.cell, len(archive.cell)
    while archive.counters[WORK] < max_work:
        unexpanded = archive.counters[LENGTH] - 1
        while unexpanded >= 0 and archive.actions[unexpanded, -1]:
            unexpanded -= 1
        if unexpanded < 0 and not allow_jumps:
            return
        # With correlated features, changing only one is expensive, so most iterations evaluate a
        # jump without its neighbourhood.
        is_jump_only = (
            allow_jumps
            and cost_function.is_correlated
            and _draw_integer(archive, JUMPS_PER_EXPANSION) > 0
        )
        is_jump = unexpanded < 0 or is_jump_only
        action = archive.actions[
            _draw_integer(archive, archive.counters[LENGTH]) if is_jump else unexpanded
        ]
        action[-1] += not is_jump
        for feature in range(feature_count):
            cell[feature] = action[CHANGES + feature_count + feature]
        if is_jump:
            _perturb_cell(cost_function, boxes, action[CHANGES:], archive)
        if is_jump_only:
            _evaluate_cell(cost_function, boxes, box_count, archive, workspace)
        for _ in range(0 if is_jump_only else 3 if is_jump else 1):
            if not _evaluate_neighbours(cost_function, boxes, box_count, archive, workspace):
                break


@jit_internal
def _perturb_cell(
    cost_function: CostFunction, boxes: LeafBoxes, changes: Floats, archive: ParetoArchive
) -> None:
    """Set `archive.cell` to a random perturbation of `changes` in one to three features.

    A numeric feature also shifts those that are correlated with it.
    """
    cell, point, intervals = archive.cell, archive.scratch[1], boxes.intervals
    scale = 1.0 if _draw_integer(archive, 2) else _draw_integer(archive, 1000) / 700
    for j in range(len(point)):
        point[j] = scale * changes[j]
    for _ in range(1 + _draw_integer(archive, 3)):
        feature = _draw_integer(archive, len(cell))
        cell[feature] = _draw_integer(archive, boxes.interval_counts[feature])
        if feature < len(point):
            low = intervals[feature, cell[feature], LOW]
            high = intervals[feature, cell[feature], HIGH]
            fraction = min(_draw_integer(archive, 1000) / 600, 1.0) ** 2
            multiplier = (
                fraction
                * (min(max(0.0, low), high) - point[feature])
                / cost_function.inverse_hessian[feature, feature]
            )
            for j in range(len(point)):
                point[j] += multiplier * cost_function.inverse_hessian[feature, j]
    for j in range(len(point)):
        cell[j] = 0
        while cell[j] + 1 < boxes.interval_counts[j] and intervals[j, cell[j], HIGH] < point[j]:
            cell[j] += 1
    archive.counters[WORK] += 8 * len(cell)


@jit_internal
def _evaluate_cell(
    cost_function: CostFunction,
    boxes: LeafBoxes,
    box_count: int,
    archive: ParetoArchive,
    workspace: SolverWorkspace,
) -> None:
    """Compute the gain of `archive.cell`, and insert it if it is affordable and nondominated."""
    if compute_required_gain(cost_function, boxes, np.inf, archive) == np.inf:
        return
    gain, cell = 0.0, archive.cell
    for box in range(box_count):
        is_inside = True
        for feature in range(len(cell)):
            is_inside &= (boxes.starts[box, feature] <= cell[feature]) & (
                cell[feature] < boxes.stops[box, feature]
            )
        gain += is_inside * boxes.score_deltas[box]
    archive.counters[WORK] += box_count
    if gain > compute_required_gain(cost_function, boxes, gain, archive):
        insert_cell(cost_function, boxes, gain, archive, workspace)


@jit_inline
def _draw_integer(archive: ParetoArchive, stop: int) -> int:
    """Return an integer in `range(stop)` from a Lehmer generator, which is reseeded per row."""
    archive.counters[RNG_STATE] = archive.counters[RNG_STATE] * 48271 % 2147483647
    return archive.counters[RNG_STATE] * stop >> 31


@jit_internal
def _evaluate_neighbours(
    cost_function: CostFunction,
    boxes: LeafBoxes,
    box_count: int,
    archive: ParetoArchive,
    workspace: SolverWorkspace,
) -> bool:
    """Evaluate every cell that differs from `archive.cell` in one feature, and move to the best.

    The best has the largest margin over its required gain. Return False if no affordable neighbour
    has a positive gain.
    """
    cell, differences, feature_count = archive.cell, archive.axis_differences, len(archive.cell)
    for feature in range(feature_count):
        for interval in range(boxes.interval_counts[feature] + 1):
            differences[feature, interval] = 0
    for box in range(box_count):
        mismatch_count = mismatched_feature = 0
        for feature in range(feature_count):
            is_outside = (cell[feature] < boxes.starts[box, feature]) | (
                cell[feature] >= boxes.stops[box, feature]
            )
            mismatch_count += is_outside
            mismatched_feature += feature * is_outside
        if mismatch_count < 2:
            for feature in range(
                mismatched_feature, mismatched_feature + 1 if mismatch_count else feature_count
            ):
                differences[feature, boxes.starts[box, feature]] += boxes.score_deltas[box]
                differences[feature, boxes.stops[box, feature]] -= boxes.score_deltas[box]
    archive.counters[WORK] += box_count
    best_margin, best_feature, best_interval = -np.inf, -1, 0
    for feature in range(feature_count):
        current_interval, gain = cell[feature], 0.0
        archive.counters[WORK] += 2 * boxes.interval_counts[feature]
        for interval in range(boxes.interval_counts[feature]):
            cell[feature], gain = interval, gain + differences[feature, interval]
            if gain > GAIN_TOLERANCE:
                margin = gain - compute_required_gain(
                    cost_function, boxes, gain - min(best_margin, 0.0), archive
                )
                if margin > 0:
                    insert_cell(cost_function, boxes, gain, archive, workspace)
                if margin > best_margin and interval != current_interval:
                    best_margin, best_feature, best_interval = margin, feature, interval
        cell[feature] = current_interval
    if best_feature >= 0:
        cell[best_feature] = best_interval
    return best_feature >= 0
