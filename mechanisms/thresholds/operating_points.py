"""Operating points: the confusion counts at every distinct threshold on a group's scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fairveil.mechanisms.metrics.confusion import (
    CELLS,
    RATES,
    UNLABELLED,
    Counts,
    ErrorCosts,
    Labels,
    Rate,
    count_label_values,
)
from fairveil.mechanisms.thresholds.constraints import RateFunction
from fairveil.mechanisms.typing import Floats

Integers = NDArray[np.int64]

# Rates are fractions, and a gap that equals the tolerance must not fail by rounding.
GAP_EPSILON = 1e-12


def compute_exact_unit(total: float) -> float:
    """Return a power of two whose multiples sum without rounding error, up to `total`."""
    return float(2.0 ** (np.ceil(np.log2(total)) - 50))


def round_weights(weights: Floats, total: float) -> Floats:
    """Return `weights` rounded so that every sum of them, up to `total`, is exact."""
    unit = compute_exact_unit(total)
    return np.rint(weights / unit) * unit


@dataclass(frozen=True)
class OperatingPoints:
    """A group's operating points, in order from accepting no rows to accepting all eligible ones.

    Point `k` accepts the `k` highest distinct scores. Every array has one element per point. A row
    with the score -inf is not eligible: it is counted as rejected at every point.
    """

    lowest_accepted: Floats
    highest_rejected: Floats
    cells: dict[str, Counts]  # tp, fn, fp and tn, and any unlabelled rows
    scaled_costs: ErrorCosts  # in the units of `gain`
    cost_cells: dict[str, Counts] | None = None  # `cells` weighted by exposure, if there is one

    @classmethod
    def from_scores(
        cls,
        scores: Floats,
        labels: Labels,
        weights: Floats | None,
        scaled_costs: ErrorCosts,
        cost_weights: Floats | None = None,
    ) -> Self:
        """Sort `scores`, and accumulate the weight of each label at every distinct score.

        `cost_weights` replaces `weights` in the cost of errors, and in no rate.
        """
        order = np.argsort(scores)[::-1]
        sorted_scores, sorted_labels = scores[order], labels[order]
        last_tie_indexes = np.flatnonzero(np.append(sorted_scores[1:] != sorted_scores[:-1], True))
        if sorted_scores[-1] == -np.inf:
            last_tie_indexes = last_tie_indexes[:-1]

        def accumulate_cells(row_weights: Floats | None) -> dict[str, Counts]:
            cells: dict[str, Counts] = {}
            for label in range(count_label_values(labels)):
                has_label = sorted_labels == label
                sums = (
                    has_label if row_weights is None else has_label * row_weights[order]
                ).cumsum()
                accepted = np.append(0, sums[last_tie_indexes])
                cells |= {CELLS[2 * label]: sums[-1] - accepted, CELLS[2 * label + 1]: accepted}
            return cells

        edges = np.concatenate([[np.inf], sorted_scores[last_tie_indexes], [-np.inf]])
        cost_cells = None if cost_weights is None else accumulate_cells(cost_weights)
        return cls(edges[:-1], edges[1:], accumulate_cells(weights), scaled_costs, cost_cells)

    @cached_property
    def gain(self) -> Integers:
        """The error cost saved relative to accepting no rows, as integers for exact ties."""
        cells = self.cost_cells or self.cells
        cost = np.rint(self.scaled_costs.compute_total(cells["fp"], cells["fn"])).astype(np.int64)
        return cost[0] - cost

    @cached_property
    def accepted(self) -> Counts:
        """The total weight of the accepted rows."""
        return RATES["acceptance"].sum_cells(self.cells)[0]

    def compute_rate(self, rate: Rate | RateFunction) -> Floats:
        """Return `rate` at every point, with NaN where it is not finite."""
        names = self.cells if isinstance(rate, Rate) else CELLS[: 2 * UNLABELLED]
        with np.errstate(divide="ignore", invalid="ignore"):
            raw_values = rate(**{name: self.cells[name] for name in names})
            values = np.broadcast_to(np.asarray(raw_values, "f8"), self.lowest_accepted.shape)
        return np.where(np.isfinite(values), values, np.nan)

    def get_counts(self, point: int) -> Counts:
        """Return the confusion counts at index `point`, with shape (label, decision)."""
        return np.reshape([self.cells[name][point] for name in CELLS[: len(self.cells)]], (-1, 2))

    def get_threshold(self, point: int) -> float:
        """Return the midpoint of the scores on either side of `point`, or ±inf at either end."""
        lowest_accepted, highest_rejected = (
            self.lowest_accepted[point],
            self.highest_rejected[point],
        )
        if lowest_accepted == np.inf:  # no row is accepted, and possibly none is eligible
            return np.inf
        midpoint = float(lowest_accepted / 2 + highest_rejected / 2)
        return (
            midpoint
            if midpoint > highest_rejected or np.isinf(midpoint)
            else float(lowest_accepted)
        )

    def find_point(self, threshold: Any) -> Any:
        """Return the index of the point that `threshold` selects. An array gives an array."""
        return len(self.lowest_accepted) - 1 - self.lowest_accepted[:0:-1].searchsorted(threshold)
