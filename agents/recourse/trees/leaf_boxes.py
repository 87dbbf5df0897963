"""Decomposition of a tree ensemble into hyperrectangles over one row's reachable values.

The splits that the row can cross divide each mutable feature into *intervals*. A *cell* is one
interval of each feature, and the score is constant on it. Each reachable leaf becomes a *box*, a
hyperrectangle of cells. A cell's gain is the sum of `score_deltas` over the boxes that contain it.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.batching import jit_internal
from fairveil.agents.recourse.branch_and_bound import compute_power
from fairveil.mechanisms.scorers.trees import (
    INPUT,
    LEAF,
    LEFT,
    MASK_OFFSET,
    RIGHT,
    TreeScorer,
    select_child,
)
from fairveil.mechanisms.typing import Bools, Floats

Int32s = NDArray[np.int32]
# The columns of an interval: the bounds on the change, and the cost term of the smallest change.
LOW, HIGH, COST_TERM = range(3)
# The columns of a bin range: the first and last reachable bins, and the row's own.
FIRST, LAST, CURRENT = range(3)
OVERFLOW = -1


class BinnedEnsemble(NamedTuple):
    """A scorer's trees, with each mutable feature discretised into bins at all its split values."""

    roots: Int32s
    nodes: Int32s
    values: Floats
    goes_left: Bools
    feature_indices: Int32s  # per node: the index of its feature among the mutable ones, or -1
    split_bins: Int32s  # per node that splits a mutable numeric feature: the last bin on the left
    split_values: Floats  # (numeric features, bins): each bin's inclusive upper edge
    bin_counts: Int32s  # per mutable feature: its number of bins or categories

    @classmethod
    def from_scorer(cls, scorer: TreeScorer, action_set: ActionSet) -> Self:
        """Bin the splits of `scorer` on the mutable features of `action_set`."""
        feature_indices, split_bins = np.full((2, len(scorer.nodes)), -1, np.int32)
        edges_by_feature = []
        for feature, name in enumerate(action_set.names):
            uses_feature = scorer.nodes[:, INPUT] == [*scorer.inputs, name].index(name)
            feature_indices[uses_feature] = feature
            if name in action_set.numeric_features:
                split_values, split_bins[uses_feature] = np.unique(
                    scorer.values[uses_feature], return_inverse=True
                )
                edges_by_feature.append(np.append(split_values, np.inf))
        bin_counts = np.array(
            [*map(len, edges_by_feature), *map(len, action_set.categories.values())], np.int32
        )
        table = np.full((len(edges_by_feature), bin_counts.max(initial=1)), np.inf)
        for row, split_values in zip(table, edges_by_feature, strict=True):
            row[: len(split_values)] = split_values
        trees = scorer.roots, scorer.nodes, scorer.values, scorer.goes_left
        return cls(*trees, feature_indices, split_bins, table, bin_counts)


class LeafBoxes(NamedTuple):
    """One thread's preallocated arrays for the boxes and intervals of one row."""

    starts: Int32s  # (boxes, features): the first interval
    stops: Int32s  # (boxes, features): one past the last interval
    score_deltas: Floats
    nodes: Int32s  # per box: the root of its subtree
    bin_ranges: Int32s  # (features, 3): FIRST, LAST and CURRENT
    interval_indices: Int32s  # (features, bins + 1): how many intervals start before the bin
    intervals: Floats  # (features, intervals, 3): LOW, HIGH and COST_TERM
    interval_counts: Int32s  # per feature
    current_cell: Int32s  # per feature: the interval that contains the row

    @classmethod
    def from_ensemble(cls, ensemble: BinnedEnsemble, max_boxes: int) -> Self:
        """Allocate space for `max_boxes` boxes of `ensemble`."""
        feature_count, bin_count = len(ensemble.bin_counts), ensemble.split_values.shape[1]
        starts, stops = np.zeros((2, max_boxes, feature_count), np.int32)
        bin_ranges, interval_indices = (
            np.zeros((feature_count, width), np.int32) for width in (3, bin_count + 1)
        )
        interval_counts, current_cell = np.zeros((2, feature_count), np.int32)
        score_deltas, nodes = np.zeros(max_boxes), np.zeros(max_boxes, np.int32)
        intervals = np.zeros((feature_count, bin_count, 3))
        return cls(
            starts,
            stops,
            score_deltas,
            nodes,
            bin_ranges,
            interval_indices,
            intervals,
            interval_counts,
            current_cell,
        )


@jit_internal
def build_boxes(
    ensemble: BinnedEnsemble,
    cost_function: CostFunction,
    inputs: Floats,
    values: Floats,
    change_bounds: Floats,
    max_cost: float,
    boxes: LeafBoxes,
) -> int:
    """Fill `boxes` for one row, and return their number, or OVERFLOW if they do not fit.

    `inputs` are the row's scorer inputs, and `values` its mutable features. `change_bounds`
    concatenates the numeric features' lower bounds, upper bounds and minimum absolute changes.
    """
    numeric_count = len(cost_function.scales)
    for feature in range(len(values)):
        bin_range = boxes.bin_ranges[feature]
        if feature >= numeric_count:
            bin_range[FIRST] = bin_range[LAST] = bin_range[CURRENT] = int(values[feature])
            for level in range(ensemble.bin_counts[feature]):
                if (
                    cost_function.transition_costs[
                        feature - numeric_count, bin_range[CURRENT], level
                    ]
                    <= max_cost
                ):
                    bin_range[FIRST], bin_range[LAST] = (
                        min(bin_range[FIRST], level),
                        max(bin_range[LAST], level),
                    )
        else:
            split_values, value = ensemble.split_values[feature], values[feature]
            bin_range[FIRST] = _find_bin(split_values, value + change_bounds[feature])
            bin_range[CURRENT] = _find_bin(split_values, value)
            bin_range[LAST] = _find_bin(
                split_values, value + change_bounds[numeric_count + feature]
            )
    box_count = _traverse_trees(ensemble, inputs, numeric_count, boxes)
    if box_count == OVERFLOW:
        return box_count
    for feature in range(len(values)):
        _build_intervals(
            ensemble,
            cost_function,
            feature,
            values[feature],
            change_bounds,
            max_cost,
            box_count,
            boxes,
        )
    retained_count = 0
    # Skip the roots' boxes, which add the same constant to every cell.
    for box in range(len(ensemble.roots), box_count):
        is_empty = boxes.score_deltas[box] == 0
        for feature in range(len(values)):
            start = boxes.interval_indices[feature, boxes.starts[box, feature]]
            stop = boxes.interval_indices[feature, boxes.stops[box, feature]]
            boxes.starts[retained_count, feature] = start
            boxes.stops[retained_count, feature] = stop
            is_empty |= start == stop
        boxes.score_deltas[retained_count] = boxes.score_deltas[box]
        retained_count += not is_empty
    return retained_count


@jit_internal
def _find_bin(split_values: Floats, value: float) -> int:
    """Return the index of the first of `split_values` that is at least `value`."""
    low, high = 0, len(split_values) - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if split_values[middle] < value else (low, middle)
    return low


@jit_internal
def _traverse_trees(
    ensemble: BinnedEnsemble, inputs: Floats, numeric_count: int, boxes: LeafBoxes
) -> int:
    """Create the boxes, in units of bins, and return their number or OVERFLOW.

    Each box descends to the leaf nearest the row, and enqueues a box for each reachable branch that
    it does not take. A box's delta is its leaf value minus its parent box's, so the deltas over any
    cell telescope to that cell's leaf value.
    """
    nodes, feature_count, box_count = ensemble.nodes, len(boxes.bin_ranges), len(ensemble.roots)
    starts, stops = boxes.starts[-1], boxes.stops[-1]  # the last row is scratch space
    box = 0
    while box < box_count:
        is_root, first_child = box < len(ensemble.roots), box_count
        node = ensemble.roots[box] if is_root else boxes.nodes[box]
        for feature in range(feature_count):
            starts[feature] = (
                boxes.bin_ranges[feature, FIRST] if is_root else boxes.starts[box, feature]
            )
            stops[feature] = (
                boxes.bin_ranges[feature, LAST] + 1 if is_root else boxes.stops[box, feature]
            )
        while nodes[node, INPUT] != LEAF:
            feature = ensemble.feature_indices[node]
            if feature < 0 or boxes.bin_ranges[feature, FIRST] == boxes.bin_ranges[feature, LAST]:
                node = select_child(node, inputs, nodes, ensemble.values, ensemble.goes_left)
                continue
            nearest = min(
                max(boxes.bin_ranges[feature, CURRENT], starts[feature]), stops[feature] - 1
            )
            start, end, split = starts[feature], stops[feature], node
            while start < end:  # over runs of bins that have the same child
                if feature < numeric_count:
                    goes_left = start <= ensemble.split_bins[split]
                    stop = min(ensemble.split_bins[split] + 1, end) if goes_left else end
                else:
                    sides = ensemble.goes_left[nodes[split, MASK_OFFSET] :]
                    goes_left, stop = sides[start], start + 1
                    while stop < end and sides[stop] == goes_left:
                        stop += 1
                child = nodes[split, LEFT if goes_left else RIGHT]
                if start <= nearest < stop:
                    node, starts[feature], stops[feature] = child, start, stop
                elif box_count + 1 == len(boxes.score_deltas):
                    return OVERFLOW
                else:
                    for other_feature in range(feature_count):
                        boxes.starts[box_count, other_feature] = starts[other_feature]
                        boxes.stops[box_count, other_feature] = stops[other_feature]
                    boxes.starts[box_count, feature], boxes.stops[box_count, feature] = start, stop
                    boxes.nodes[box_count], box_count = child, box_count + 1
                start = stop
        boxes.score_deltas[box] += ensemble.values[node]
        for child_box in range(first_child, box_count):
            boxes.score_deltas[child_box] = -ensemble.values[node]
        box += 1
    return box_count


@jit_internal
def _build_intervals(
    ensemble: BinnedEnsemble,
    cost_function: CostFunction,
    feature: int,
    value: float,
    change_bounds: Floats,
    max_cost: float,
    box_count: int,
    boxes: LeafBoxes,
) -> None:
    """Merge adjacent bins of `feature` that no box separates, and keep the feasible intervals."""
    interval_indices = boxes.interval_indices[feature]
    numeric_count = len(cost_function.scales)
    interval_count = 0
    first_bin = boxes.bin_ranges[feature, FIRST]
    end = boxes.bin_ranges[feature, LAST] + 1
    current_bin = boxes.bin_ranges[feature, CURRENT]
    # `interval_indices` temporarily flags the bins at which an interval starts.
    for index in range(first_bin, end + 1):
        interval_indices[index] = feature >= numeric_count or index == end
    for box in range(len(ensemble.roots), box_count):
        interval_indices[boxes.starts[box, feature]] = interval_indices[
            boxes.stops[box, feature]
        ] = 1
    start = first_bin
    while start < end:
        stop, interval = start + 1, boxes.intervals[feature, interval_count]
        while not interval_indices[stop]:
            stop += 1
        interval_indices[start] = interval_count
        if start <= current_bin < stop:
            boxes.current_cell[feature] = interval_count
        if feature >= numeric_count:
            interval[LOW] = interval[HIGH] = start - current_bin
            interval[COST_TERM] = cost_function.transition_costs[
                feature - numeric_count, current_bin, start
            ]
            interval_count += interval[COST_TERM] <= max_cost
        else:
            interval[LOW] = change_bounds[feature]
            interval[HIGH] = change_bounds[numeric_count + feature]
            lower_split = (
                ensemble.split_values[feature, start - 1] if start > first_bin else -np.inf
            )
            upper_split = ensemble.split_values[feature, stop - 1] if stop < end else np.inf
            if start > current_bin:
                interval[LOW] = change_bounds[2 * numeric_count + feature]
            elif stop <= current_bin:
                interval[HIGH] = -change_bounds[2 * numeric_count + feature]
            interval_count += _clip_interval(
                interval,
                value,
                lower_split,
                upper_split,
                cost_function.steps[feature],
                cost_function.scales[feature],
            )
            min_change = max(interval[LOW], -interval[HIGH], 0.0)
            interval[COST_TERM] = compute_power(
                min_change / cost_function.scales[feature], cost_function.power
            )
        start = stop
    interval_indices[end] = boxes.interval_counts[feature] = interval_count


@jit_internal
def _clip_interval(
    interval: Floats,
    value: float,
    lower_split: float,
    upper_split: float,
    step: float,
    scale: float,
) -> bool:
    """Clip `interval` to the changes with `lower_split < value + change <= upper_split`.

    The condition holds after floating-point rounding of the sum. Return whether any change remains.
    """
    epsilon, original_low = step if step else 1e-12 * (abs(value) + scale), interval[LOW]
    if lower_split > -np.inf:
        low = np.floor((lower_split - value) / step) * step if step else lower_split - value
        while value + low <= lower_split:
            low = np.rint(low / step + 1) * step if step else low + epsilon
        interval[LOW] = max(interval[LOW], min(low, 0.0) if value > lower_split else low)
    if upper_split < np.inf:
        high = np.ceil((upper_split - value) / step) * step if step else upper_split - value
        while value + high > upper_split:
            high = np.rint(high / step - 1) * step if step else high - epsilon
        interval[HIGH] = min(interval[HIGH], max(high, 0.0) if value <= upper_split else high)
    # LightGBM gives zero a bin that is narrower than `epsilon`.
    if lower_split < value + interval[HIGH] <= upper_split and interval[HIGH] >= original_low:
        interval[LOW] = min(interval[LOW], interval[HIGH])
    return interval[LOW] <= interval[HIGH]
