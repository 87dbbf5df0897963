"""Detection of a table's header row, which may be below a title."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.names import casefold_name
from fairveil.scenarios.tables.raw_table import RawTable

MAX_HEADER_ROW = 50  # the number of leading rows that are searched
NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?")


class MissingHeaderError(InputError):
    """An error for a table whose first row holds data rather than column names."""


class HeaderCandidate(NamedTuple):
    """A row that may be the header."""

    fit_score: tuple[int, int] = (0, 0)  # higher is better; see `HeaderDetector._score_row`
    start: int = 0  # the offset of the first data row
    names: Sequence[Any] = ()


@dataclass(frozen=True)
class HeaderDetector:
    """A header search, given some `expected_names`, or all `column_names` if there is none."""

    expected_names: frozenset[str] = frozenset()
    column_names: tuple[str, ...] = ()

    def find_header(self, rows: Iterable[tuple[int, int, list[Any]]]) -> HeaderCandidate:
        """Return the first best candidate among `rows`, which are (start, end, cells) tuples."""
        candidates = (self._score_row(*row) for row in islice(rows, MAX_HEADER_ROW))
        return max(candidates, key=lambda candidate: candidate.fit_score, default=HeaderCandidate())

    def build_raw_table(
        self, cells: pd.DataFrame, header: HeaderCandidate, separator: str | None = None
    ) -> RawTable:
        """Name `cells` by `header`, or raise `MissingHeaderError` if its names resemble data."""
        names = [casefold_name(name) for name in header.names]
        is_numbered = [name for name in names if name] == list(
            map(str, range(len(set(names) - {""})))
        )
        data_like_count = sum(
            bool(name and (NUMBER.fullmatch(name) or name in map(casefold_name, column.head(200))))
            for name, (_, column) in zip(names, cells.items(), strict=True)
        )
        if not (
            self.column_names or header.fit_score[0] or is_numbered
        ) and 2 * data_like_count > len(names):
            example = json.dumps([f"c{number}" for number in range(1, len(names) + 1)])
            raise MissingHeaderError(
                "the table seems to have no header.",
                key="population.file",
                hint=f"Name its columns in order, as in `population.columns: {example}`.",
            )
        return RawTable.from_frame(cells.set_axis(header.names, axis="columns"), separator)

    def _score_row(self, start: int, end: int, row: list[Any]) -> HeaderCandidate:
        """Return `row`, which spans the offsets `start` to `end`, as a candidate for the header.

        The score ranks by the number of expected names, and then by the number of non-numeric
        names.
        """
        names = {casefold_name(cell) for cell in row} - {""}
        if len(names) < 2:
            return HeaderCandidate()
        if not self.column_names:
            words = [name for name in names if not NUMBER.fullmatch(name)]
            return HeaderCandidate((len(names & self.expected_names), 1 + len(words)), end, row)
        if len(row) != len(self.column_names):
            return HeaderCandidate()
        is_header = list(map(casefold_name, row)) == list(map(casefold_name, self.column_names))
        return HeaderCandidate((is_header, 1), end if is_header else start, self.column_names)
