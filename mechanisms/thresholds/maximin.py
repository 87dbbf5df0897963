"""Maximin thresholds, which maximise the lowest group's rate without lowering any other."""

from collections.abc import Sequence

import numpy as np

from fairveil.mechanisms.thresholds.operating_points import GAP_EPSILON, Integers, OperatingPoints
from fairveil.mechanisms.typing import Floats


class MaximinSolver:
    """A solver that tests every lower bound on the rates. The gain falls as the bound rises."""

    def __init__(
        self,
        groups: Sequence[OperatingPoints],
        rates_by_group: Sequence[Floats],
        baseline_points: Sequence[int],
    ) -> None:
        """Build each group's Pareto frontier of rate and gain, from its baseline rate upwards."""
        self._baseline_gain = sum(
            int(group.gain[point]) for group, point in zip(groups, baseline_points, strict=True)
        )
        self._frontiers = []
        for points, rates, baseline in zip(groups, rates_by_group, baseline_points, strict=True):
            feasible = np.flatnonzero(rates >= np.nan_to_num(rates[baseline], nan=-np.inf))
            descending = feasible[np.lexsort((-points.gain[feasible], -rates[feasible]))]
            gains = points.gain[descending]
            # Keep only the points whose gain exceeds that of every point with a higher rate.
            frontier = descending[np.append(True, gains[1:] > np.maximum.accumulate(gains)[:-1])][
                ::-1
            ]
            self._frontiers.append((frontier, rates[frontier], points.gain[frontier]))
        upper_bound = min(rates[-1] for _, rates, _ in self._frontiers)
        min_rates = np.unique(np.concatenate([rates for _, rates, _ in self._frontiers]))
        self._min_rates = min_rates[min_rates <= upper_bound]

    def __call__(self, max_loss: float) -> Integers:
        """Return each group's point, for a total gain at most `max_loss` below the baseline's."""
        total_gains = np.zeros(len(self._min_rates), np.int64)
        for _, rates, gains in self._frontiers:
            total_gains += gains[rates.searchsorted(self._min_rates)]
        min_rate = self._min_rates[
            self._baseline_gain - total_gains <= max_loss * (1 + GAP_EPSILON)
        ][-1]
        return np.array(
            [frontier[rates.searchsorted(min_rate)] for frontier, rates, _ in self._frontiers]
        )
