"""Parsing of a raw table's columns, with their errors collected into one message."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.names import normalise_text, resolve_name
from fairveil.scenarios.schema.data_source import ALL_COLUMNS, DataSourceSettings
from fairveil.scenarios.tables.expressions import ColumnExpression, assign_bands
from fairveil.scenarios.tables.parsing import (
    MISSING_VALUES,
    ColumnError,
    mask_missing_values,
    parse_categories,
    parse_numbers,
)
from fairveil.scenarios.tables.quality.sentinels import find_suspect_values
from fairveil.scenarios.tables.raw_table import RawTable

MAX_CATEGORIES = 1000
MAX_LISTED_ERRORS = 20


class ColumnReader:
    """A parser of the rows that `population.where` selects, with `population.missing` applied.

    An invalid column is recorded in `errors`, so that `raise_errors` can report them all at once.
    """

    def __init__(self, raw_table: RawTable, source: DataSourceSettings) -> None:
        self.names, self.notes = list(raw_table.cells), list(raw_table.notes)
        self.rows, self.errors = raw_table.cells.index, dict[str, ColumnError]()
        self._raw_table, self._source = raw_table, source
        self.bands = dict(
            zip(self.resolve_names("bands", source.bands), source.bands.values(), strict=True)
        )
        self._missing = {
            name if name == ALL_COLUMNS else self.resolve_names("missing", [name])[0]: values
            for name, values in source.missing_by_column.items()
        }
        for text in source.where:
            self._filter_rows(self.parse_expression("where", text))

    def resolve_names(self, key: str, names: Iterable[str]) -> list[str]:
        """Return the columns that `names`, listed under `population.{key}`, refer to."""
        return [resolve_name(name, self.names, f"population.{key}", "column") for name in names]

    def parse_expression(self, key: str, text: str) -> ColumnExpression:
        """Parse `text`, the value of `population.{key}`, as a column name or a comparison."""
        expression = ColumnExpression.from_text(text, self.names, f"population.{key}")
        if expression.operator and key in ("score", "weight", "person"):
            raise InputError("name a column, not a comparison.", key=f"population.{key}")
        return expression

    def get_cells(self, name: str) -> pd.Series:
        """Return the selected rows of the column `name`, with `population.missing` applied."""
        column = self._raw_table.cells[name]
        column = column if len(self.rows) == len(column) else column.loc[self.rows]
        return mask_missing_values(column, self.get_missing_values(name))

    def get_missing_values(self, name: str) -> list[str]:
        """Return the values that `population.missing` lists for the column `name`."""
        return [*self._missing.get(ALL_COLUMNS, ()), *self._missing.get(name, ())]

    def has_missing_setting(self, name: str) -> bool:
        """Return whether `population.missing` has an entry for the column `name` itself."""
        return name in self._missing

    def find_sentinels(self, name: str, values: Floats) -> list[float]:
        """Return the `values` of the column `name` that may be codes for a missing value."""
        non_response_codes = [
            code for code in self._raw_table.non_response_codes.get(name, ()) if code in values
        ]
        return sorted({*find_suspect_values(values), *non_response_codes})

    def read_numeric_columns(
        self, names: Sequence[str], allow_sentinels: bool = False
    ) -> dict[str, Floats]:
        """Parse those of the columns `names` that are numeric, and record any errors.

        A possible sentinel is an error unless `allow_sentinels` is true or `population.missing`
        gives an empty list for its column.
        """
        cells = {name: self._get_checked_cells(name) for name in names}
        numbers, errors = parse_numbers(cells, self._source.decimal, self._raw_table.separator)
        for name, values in numbers.items():
            is_exempt = (
                allow_sentinels
                or name in self._raw_table.computed_names
                or self._missing.get(name, self._missing.get(ALL_COLUMNS)) == ()
            )
            if not is_exempt and (sentinels := self.find_sentinels(name, values)):
                errors[name] = _create_sentinel_error(cells[name], values, sentinels)
        self.errors |= errors
        return numbers

    def read_numeric_column(
        self, expression: ColumnExpression, allow_sentinels: bool = False
    ) -> Floats:
        """Parse the column of `expression`, and raise `InputError` if it is not numeric.

        A numeric column that cannot be parsed gives zeros, and its error is recorded.
        """
        numbers = self.read_numeric_columns([expression.column], allow_sentinels)
        if not numbers and expression.column not in self.errors:
            raise InputError(
                f"column {expression.column!r} does not hold numbers.", key=expression.key
            )
        return numbers.get(expression.column, np.zeros(len(self.rows)))

    def read_categories(
        self, expression: ColumnExpression, missing_values: tuple[str, ...] = MISSING_VALUES
    ) -> pd.Categorical:
        """Return `expression` as a categorical of comparison results, bands or column values.

        `missing_values` are the case-folded values that denote a missing category.
        """
        cells = self._get_checked_cells(expression.column)
        if expression.operator:
            # `population.where` is a way to remove sentinels, so they are no error there.
            return expression.evaluate_comparison(
                cells,
                lambda: self.read_numeric_column(expression, expression.key.endswith("where")),
            )
        if edges := self.bands.get(expression.column):
            return assign_bands(
                self.read_numeric_column(ColumnExpression("population.bands", expression.column)),
                edges,
            )
        # Fail early: `to_categories` normalises each distinct value in Python, which is slow.
        if (distinct_count := cells.nunique()) > 20 * MAX_CATEGORIES:
            raise InputError(
                f"column {expression.column!r} has {distinct_count:,} different values.",
                key=expression.key,
                hint="Drop it, put it into population.bands, or give a comparison such as 'grade "
                ">= 10'.",
            )
        return parse_categories(cells, missing_values)

    def raise_errors(self, droppable_names: Iterable[str] = ()) -> None:
        """Raise one `InputError` for all recorded `errors`, with the settings that correct them.

        The error has the key of the first column's error, if any. It suggests `population.drop`
        if every invalid column is in `droppable_names`.
        """
        if not self.errors:
            return
        first_error, *later_errors = self.errors.values()
        reasons = [first_error.reason, *map(str, later_errors)][:MAX_LISTED_ERRORS]
        if (unlisted_count := len(self.errors) - MAX_LISTED_ERRORS) > 0:
            reasons.append(f"So do {unlisted_count:,} more columns.")
        raise InputError(
            " ".join(reasons), key=first_error.key, hint=self._format_hint(droppable_names)
        )

    def _format_hint(self, droppable_names: Iterable[str]) -> str:
        """Return a sentence for each setting that would correct the recorded `errors`."""
        errors, hints = self.errors, []
        if invalid := {
            name: list(error.invalid_values)
            for name, error in errors.items()
            if error.invalid_values
        }:
            no_sentinels = {name: list[str]() for name in invalid if errors[name].is_sentinel}
            setting = self.format_missing_setting(invalid, bool(no_sentinels))
            hints.append(f"If these stand for unknown values, give {setting}.")
            if no_sentinels:
                setting = self.format_missing_setting(invalid | no_sentinels, True)
                hints.append(f"If the numbers are real, give {setting}.")
        if coded_names := [name for name, error in errors.items() if error.may_be_categorical]:
            setting = json.dumps([*self._source.categorical, *coded_names], ensure_ascii=False)
            hints.append(f"If they are codes or bands, give `population.categorical: {setting}`.")
        if set(errors) <= set(droppable_names):
            setting = json.dumps([*self._source.drop, *errors], ensure_ascii=False)
            hints.append(f"Or do without, with `population.drop: {setting}`.")
        return " ".join(hints)

    def format_missing_setting(self, additions: dict[str, list[str]], by_column: bool) -> str:
        """Format `population.missing` with `additions`, in which an empty list clears a column.

        The setting is a single list unless `by_column` is true or it already names a column. Use
        `by_column` for numbers, since a sentinel in one column may be valid in another.
        """
        current = {name: list(values) for name, values in self._missing.items()}
        setting: object
        if by_column or set(current) - {ALL_COLUMNS}:
            setting = current | {
                name: values and [*current.get(name, ()), *values]
                for name, values in additions.items()
            }
        else:
            setting = list(dict.fromkeys(chain.from_iterable((current | additions).values())))
        return f"`population.missing: {json.dumps(setting, ensure_ascii=False)}`"

    def _get_checked_cells(self, name: str) -> pd.Series:
        """Return the cells of the column `name`, and record an error if that name is ambiguous."""
        if name in self._raw_table.ambiguous_names:
            self.errors[name] = ColumnError(
                f"Two different columns are named {name!r}. Rename one."
            )
        return self.get_cells(name)

    def _filter_rows(self, condition: ColumnExpression) -> None:
        """Restrict `rows` to those that satisfy `condition`, and note how many were excluded."""
        if not condition.operator:
            raise InputError(
                f"give a comparison, as in '{condition.column} == 1'.", key="population.where"
            )
        is_selected = self.read_categories(condition).codes == 1
        self.raise_errors()
        if not is_selected.any():
            raise InputError(
                f"no row is left that meets {str(condition)!r}.", key="population.where"
            )
        if condition.value or not is_selected.all():
            self.notes.append(
                f"Rows left out for not meeting {str(condition)!r}: {(~is_selected).sum():,}."
            )
        self.rows = self.rows[is_selected]


def _create_sentinel_error(cells: pd.Series, values: Floats, sentinels: list[float]) -> ColumnError:
    """Return the error for the column `cells`, whose parsed `values` include `sentinels`."""
    is_sentinel = np.isin(values, sentinels)
    sentinel_texts, valid_values = (
        tuple(map(normalise_text, cells[is_sentinel].unique())),
        values[~is_sentinel],
    )
    location = (
        f"{is_sentinel.sum():,} rows"
        if is_sentinel.sum() > 1
        else f"data row {cells.index[is_sentinel][0]}"
    )
    min_value, max_value = pd.Series(valid_values).agg(["min", "max"])
    return ColumnError(
        f"Column {cells.name!r} holds {format_list(sentinel_texts, 5)} in {location}, while its "
        "other "
        f"values run from {min_value:.10g} to {max_value:.10g}.",
        sentinel_texts,
        is_sentinel=True,
    )
