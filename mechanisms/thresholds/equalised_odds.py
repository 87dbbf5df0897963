"""The threshold solver for equalised odds, where the TPR and FPR gaps share one tolerance.

Both rates rise with the operating point, so a group's points inside a box of the ROC plane are
consecutive. The solver tests boxes whose width and height sum to the tolerance. It is exact if
`MAX_ANCHORS` and `MAX_LOOKUPS` allow a box for every combination of rates that occurs, and
otherwise subsamples the boxes.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fairveil.mechanisms.metrics.confusion import RATES
from fairveil.mechanisms.runtime.jit import jit_with_cache
from fairveil.mechanisms.thresholds.operating_points import GAP_EPSILON, Integers, OperatingPoints
from fairveil.mechanisms.typing import Floats

# Two groups are searched exhaustively if they have at most this many candidate pairs.
MAX_PAIRS = 200_000_000
MAX_ANCHORS = 2048
MAX_LOOKUPS = 40_000_000


class EqualisedOddsSolver:
    """A solver over all groups' operating points in the ROC plane."""

    def __init__(self, groups: Sequence[OperatingPoints]) -> None:
        roc_curves = [
            np.array([group.compute_rate(RATES[name]) for name in ("tpr", "fpr")])
            for group in groups
        ]
        orders = [_sort_points(rates, require_monotone=len(groups) > 2) for rates in roc_curves]
        self._point_indexes = np.concatenate(orders)
        self._offsets = np.cumsum([0, *map(len, orders)])
        sorted_curves = [rates[:, order] for rates, order in zip(roc_curves, orders, strict=True)]
        self._tpr, self._fpr = (np.concatenate(rates) for rates in zip(*sorted_curves, strict=True))
        self._gains = np.concatenate(
            [group.gain[order] for group, order in zip(groups, orders, strict=True)]
        )

    def __call__(self, tolerance: float) -> Integers:
        """Return each group's operating point. Accepting no rows is always within `tolerance`."""
        return self._point_indexes[self._find_solution(tolerance)]

    def _find_solution(self, tolerance: float) -> Integers:
        """Return each group's best point, as an index into the concatenated arrays."""
        tpr, fpr, gains, offsets = self._tpr, self._fpr, self._gains, self._offsets
        width = tolerance + GAP_EPSILON
        if len(offsets) == 3:
            first_sums, second_sums = np.split(tpr + fpr, offsets[1:2])
            # If a pair is within the tolerance, so is the difference of its TPR + FPR sums.
            low = offsets[1] + second_sums.searchsorted(first_sums - width - GAP_EPSILON)
            high = offsets[1] + second_sums.searchsorted(first_sums + width + GAP_EPSILON, "right")
            if (high - low).sum() <= MAX_PAIRS:
                return _find_best_pair(tpr, fpr, gains, low, high, width)

        order = np.argsort(tpr + fpr, kind="stable")
        anchors = order[np.linspace(0, len(tpr) - 1, min(len(tpr), MAX_ANCHORS)).astype(int)]
        # Start near the unconstrained optimum, so that most later anchors can be pruned.
        distance = np.abs(tpr[anchors] - np.median(tpr[self._find_unconstrained_optima()]))
        anchors = anchors[np.argsort(distance, kind="stable")]
        max_levels = max(4, int(np.sqrt(MAX_LOOKUPS / (len(anchors) * (len(offsets) - 1)))))
        box_grid = anchors, np.unique(tpr), np.unique(fpr), max_levels
        return _find_best_box(
            tpr, fpr, gains, _build_sparse_table(gains), offsets, width, *box_grid
        )

    def _find_unconstrained_optima(self) -> list[int]:
        """Return the index of each group's point with the highest gain."""
        return [low + self._gains[low:high].argmax() for low, high in pairwise(self._offsets)]


def _sort_points(rates: Floats, require_monotone: bool) -> Integers:
    """Return the indexes of the points in order of TPR + FPR. `rates` has shape (2, point).

    Points with an undefined rate are dropped, and with `require_monotone` so are those at which
    either rate falls. Both cases arise only for thresholds that agents respond to.
    """
    order = np.argsort(rates.sum(axis=0), kind="stable")
    sorted_rates = rates[:, order]
    lower_bounds = np.maximum.accumulate(sorted_rates, axis=1) if require_monotone else 0
    return order[(sorted_rates >= lower_bounds).all(axis=0)]


@jit_with_cache()
def _find_best_pair(
    tpr: Floats, fpr: Floats, gains: Integers, low: Integers, high: Integers, width: float
) -> Integers:
    """Return the best pair with a gap within `width`. Point `i` is paired with `low[i]:high[i]`."""
    best_gain, min_gap, solution = 0, 0.0, (0, len(low))
    for i in range(len(low)):
        for j in range(low[i], high[i]):
            total_gain = gains[i] + gains[j]
            if total_gain >= best_gain:
                gap = abs(tpr[i] - tpr[j]) + abs(fpr[i] - fpr[j])
                if gap <= width and (total_gain > best_gain or gap < min_gap):
                    best_gain, min_gap, solution = total_gain, gap, (i, j)
    return np.array(solution)


def _build_sparse_table(gains: Integers) -> NDArray[np.int32]:
    """Return a range-maximum table: `[k, i]` indexes the first maximum of `gains[i : i + 2**k]`."""
    table = np.empty((len(gains).bit_length(), len(gains)), np.int32)
    table[0] = np.arange(len(gains))
    for level in range(1, len(table)):
        half = 2 ** (level - 1)
        left, right = table[level - 1, :-half], table[level - 1, half:]
        table[level] = table[level - 1]
        table[level, :-half] = np.where(gains[left] >= gains[right], left, right)
    return table


@jit_with_cache()
def _find_best_box(
    tpr: Floats,
    fpr: Floats,
    gains: Integers,
    sparse_table: NDArray[np.int32],
    offsets: Integers,
    width: float,
    anchors: Integers,
    tpr_levels: Floats,
    fpr_levels: Floats,
    max_levels: int,
) -> Integers:
    """Return each group's best point in the ROC box with the highest total gain.

    Each of `anchors` sets a box's lowest TPR. At most `max_levels` values each are tested for its
    highest TPR and its lowest FPR, and the remainder of `width` sets its highest FPR.
    """
    group_count = len(offsets) - 1
    best_gain, min_gap, solution = 0, 0.0, offsets[:-1].copy()
    first, last = np.empty(group_count, np.int64), np.empty(group_count, np.int64)
    starts, candidate = first.copy(), first.copy()
    for anchor in anchors:
        lowest_tpr = tpr[anchor]
        gain_bound = 0
        for group in range(group_count):
            first[group] = _bisect_left(tpr, offsets[group], offsets[group + 1], lowest_tpr)
            first[group] = _bisect_left(fpr, first[group], offsets[group + 1], fpr[anchor] - width)
            last[group] = _bisect_left(tpr, first[group], offsets[group + 1], lowest_tpr + width)
            last[group] = _bisect_left(fpr, first[group], last[group], fpr[anchor] + width)
            if first[group] == last[group]:
                gain_bound = -1
                break
            gain_bound += gains[_find_range_argmax(gains, sparse_table, first[group], last[group])]
        if gain_bound < best_gain:
            continue  # even the union of this anchor's boxes has no better solution

        upper_tprs = _subsample_levels(tpr_levels, lowest_tpr, lowest_tpr + width, max_levels)
        for lowest_fpr in _subsample_levels(
            fpr_levels, fpr[anchor] - width, fpr[anchor], max_levels
        ):
            for group in range(group_count):
                starts[group] = _bisect_left(fpr, first[group], last[group], lowest_fpr)
            for highest_tpr in upper_tprs:
                highest_fpr = lowest_fpr + width - (highest_tpr - lowest_tpr)
                total_gain = 0
                for group in range(group_count):
                    stop = _bisect_left(
                        tpr, starts[group], last[group], highest_tpr + GAP_EPSILON / 8
                    )
                    stop = _bisect_left(fpr, starts[group], stop, highest_fpr)
                    if stop == starts[group]:
                        total_gain = -1
                        break
                    candidate[group] = _find_range_argmax(gains, sparse_table, starts[group], stop)
                    total_gain += gains[candidate[group]]
                if total_gain >= best_gain:
                    gap = _compute_range(tpr, candidate) + _compute_range(fpr, candidate)
                    if total_gain > best_gain or gap < min_gap:
                        best_gain, min_gap, solution = total_gain, gap, candidate.copy()
    return solution


@jit_with_cache()
def _bisect_left(values: Floats, start: int, stop: int, target: float) -> int:
    """Return the first index in `start:stop` whose value is at least `target`, or else `stop`."""
    while start < stop:
        middle = (start + stop) // 2
        if values[middle] < target:
            start = middle + 1
        else:
            stop = middle
    return start


@jit_with_cache()
def _subsample_levels(levels: Floats, low: float, high: float, max_count: int) -> Floats:
    """Return up to `max_count` of the sorted `levels` in [`low`, `high`], at a constant stride."""
    start = _bisect_left(levels, 0, len(levels), low)
    stop = _bisect_left(levels, start, len(levels), high + GAP_EPSILON / 8)
    return levels[start : stop : (stop - start - 1) // max_count + 1]


@jit_with_cache()
def _find_range_argmax(
    gains: Integers, sparse_table: NDArray[np.int32], start: int, stop: int
) -> int:
    """Return the index of the first maximum of `gains[start:stop]`, in constant time."""
    level = int(np.log2(stop - start))
    left, right = sparse_table[level, start], sparse_table[level, stop - (1 << level)]
    return left if gains[left] >= gains[right] else right


@jit_with_cache()
def _compute_range(rates: Floats, indexes: Integers) -> float:
    """Return the maximum minus the minimum of `rates[indexes]`."""
    low, high = 1.0, 0.0
    for index in indexes:
        low, high = min(low, rates[index]), max(high, rates[index])
    return high - low
