"""A table as it was read, before any column has a role."""

from dataclasses import dataclass, field, replace
from typing import Self

import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.names import normalise_text
from fairveil.scenarios.tables.parsing import count_non_blank_cells


@dataclass(frozen=True)
class RawTable:
    """A table's unparsed cells under normalised, unique column names."""

    cells: pd.DataFrame  # indexed by row number, from 1
    separator: str | None = None
    notes: tuple[str, ...] = ()
    ambiguous_names: tuple[str, ...] = ()  # names shared by columns with different contents
    index_names: tuple[str, ...] = ()  # columns that came from a DataFrame's named index
    typed_cells: pd.DataFrame | None = None  # with the source's own dtypes, if it stores any
    # By column, the codes whose value label denotes a non-response.
    non_response_codes: dict[str, list[float]] = field(default_factory=dict)
    computed_names: tuple[str, ...] = ()  # the derived columns that the source lacks

    @property
    def source_cells(self) -> pd.DataFrame:
        """The cells with the source's own dtypes, or as text if it stores none."""
        return self.cells if self.typed_cells is None else self.typed_cells

    def assign_columns(self, columns: pd.DataFrame) -> Self:
        """Return the table with `columns` added or replaced. The rows that they lack are blank."""
        aligned = dict(columns.reindex(self.cells.index).items())
        typed_cells = None if self.typed_cells is None else self.typed_cells.assign(**aligned)
        return replace(self, cells=self.cells.assign(**aligned), typed_cells=typed_cells)

    @classmethod
    def from_typed(cls, frame: pd.DataFrame) -> Self:
        """Build a raw table from a `frame` whose dtypes come from its source, not from text."""
        return cls.from_frame(frame, is_typed=True)

    @classmethod
    def from_frame(
        cls, cells: pd.DataFrame, separator: str | None = None, is_typed: bool = False
    ) -> Self:
        """Build a raw table from `cells`, dropping unnamed columns and those with a repeated name.

        Named index levels become columns. `separator` is the delimiter of a text file. With
        `is_typed`, the original dtypes are retained in `typed_cells`.
        """
        if not len(cells):
            raise InputError("the table has no rows below its header.", key="population.file")
        index_names = [name for name in cells.index.names if name is not None and name not in cells]
        cells = cells.reset_index(index_names) if index_names else cells
        names = pd.Index([normalise_text(name) for name in cells.columns])
        cells = cells.set_axis(names, axis="columns").set_axis(pd.RangeIndex(1, len(cells) + 1))
        notes = ("A column without a name was left out.",) * bool(
            count_non_blank_cells(cells.loc[:, names == ""]).any()
        )
        ambiguous_names = [
            name
            for name in names[names.duplicated() & (names != "")].unique()
            if not all(column.equals(cells[name].iloc[:, 0]) for _, column in cells[name].items())
        ]
        cells = cells.loc[:, (names != "") & ~names.duplicated()]
        text_dtypes = {name: "string" for name, dtype in cells.dtypes.items() if dtype == "object"}
        return cls(
            cells.astype(text_dtypes),
            separator,
            notes,
            tuple(ambiguous_names),
            tuple(map(normalise_text, index_names)),
            cells if is_typed else None,
        )
