"""Exhaustive search of a row's cells, which yields its exact frontier."""

import numpy as np

from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.batching import jit_internal
from fairveil.agents.recourse.branch_and_bound import SolverWorkspace
from fairveil.agents.recourse.trees.leaf_boxes import Int32s, LeafBoxes
from fairveil.agents.recourse.trees.pareto_archive import (
    WORK,
    ParetoArchive,
    compute_required_gain,
    insert_cell,
)


@jit_internal
def search_exhaustively(
    cost_function: CostFunction,
    boxes: LeafBoxes,
    box_count: int,
    max_work: int,
    archive: ParetoArchive,
    workspace: SolverWorkspace,
) -> bool:
    """Insert every nondominated cell into `archive`, or return False if `max_work` is exceeded.

    A depth-first search fixes all features but the last two, which are scanned as a plane. It
    prunes a branch whose upper bound on the gain is dominated at its lower bound on the cost.
    """
    cell, active_boxes, active_box_counts = (
        archive.cell,
        archive.active_boxes,
        archive.active_box_counts,
    )
    plane_depth, depth, active_box_counts[0] = len(cell) - 2, 0, box_count
    for box in range(box_count):
        active_boxes[0, box] = box
    for feature in range(len(cell)):
        cell[feature] = boxes.current_cell[feature]
    cell[archive.feature_order[0]] = (
        -1 if plane_depth else boxes.current_cell[archive.feature_order[0]]
    )
    while depth >= 0:
        if depth == plane_depth:
            _scan_plane(
                cost_function,
                boxes,
                active_boxes[depth, : active_box_counts[depth]],
                archive,
                workspace,
            )
            if archive.counters[WORK] > max_work:
                return False
            depth -= 1
            continue
        feature = archive.feature_order[depth]
        cell[feature] += 1
        if cell[feature] == boxes.interval_counts[feature]:
            cell[feature], depth = boxes.current_cell[feature], depth - 1
            continue
        required_gain = compute_required_gain(cost_function, boxes, 0.0, archive)
        if required_gain == np.inf:
            continue
        active_count, max_gain = 0, 0.0
        for box in active_boxes[depth, : active_box_counts[depth]]:
            is_inside = (boxes.starts[box, feature] <= cell[feature]) & (
                cell[feature] < boxes.stops[box, feature]
            )
            active_boxes[depth + 1, active_count] = box
            active_count += is_inside
            max_gain += is_inside * max(boxes.score_deltas[box], 0.0)
        if max_gain > required_gain:
            depth += 1
            active_box_counts[depth] = active_count
            if depth < plane_depth:
                cell[archive.feature_order[depth]] = -1
    return True


@jit_internal
def _scan_plane(
    cost_function: CostFunction,
    boxes: LeafBoxes,
    active_boxes: Int32s,
    archive: ParetoArchive,
    workspace: SolverWorkspace,
) -> None:
    """Evaluate every cell in the plane of the last two features of `archive.feature_order`.

    Each box adds its delta at the corners of a 2-D difference array, whose prefix sums are gains.
    """
    cell = archive.cell
    differences = archive.plane_differences
    row_feature = archive.feature_order[-2]
    column_feature = archive.feature_order[-1]
    row_count, column_count = (
        boxes.interval_counts[row_feature],
        boxes.interval_counts[column_feature],
    )
    width, column_sums = column_count + 1, archive.axis_differences[0]
    for index in range((row_count + 1) * width):
        differences[index] = 0
    for box in active_boxes:
        top, bottom = boxes.starts[box, row_feature] * width, boxes.stops[box, row_feature] * width
        left = boxes.starts[box, column_feature]
        right = boxes.stops[box, column_feature]
        delta = boxes.score_deltas[box]
        differences[top + left] += delta
        differences[top + right] -= delta
        differences[bottom + left] -= delta
        differences[bottom + right] += delta
    for column in range(column_count):
        column_sums[column] = 0
    for row in range(row_count):
        row_differences = differences[row * width :]
        for column in range(column_count):
            column_sums[column] += row_differences[column]
        cell[row_feature], cell[column_feature] = row, boxes.current_cell[column_feature]
        required_gain = compute_required_gain(cost_function, boxes, 0.0, archive)
        if required_gain == np.inf:
            continue
        gain = 0.0
        for column in range(column_count):
            gain += column_sums[column]
            if gain > required_gain:
                cell[column_feature] = column
                if gain > compute_required_gain(cost_function, boxes, gain, archive):
                    insert_cell(cost_function, boxes, gain, archive, workspace)
    cell[row_feature], cell[column_feature] = (
        boxes.current_cell[row_feature],
        boxes.current_cell[column_feature],
    )
