"""The table reader of releases up to 0.6.2, for the models that they saved.

A saved model holds no rows. Its scorers, split and fingerprint depend on which columns became
features and which rows belonged to one person, so those have to be inferred by the same rules.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.identifiers import is_identifier
from fairveil.mechanisms.typing import Floats, Indexes
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.tables.builder import FindModelInputs, TableBuilder, load_raw_table
from fairveil.scenarios.tables.column_reader import ColumnReader
from fairveil.scenarios.tables.expressions import ColumnExpression
from fairveil.scenarios.tables.io import Dialect
from fairveil.scenarios.tables.model_cells import ModelInputs
from fairveil.scenarios.tables.parsing import (
    MISSING_GROUP_VALUES,
    MISSING_VALUES,
    SPREADSHEET_ERRORS,
    ColumnError,
    parse_durations,
)
from fairveil.scenarios.tables.quality.identifiers import (
    ScreeningResult,
    find_repeated_columns,
    is_personal_name_column,
)
from fairveil.scenarios.tables.quality.sentinels import find_rare_sentinels
from fairveil.scenarios.tables.raw_table import RawTable
from fairveil.scenarios.tables.table import Table
from fairveil.scenarios.tables.typed_formats import TYPED_READERS


def _read_xport(file: Any, encoding: str) -> RawTable:
    """Read a SAS transport `file` with pandas, and restore the zeros that it reads as `16**-65`."""
    frame = pd.read_sas(file, format="xport", encoding=encoding)
    return RawTable.from_typed(frame.replace(16.0**-65, 0.0))


LEGACY_DIALECT = Dialect(
    TYPED_READERS
    | {
        ".dta": lambda file, encoding: RawTable.from_typed(pd.read_stata(file)),
        ".sas7bdat": lambda file, encoding: RawTable.from_typed(
            pd.read_sas(file, format="sas7bdat", encoding=encoding)
        ),
        ".xpt": _read_xport,
    },
    allows_space_before_quote=False,
)


def load_legacy_table(
    source: DataSourceSettings,
    *,
    traits: Mapping[str, str],
    find_model_inputs: FindModelInputs | None,
    fingerprint: str,
) -> Table:
    """Return the table of a saved model whose data had this `fingerprint`.

    The other parameters are as for `load_table`.
    """
    raw_table = load_raw_table(source, LEGACY_DIALECT)
    inputs = find_model_inputs(raw_table) if find_model_inputs else None
    table = _LegacyTableBuilder(raw_table, source, traits, inputs).build_table()
    if inputs and table.compute_fingerprint() != fingerprint:
        # Those releases read the integer categories of a wrapped model as numbers.
        inputs = ModelInputs(inputs.names)
        table = _LegacyTableBuilder(raw_table, source, traits, inputs).build_table()
    return table


class _LegacyColumnReader(ColumnReader):
    """A reader that treats durations and spreadsheet errors as text, with rare sentinels only."""

    def find_sentinels(self, name: str, values: Floats) -> list[float]:
        """Return only the rare sentinels among `values`, ignoring value labels."""
        return find_rare_sentinels(*np.unique(values[~np.isnan(values)], return_counts=True))

    def read_numeric_columns(
        self, names: Sequence[str], allow_sentinels: bool = False
    ) -> dict[str, Floats]:
        """Parse the numeric columns among `names`, without durations or spreadsheet errors."""
        numbers = super().read_numeric_columns(
            [
                column_name
                for column_name in names
                if parse_durations(self.get_cells(column_name)) is None
            ],
            allow_sentinels,
        )
        for name in numbers:
            cells = self.get_cells(name)[np.isnan(numbers[name])].astype("string")
            if cells.str.strip().str.lower().isin(SPREADSHEET_ERRORS).any():
                self.errors[name] = ColumnError(f"Column {name!r} holds a spreadsheet error.")
        # With a score column, a column with a sentinel was excluded like any other invalid column.
        self.errors = {
            name: replace(error, is_sentinel=False) for name, error in self.errors.items()
        }
        return numbers

    def read_categories(
        self, expression: ColumnExpression, missing_values: tuple[str, ...] = MISSING_VALUES
    ) -> pd.Categorical:
        """Return the categories of `expression`, with the legacy subset of `missing_values`."""
        missing_values = ("", "?") if missing_values == MISSING_GROUP_VALUES else missing_values
        return super().read_categories(
            expression, tuple(set(missing_values) - set(SPREADSHEET_ERRORS))
        )


class _LegacyTableBuilder(TableBuilder):
    """A builder that takes any column whose values repeat within one group as the person."""

    column_reader_type = _LegacyColumnReader

    def build_table(self) -> Table:
        """Build the table, and record the identifier features so that they are never shown."""
        table = super().build_table()
        identifiers = [name for name, column in table.features.items() if is_identifier(column)]
        return replace(table, identifiers=tuple(identifiers), raw_digest=b"")

    def screen_columns(self, groups: Indexes, feature_names: list[str]) -> ScreeningResult:
        """Return the person column and the identifiers, with no error for an ambiguous column."""
        source, reader = self.source, self.reader
        if source.person and "person" not in self.roles:
            return ScreeningResult(None, set())
        cells = {
            name: reader.get_cells(name)
            for name in self.unassigned_names
            if name not in self.requested_names
        }
        repeated_names = find_repeated_columns(pd.DataFrame(cells), groups)
        name_columns = [name for name, column in cells.items() if is_personal_name_column(column)]
        person = self.roles["person"].column if source.person else next(iter(repeated_names), None)
        return ScreeningResult(person, {*repeated_names, *name_columns})
