"""The sums that stages declare, addressed by name."""

from dataclasses import dataclass
from typing import Self

from fairveil.agents.engine.stage import STATISTICS
from fairveil.mechanisms.typing import Floats


@dataclass(frozen=True)
class Statistics:
    """Sums over agents. `fields` maps each name to its index or slice in the last axis."""

    values: Floats
    fields: dict[str, int | slice]

    def __getitem__(self, name: str) -> Floats:
        """Return a view of one statistic, with a last axis of candidates if it has one each."""
        return self.values[..., self.fields[name]]

    def sum_groups(self) -> Self:
        """Return the totals over the groups, which are the last axis but one."""
        return type(self)(self.values.sum(axis=-2), self.fields)


def compute_layout(candidate_count: int) -> tuple[dict[str, int | slice], int]:
    """Return the `fields` of all declared statistics, and their total width."""
    fields: dict[str, int | slice] = {}
    width = 0
    for name, is_per_candidate in STATISTICS.items():
        fields[name] = slice(width, width + candidate_count) if is_per_candidate else width
        width += candidate_count if is_per_candidate else 1
    return fields, width
