"""Pareto frontiers of actions: those that no other action dominates in cost and gain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fairveil.mechanisms.typing import Bools, Floats, Indexes

# The columns of an action. From CHANGES on, there is one per mutable feature.
COST, GAIN, CHANGES = range(3)
MAX_FRONTIER_LENGTH = 2**16 - 1
# The gain of the null action in a row that a decline rule rejects. It is below every threshold.
DECLINED_GAIN = -1e12


class SearchBounds(NamedTuple):
    """The noise and the range of cost weights for which a frontier is within 1e-3 of optimal.

    The tolerance is in utility. Files store this as a plain tuple, so the field order is fixed.
    With `thresholds`, a solver may omit the actions that are never a best response to those.
    """

    noise: float
    min_cost_weight: float
    max_cost_weight: float
    thresholds: tuple[tuple[float, ...], ...] | None = None  # by group, in the scorer's units

    def get_sorted_thresholds(self) -> Floats:
        """Return the distinct `thresholds`, less a margin for the rounding of scores."""
        thresholds = np.unique([value for group in self.thresholds or () for value in group])
        return thresholds.clip(DECLINED_GAIN / 2, -DECLINED_GAIN) - 1e-11

    @property
    def max_cost(self) -> float:
        """The cost above which an action has negative utility even at `min_cost_weight`."""
        return 1 / self.min_cost_weight

    @property
    def unaffordable_cost(self) -> float:
        """A cost slightly above `max_cost`."""
        return 1.00001 * self.max_cost

    def round_outward(self) -> Self:
        """Round the cost weights outward to powers of 2, so that similar bounds compare equal."""
        low, high = np.log2([self.min_cost_weight, self.max_cost_weight])
        return self._replace(
            min_cost_weight=2 ** float(np.floor(low)), max_cost_weight=2 ** float(np.ceil(high))
        )

    def expand_to(self, min_weight: float, max_weight: float) -> Self:
        """Return bounds that also cover `min_weight` and `max_weight`.

        A bound that moves gets a margin of a factor of 2, so that frontiers are seldom rebuilt.
        """
        return type(self)(
            self.noise,
            self.min_cost_weight
            if min_weight >= self.min_cost_weight * (1 - 1e-6)
            else min_weight / 2,
            self.max_cost_weight
            if max_weight <= self.max_cost_weight * (1 + 1e-6)
            else max_weight * 2,
            self.thresholds,
        )


@dataclass(frozen=True, eq=False)
class ParetoFrontiers:
    """The frontiers of several rows, as slices of one table of `actions`. Rows may share a slice.

    A frontier starts with the null action, and then increases in both cost and gain. Gains are in
    sd. If the candidates have other scorers, the actions for those follow this monotone prefix, in
    order of cost. `actions` has shape (actions, columns), and the other fields (rows,).

    Every other action passes the decline rules. If the null action does not, its gain is
    `DECLINED_GAIN`, so the next action's gain can be negative.
    """

    actions: Floats
    starts: Indexes
    lengths: Indexes
    is_exact: Bools  # False where the search reached a limit
    monotone_lengths: Indexes  # the length of each monotone prefix

    @classmethod
    def from_lengths(
        cls,
        actions: Floats,
        lengths: Indexes,
        is_exact: Bools,
        monotone_lengths: Indexes | None = None,
    ) -> Self:
        """Build frontiers that are consecutive in `actions`, and by default entirely monotone."""
        starts = np.cumsum(lengths) - lengths
        return cls(
            actions,
            starts,
            lengths,
            is_exact,
            lengths if monotone_lengths is None else monotone_lengths,
        )

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts`, without copying `actions` if they all share it."""
        is_shared = all(part.actions is parts[0].actions for part in parts)
        offsets = np.cumsum([0, *(len(part.actions) * (not is_shared) for part in parts[:-1])])
        return cls(
            parts[0].actions if is_shared else np.concatenate([part.actions for part in parts]),
            np.concatenate(
                [part.starts + offset for part, offset in zip(parts, offsets, strict=True)]
            ),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.is_exact for part in parts]),
            np.concatenate([part.monotone_lengths for part in parts]),
        )

    @classmethod
    def from_partition(cls, parts: Sequence[Self], part_indices: NDArray[Any]) -> Self:
        """Interleave the rows of `parts`. `part_indices` ranks the part that each row is in."""
        return cls.from_parts(parts).extract_rows(
            np.argsort(np.argsort(part_indices, kind="stable"))
        )

    @property
    def last_indices(self) -> Indexes:
        """The index in `actions` of the last action in each row's monotone prefix."""
        return self.starts + self.monotone_lengths - 1

    @property
    def is_declined(self) -> Bools:
        """The mask of the rows that a decline rule rejects unless they take an action."""
        return self.actions[self.starts, GAIN] == DECLINED_GAIN

    def flatten_actions(self, max_per_row: int = MAX_FRONTIER_LENGTH) -> tuple[Indexes, Floats]:
        """Return `(row_indices, actions)`, with up to `max_per_row` evenly spaced actions a row."""
        counts = np.minimum(self.lengths, max_per_row)
        row_indices = np.repeat(np.arange(len(counts)), counts)
        indices = np.arange(len(row_indices)) - (counts.cumsum() - counts)[row_indices]
        indices = (
            indices * (self.lengths - 1)[row_indices] // np.maximum(counts - 1, 1)[row_indices]
        )
        return row_indices, self.actions[self.starts[row_indices] + indices]

    def get_frontier(self, row: int) -> Floats:
        """Return a view of the actions of `row`."""
        return self.actions[self.starts[row] : self.starts[row] + self.lengths[row]]

    def select_rows(self, rows: Indexes) -> Self:
        """Return the frontiers of `rows`, which share this table of `actions`."""
        return type(self)(
            self.actions,
            self.starts[rows],
            self.lengths[rows],
            self.is_exact[rows],
            self.monotone_lengths[rows],
        )

    def extract_rows(self, rows: Indexes) -> Self:
        """Return the frontiers of `rows`, without the actions that only other rows use."""
        selected, boundaries = self.select_rows(rows), np.zeros(len(self.actions) + 1, np.int8)
        boundaries[selected.starts] = 1
        boundaries[selected.starts + selected.lengths] -= 1
        if (is_used := boundaries.cumsum()[:-1] > 0).all():
            return selected
        starts = (is_used.cumsum() - 1)[selected.starts]
        return type(self)(
            self.actions[is_used],
            starts,
            selected.lengths,
            selected.is_exact,
            selected.monotone_lengths,
        )

    def search_gains(self, gains: Floats) -> Indexes:
        """Return the index in `actions` of each row's first action that gains at least `gains`.

        This is a binary search of the monotone prefix. The result exceeds `last_indices` if there
        is no such action.
        """
        low, high = self.starts.copy(), self.starts + self.monotone_lengths
        for _ in range(int(self.lengths.max(initial=0)).bit_length()):
            middle = np.minimum((low + high) // 2, self.last_indices)
            is_below = self.actions[middle, GAIN] < gains
            low, high = np.where(is_below, middle + 1, low), np.where(is_below, high, middle)
        return low

    def lookup_costs(self, gains: Floats) -> Floats:
        """Return the cost of each row's first action that gains at least `gains`, or inf."""
        indices = self.search_gains(gains)
        return np.where(
            indices > self.last_indices,
            np.inf,
            self.actions[indices.clip(max=self.last_indices), COST],
        )


def find_nondominated(costs: Floats, gains: Floats) -> tuple[Indexes, Bools]:
    """Return the order by cost along the last axis, and a mask of the nondominated actions.

    The mask is in sorted order. It selects the actions that gain more than every earlier one.
    """
    order = np.lexsort((-gains, costs))
    running_max = np.maximum.accumulate(np.take_along_axis(gains, order, -1), axis=-1)
    return order, np.diff(running_max, prepend=-np.inf) > 1e-9
