"""The exact threshold solver for a constraint on one rate."""

from collections.abc import Sequence

import numpy as np

from fairveil.mechanisms.runtime.jit import jit_with_cache
from fairveil.mechanisms.thresholds.operating_points import GAP_EPSILON, Integers, OperatingPoints
from fairveil.mechanisms.typing import Floats


class SingleRateSolver:
    """A solver that sorts all groups' operating points by rate, and slides a window over them."""

    def __init__(self, groups: Sequence[OperatingPoints], rates_by_group: Sequence[Floats]) -> None:
        lengths = [len(rates) for rates in rates_by_group]
        self._offsets = np.cumsum([0, *lengths[:-1]])
        rates = np.concatenate(rates_by_group)
        defined_count = np.count_nonzero(~np.isnan(rates))
        self._order = np.argsort(rates, kind="stable")[:defined_count]
        self._rates = rates[self._order]
        self._gains = np.concatenate([points.gain for points in groups])[self._order]
        self._groups = np.repeat(np.arange(len(groups)), lengths)[self._order]

    def __call__(self, tolerance: float) -> Integers | None:
        """Return each group's operating point, or None if no combination is within `tolerance`."""
        arguments = self._rates, self._gains, self._groups, self._offsets, tolerance + GAP_EPSILON
        best_gain, _ = _scan_windows(*arguments, np.inf)
        if best_gain == -np.inf:
            return None
        return self._order[_scan_windows(*arguments, best_gain)[1]] - self._offsets


@jit_with_cache()
def _scan_windows(
    rates: Floats,
    gains: Integers,
    groups: Integers,
    offsets: Integers,
    width: float,
    target_gain: float,
) -> tuple[float, Integers]:
    """Return the highest total gain of any window, and the points with `target_gain` and least gap.

    A window spans `width` of the sorted `rates`. Each group has a monotonic queue of its points in
    the window, by descending gain, so the head is its best point and, among ties, the one with the
    lowest rate. The window that starts at a solution's lowest rate therefore finds a gap no larger
    than that solution's.
    """
    # `offsets` also count the points whose rate is undefined.
    queue = np.empty(offsets[-1] + len(rates) + 1, np.int64)
    head, tail = offsets.copy(), offsets.copy()
    solution = offsets.copy()
    empty_queue_count, total_gain, right = len(offsets), 0, 0
    best_gain, min_gap = -np.inf, np.inf
    for left in range(len(rates)):
        while right < len(rates) and rates[right] - rates[left] <= width:
            group = groups[right]
            if head[group] == tail[group]:
                empty_queue_count -= 1
            else:
                total_gain -= gains[queue[head[group]]]
            while tail[group] > head[group] and gains[queue[tail[group] - 1]] < gains[right]:
                tail[group] -= 1
            queue[tail[group]] = right
            tail[group] += 1
            total_gain += gains[queue[head[group]]]
            right += 1

        group = groups[left]
        if queue[head[group]] != left:
            continue  # a later window has the same heads, and extends further
        if empty_queue_count == 0:
            best_gain = max(best_gain, total_gain)
            if total_gain == target_gain:
                last = left
                for position in head:
                    last = max(last, queue[position])
                if rates[last] - rates[left] < min_gap:
                    min_gap = rates[last] - rates[left]
                    for other_group in range(len(head)):
                        solution[other_group] = queue[head[other_group]]

        total_gain -= gains[left]
        head[group] += 1
        if head[group] == tail[group]:
            empty_queue_count += 1
        else:
            total_gain += gains[queue[head[group]]]
    return best_gain, solution
