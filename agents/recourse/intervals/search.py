"""Best-first branch and bound over one row's boxes of actions.

The next box is the one whose bounds on cost and score leave the most regret, so a search that stops
early has refined all of the frontier evenly. It is complete when no regret exceeds `TOLERANCE`.
"""

from typing import NamedTuple, Self

import numpy as np

from fairveil.agents.actions.constrained.frontier import DECLINED_GAIN
from fairveil.agents.recourse.batching import copy_row, jit_inline, jit_internal
from fairveil.agents.recourse.intervals.archive import (
    MAX_ARCHIVE_LENGTH,
    TOLERANCE,
    compute_regret,
    compute_value,
    drop_useless_actions,
    get_cost_weight,
    insert_action,
)
from fairveil.agents.recourse.intervals.boxes import POINT, bisect_range, compute_cost_bound
from fairveil.agents.recourse.intervals.local_search import draw_uniform, mutate_action, probe_box
from fairveil.agents.recourse.intervals.problem import (
    MIN_CHANGE,
    SCALE,
    STEP,
    RowProblem,
    load_changes,
    try_action,
)
from fairveil.agents.recourse.intervals.program import HIGH, LOW
from fairveil.agents.recourse.intervals.score_bounds import (
    DEPENDENCIES,
    compute_score_bound,
    measure_looseness,
    set_linear_base,
)
from fairveil.mechanisms.typing import Floats, Indexes

COST_BOUND, VALUE_BOUND, SPLIT_FEATURE = range(3)  # the columns of `bounds`
# A feature's priority for splitting is its share of the score bound's slack, plus these.
BASE_PRIORITY, RULE_PRIORITY = 0.3, 0.5
MUTATIONS_PER_SPLIT = 0.7  # for each mutable feature, after a search that is incomplete
MIN_WIDTH = 1e-7  # relative to the feature's scale: a narrower range is not split


class BoxQueue(NamedTuple):
    """One thread's boxes, with a binary max-heap of the regrets of those yet to be split."""

    boxes: Floats
    bounds: Floats  # by box
    heap_regrets: Floats
    heap_boxes: Indexes
    priorities: Floats  # scratch space, by mutable feature

    @classmethod
    def from_sizes(cls, max_splits: int, feature_count: int) -> Self:
        """Allocate a queue for searches with up to `max_splits` splits."""
        box_count = max_splits + 1
        return cls(
            np.empty((box_count, 3, feature_count)),
            np.empty((box_count, 3)),
            np.empty(box_count),
            np.empty(box_count, np.intp),
            np.empty(feature_count),
        )


@jit_inline
def search_row(problem: RowProblem, queue: BoxQueue, score: float, max_splits: int) -> bool:
    """Fill the archive for a row with this `score`, and return whether it is provably complete."""
    archive, changes, boxes = problem.archive, problem.changes, queue.boxes
    for feature in range(len(changes)):
        changes[feature] = boxes[0, POINT, feature] = 0
    is_declined = load_changes(problem, changes, changes) < 0
    set_linear_base(problem.bounder, problem.registers, score)
    archive.length[0], archive.max_useful_cost[0], problem.rng_state[0] = 0, archive.max_cost, 1
    insert_action(archive, 0.0, DECLINED_GAIN if is_declined else score, changes)
    copy_row(problem.root[LOW], boxes[0, LOW])
    copy_row(problem.root[HIGH], boxes[0, HIGH])
    heap_length, split_count = _add_box(problem, queue, 0, 0.0, 0), 0
    while heap_length and split_count < max_splits:
        box, heap_length = queue.heap_boxes[0], _pop_heap(queue, heap_length)
        cost = queue.bounds[box, COST_BOUND]
        regret = compute_regret(archive, cost, queue.bounds[box, VALUE_BOUND])
        if regret <= TOLERANCE:
            continue
        if heap_length and regret < 0.9 * queue.heap_regrets[0]:
            heap_length = _push_heap(queue, heap_length, box, regret)
            continue
        split_count += 1
        margin = draw_uniform(problem) * regret / get_cost_weight(archive, cost)
        probe_box(problem, boxes[box], cost + margin)
        feature = int(queue.bounds[box, SPLIT_FEATURE])
        for row in range(3):
            copy_row(boxes[box, row], boxes[split_count, row])
        boxes[box, HIGH, feature], boxes[split_count, LOW, feature] = bisect_range(
            boxes[box, LOW, feature],
            boxes[box, HIGH, feature],
            problem.limits[STEP, feature],
            problem.limits[MIN_CHANGE, feature],
        )
        heap_length = _add_box(problem, queue, box, cost, heap_length)
        heap_length = _add_box(problem, queue, split_count, cost, heap_length)
    is_exact = not heap_length and archive.length[0] < MAX_ARCHIVE_LENGTH
    for _ in range(int(MUTATIONS_PER_SPLIT * len(changes) * max_splits) if heap_length else 0):
        mutate_action(problem)
    drop_useless_actions(archive)
    return is_exact


@jit_internal
def _add_box(
    problem: RowProblem, queue: BoxQueue, index: int, parent_cost: float, heap_length: int
) -> int:
    """Bound the box `index`, queue it if it may hold a better action, and return `heap_length`."""
    archive, box = problem.archive, queue.boxes[index]
    cost = max(parent_cost, compute_cost_bound(problem.cost_function, problem.values, box))
    if cost >= archive.max_useful_cost[0]:
        return heap_length
    rule_features = load_changes(problem, box[LOW], box[HIGH])
    if rule_features < 0:
        return heap_length
    value = compute_value(archive, compute_score_bound(problem.bounder, problem.registers))
    regret = compute_regret(archive, cost, value)
    if regret <= TOLERANCE:
        return heap_length
    feature, is_constant = _select_feature(problem, queue.priorities, box, rule_features)
    if is_constant or feature < 0:
        copy_row(box[POINT], problem.changes)
        try_action(problem, box)
    if feature < 0:
        return heap_length
    bounds = queue.bounds[index]
    bounds[COST_BOUND], bounds[VALUE_BOUND], bounds[SPLIT_FEATURE] = cost, value, feature
    return _push_heap(queue, heap_length, index, regret)


@jit_inline
def _select_feature(
    problem: RowProblem, priorities: Floats, box: Floats, rule_features: int
) -> tuple[int, bool]:
    """Return the feature to split or -1, and whether score and rules are constant on `box`."""
    bounder, total = problem.bounder, 0.0
    for feature in range(len(priorities)):
        priorities[feature] = 0
    for index in bounder.varying:
        looseness = measure_looseness(bounder, problem.registers, index)
        total += looseness
        for feature in range(len(priorities)):
            priorities[feature] += looseness * (bounder.inputs[index, DEPENDENCIES] >> feature & 1)
    selected, max_priority = -1, 0.0
    for feature in range(len(priorities)):
        width = (box[HIGH, feature] - box[LOW, feature]) / problem.limits[SCALE, feature]
        share = priorities[feature] / total if total else 0.0
        priority = width * (BASE_PRIORITY + share + RULE_PRIORITY * (rule_features >> feature & 1))
        if priority > max_priority and (width > MIN_WIDTH or problem.limits[STEP, feature]):
            selected, max_priority = feature, priority
    return selected, not (total or rule_features)


@jit_inline
def _push_heap(queue: BoxQueue, length: int, box: int, regret: float) -> int:
    """Add `box` to the heap of this `length`, and return the new length."""
    regrets, boxes, index = queue.heap_regrets, queue.heap_boxes, length
    while index and regrets[(index - 1) >> 1] < regret:
        parent = (index - 1) >> 1
        regrets[index], boxes[index], index = regrets[parent], boxes[parent], parent
    regrets[index], boxes[index] = regret, box
    return length + 1


@jit_inline
def _pop_heap(queue: BoxQueue, length: int) -> int:
    """Remove the top of the heap of this `length`, and return the new length."""
    regrets, boxes, index, last = queue.heap_regrets, queue.heap_boxes, 0, length - 1
    while 2 * index + 1 < last:
        child = 2 * index + 1
        child += (child + 1 < last) & (regrets[child + 1] > regrets[child])
        if regrets[child] <= regrets[last]:
            break
        regrets[index], boxes[index], index = regrets[child], boxes[child], child
    regrets[index], boxes[index] = regrets[last], boxes[last]
    return last
