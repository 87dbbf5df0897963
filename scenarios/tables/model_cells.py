"""The uncleaned cells of the columns that a user's fitted model takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.scenarios.tables.column_reader import ColumnReader
from fairveil.scenarios.tables.feature_roles import AS_GIVEN_SUFFIX, RAW_SUFFIX
from fairveil.scenarios.tables.parsing import mask_missing_values, parse_numbers
from fairveil.scenarios.tables.raw_table import RawTable


class ModelInputs(NamedTuple):
    """The table's columns that fitted models take, and those that they take as categories."""

    names: Sequence[str] = ()
    categorical: Sequence[str] = ()


@dataclass(frozen=True)
class ModelCells:
    """The cells of a model's columns as the source holds them, indexed like a table's features."""

    cells: pd.DataFrame
    is_typed: bool  # whether the dtypes come from the source rather than from a text file
    column_names: Sequence[str]  # all columns of the source
    # parsed, including sentinels
    numbers: pd.DataFrame = field(default_factory=pd.DataFrame)
    missing_values: dict[str, list[str]] = field(default_factory=dict)  # `population.missing`
    exclusions: dict[str, str] = field(default_factory=dict)  # why a column is not a feature


def get_feature_name(column: str, features: pd.DataFrame) -> str | None:
    """Return the feature that holds the cleaned values of `column`, if there is one."""
    return next((name for name in (column + AS_GIVEN_SUFFIX, column) if name in features), None)


def collect_model_cells(
    raw_table: RawTable,
    reader: ColumnReader,
    features: pd.DataFrame,
    inputs: ModelInputs,
    decimal: str | None,
    exclusions: dict[str, str],
) -> ModelCells:
    """Collect the cells of `raw_table` for those `inputs` that are among `features`.

    `decimal` is the decimal mark, if set. `exclusions` gives the reason for each excluded column.
    """
    feature_names = {name: get_feature_name(name, features) for name in inputs.names}
    names = [name for name, feature in feature_names.items() if feature]
    missing_values = {name: reader.get_missing_values(name) for name in names}
    numbers = {}
    for name in names:
        feature, cells = features[feature_names[name]], raw_table.cells[name].loc[features.index]
        if not is_categorical(feature):
            numbers[name] = feature.copy()
            cells = cells[feature.isna()]
        # Parse each distinct cell separately, so that a word does not make the sentinels
        # unparsable.
        if name in numbers and missing_values[name]:
            for cell in cells.dropna().unique():
                parsed, _ = parse_numbers({name: cells[cells == cell].head(1)}, decimal, None)
                numbers[name][cells.index[cells.isin([cell])]] = parsed.get(name, [np.nan])[0]
        elif name not in numbers:
            words = [value for value in missing_values[name] if not any(map(str.isdigit, value))]
            text = mask_missing_values(cells.astype("string"), words)
            numbers |= parse_numbers({name: text}, decimal, raw_table.separator)[0]
    return ModelCells(
        raw_table.source_cells[names],
        raw_table.typed_cells is not None,
        reader.names,
        pd.DataFrame(numbers, features.index),
        missing_values,
        exclusions,
    )


def build_raw_features(features: pd.DataFrame, model_cells: ModelCells) -> pd.DataFrame:
    """Return a `RAW_SUFFIX` feature for each column in which cleaning merged distinct cells."""
    raw_features = {}
    for name, all_cells in model_cells.cells.items():
        feature = features[get_feature_name(name, features)]
        if is_categorical(feature):
            cells = all_cells.loc[features.index].astype("string").fillna(str(pd.NA))
            if (cells.groupby(feature, observed=True).nunique() > 1).any():
                raw_features[name + RAW_SUFFIX] = cells.astype(str).astype("category")
        elif model_cells.numbers[name][feature.isna()].nunique(dropna=False) > 1:
            raw_features[name + RAW_SUFFIX] = model_cells.numbers[name]
    return pd.DataFrame(raw_features, features.index)
