"""Derived columns: those that a table lacks are added, and those that it has are verified."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.formulas.formula import Formula
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.names import casefold_name, resolve_name
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.feature_constraints import find_step
from fairveil.scenarios.schema.policy import DERIVED_KEY, parse_formulas
from fairveil.scenarios.tables.column_reader import ColumnReader
from fairveil.scenarios.tables.expressions import ColumnExpression
from fairveil.scenarios.tables.raw_table import RawTable

# Allows for single precision, and for inputs that were rounded after the column was computed.
RELATIVE_TOLERANCE = 1e-4


def resolve_formulas(source: DataSourceSettings, names: list[str]) -> dict[str, Formula]:
    """Return the formulas of `source` in order of evaluation, spelled as in the columns `names`."""

    def resolve_formula(formula: Formula, key: str) -> Formula:
        return formula.rename_columns(lambda column: resolve_name(column, names, key, "column"))

    return {
        resolve_name(name, names, DERIVED_KEY, "column"): resolve_formula(
            formula, f"{DERIVED_KEY}.{name}"
        )
        for name, formula in parse_formulas(source.derived or {}).items()
    }


def add_derived_columns(raw_table: RawTable, source: DataSourceSettings) -> RawTable:
    """Return `raw_table` with a column for each formula of `source` that it has none for."""
    present = set(map(casefold_name, raw_table.cells))
    absent = [name for name in source.derived or {} if casefold_name(name) not in present]
    if not absent:
        return raw_table
    padded = raw_table.assign_columns(pd.DataFrame(columns=absent, dtype="f8"))
    names = list(padded.cells)
    filters = [
        text
        for text in source.where
        if ColumnExpression.from_text(text, names, "population.where").column not in absent
    ]
    reader = ColumnReader(padded, source.model_copy(update={"where": filters}))
    values: dict[str, Floats] = {}
    for name, formula in resolve_formulas(source, names).items():
        if name not in absent:
            continue
        key = f"{DERIVED_KEY}.{name}"
        for column in formula.columns:
            if column not in values:
                values[column] = reader.read_numeric_column(ColumnExpression(key, column))
        reader.raise_errors()
        values[name] = formula.evaluate(values)
        _check_defined(name, formula, values, reader.rows)
    added = pd.DataFrame({name: values[name] for name in absent}, reader.rows)
    return replace(padded.assign_columns(added), computed_names=tuple(absent))


def _check_defined(
    name: str, formula: Formula, values: Mapping[str, Floats], rows: pd.Index
) -> None:
    """Raise `InputError` if the derived column `name` is undefined in a row with all its inputs."""
    has_inputs = ~np.isnan([values[column] for column in formula.columns]).any(axis=0)
    if (is_undefined := has_inputs & ~np.isfinite(values[name])).any():
        raise InputError(
            f"{formula.text!r} is undefined in {is_undefined.sum():,} of {len(rows):,} rows, such "
            f"as data row {rows[is_undefined][0]}.",
            key=f"{DERIVED_KEY}.{name}",
            hint="Write what your policy does there, as in 'debt / max(income, 1)', or give the "
            "column in the table, or exclude those rows with population.where.",
        )


def verify_derived_column(name: str, recorded: pd.Series, formula: Formula, exact: Floats) -> None:
    """Raise `InputError` unless the column `name` equals its formula, up to its own rounding."""
    values = recorded.to_numpy("f8")
    is_compared = np.isfinite(exact) & ~np.isnan(values)
    if not is_compared.any():
        return
    values, exact, rows = values[is_compared], exact[is_compared], recorded.index[is_compared]
    # Under a whole step, so that a truncated column passes. A constant has no meaningful step.
    step = find_step(values) * (1 - 1e-9) if np.ptp(values) else 0.0
    errors = np.abs(values - exact)
    tolerances = np.maximum(step, RELATIVE_TOLERANCE * np.abs(exact)) + 1e-9 * np.abs(values).mean()
    if (is_different := errors > tolerances).any():
        worst = int((errors - tolerances).argmax())
        is_percentage = np.allclose(values, 100 * exact, 1e-2, step)
        raise InputError(
            f"the column differs from {formula.text!r} in {is_different.sum():,} of "
            f"{len(values):,} rows. In data row {rows[worst]} it is {values[worst]:.6g}, and the "
            f"formula gives {exact[worst]:.6g}.",
            key=f"{DERIVED_KEY}.{name}",
            hint="The column is a percentage, so multiply the formula by 100."
            if is_percentage
            else "Correct the formula, with any cap as in 'min(debt / income, 2)'.",
        )
