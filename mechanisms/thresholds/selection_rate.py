"""Helpers for rules with a fixed selection rate, the fraction of rows that they accept."""

from typing import Literal

import numpy as np

from fairveil.mechanisms.thresholds.operating_points import OperatingPoints

FREE: Literal["free"] = "free"
DEGENERATE_RULE_REASON = (
    "the favourable rate, since the most accurate rule decides nearly all alike"
)
SELECTION_RATE_TOLERANCE = 0.005  # or one row, if that is larger

WeightBounds = tuple[float, float]  # the minimum and maximum total weight to accept


def compute_weight_bounds(
    pooled: OperatingPoints, selection_rate: float, row_count: int
) -> WeightBounds:
    """Return the range of accepted weight that counts as meeting `selection_rate`.

    If tied scores leave no single threshold inside it, it extends to the nearest operating point.
    """
    total = pooled.get_counts(0).sum()
    target, tolerance = (
        selection_rate * total,
        max(SELECTION_RATE_TOLERANCE, 1 / row_count) * total * (1 + 1e-9),
    )
    nearest = pooled.accepted[np.abs(pooled.accepted - target).argmin()]
    return min(target - tolerance, nearest), max(target + tolerance, nearest)


def find_common_threshold(pooled: OperatingPoints, weight_bounds: WeightBounds | None) -> float:
    """Return the single threshold of lowest error cost, within `weight_bounds` if there are any."""
    min_weight, max_weight = weight_bounds or (0, np.inf)
    feasible = np.flatnonzero((pooled.accepted >= min_weight) & (pooled.accepted <= max_weight))
    return pooled.get_threshold(int(feasible[pooled.gain[feasible].argmax()]))


def is_degenerate(acceptance: float, favourable_rate: float) -> bool:
    """Return whether the rarer decision is less than half as frequent as the rarer label.

    With few bad loans, the most accurate rule approves nearly all of them, which no lender does.
    """
    return min(acceptance, 1 - acceptance) < min(favourable_rate, 1 - favourable_rate) / 2
