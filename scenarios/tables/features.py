"""Parsing of feature columns, and pooling of rare categories."""

import numpy as np
import pandas as pd

from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers.serialization import RARE_CATEGORY
from fairveil.mechanisms.training.split import count_people
from fairveil.mechanisms.typing import Indexes
from fairveil.scenarios.names import casefold_name
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.tables.column_reader import MAX_CATEGORIES, ColumnReader
from fairveil.scenarios.tables.expressions import ColumnExpression
from fairveil.scenarios.tables.parsing import ColumnError
from fairveil.scenarios.tables.quality.heuristics import get_exclusion_reason

MAX_UNPOOLED_CATEGORIES = 20


def read_features(
    reader: ColumnReader,
    source: DataSourceSettings,
    names: list[str],
    numeric_roles: list[ColumnExpression],
    has_score: bool,
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Parse the features `names`, and the score and weight columns in `numeric_roles`.

    Return them in one frame, with the reason for each excluded column by name. Errors and notes are
    recorded in `reader`. `has_score` says whether the scores come from a column.
    """
    categorical_names = [*reader.resolve_names("categorical", source.categorical), *reader.bands]
    requested_names = {casefold_name(name) for name in (*source.explicit_features, *reader.bands)}
    parsed: dict[str, object] = {}
    exclusions = {}
    numbers = reader.read_numeric_columns(
        [
            *(role.column for role in numeric_roles),
            *(name for name in names if name not in categorical_names),
        ]
    )
    for role in numeric_roles:
        parsed[role.column] = (
            numbers[role.column] if role.column in numbers else reader.read_numeric_column(role)
        )
    for name in names:
        reason = None
        if casefold_name(name) not in requested_names and (
            name in numbers or name not in reader.errors
        ):
            reason = get_exclusion_reason(reader.get_cells(name), numbers.get(name))
        if reason:
            exclusions[name] = reason
            reader.notes.append(f"Column {name!r} was left out: {reason}.")
            reader.errors.pop(name, None)
        elif name not in reader.errors:
            parsed[name] = (
                numbers[name] if name in numbers else _read_categorical_feature(reader, name)
            )
    # With a score column, an invalid feature is excluded with a warning. A possible sentinel is
    # still an error.
    for name in names if has_score else ():
        error = reader.errors.get(name)
        if error and not error.is_sentinel and casefold_name(name) not in requested_names:
            reader.notes.append(WarningNote(f"{reader.errors.pop(name)} It was left out."))
    return pd.DataFrame(parsed, reader.rows, copy=False), exclusions


def find_rare_categories(
    features: pd.DataFrame, person_ids: Indexes | None, min_person_count: int
) -> dict[str, list[str]]:
    """Return, by column, the categories that could identify under `min_person_count` persons.

    Only columns of `features` with over `MAX_UNPOOLED_CATEGORIES` categories are considered.
    """
    categories_by_name = {}
    for name, column in features.select_dtypes("category").items():
        if (category_count := len(column.cat.categories)) > MAX_UNPOOLED_CATEGORIES:
            person_counts = count_people(
                column.cat.codes.to_numpy(np.intp), person_ids, category_count
            )
            if (person_counts < min_person_count).any():
                categories_by_name[name] = column.cat.categories[
                    person_counts < min_person_count
                ].tolist()
    return categories_by_name


def pool_rare_categories(
    features: pd.DataFrame, rare_by_column: dict[str, list[str]]
) -> pd.DataFrame:
    """Return a copy of `features` with the categories in `rare_by_column` replaced by `RARE`."""
    features = features.copy(deep=False)
    for name in rare_by_column.keys() & set(features):
        column = features[name].cat.remove_categories(rare_by_column[name])
        features[name] = column.cat.set_categories(
            dict.fromkeys([*column.cat.categories, RARE_CATEGORY])
        ).fillna(RARE_CATEGORY)
    return features


def check_category_counts(reader: ColumnReader, features: pd.DataFrame) -> None:
    """Record an error in `reader` for each of `features` with over `MAX_CATEGORIES` categories."""
    for name, column in features.select_dtypes("category").items():
        if (category_count := len(column.cat.categories)) > MAX_CATEGORIES:
            reason = (
                f"Column {name!r} has {category_count:,} categories, "
                f"and the limit is {MAX_CATEGORIES:,}."
            )
            reader.errors[name] = ColumnError(reason)


def _read_categorical_feature(reader: ColumnReader, name: str) -> pd.Categorical:
    """Return the column `name` as a categorical, in which a missing value is the category ""."""
    categories = reader.read_categories(
        ColumnExpression("population.drop", name)
    ).remove_unused_categories()
    # No other category is named "", because a blank cell is missing.
    return categories.add_categories("").fillna("") if categories.isna().any() else categories
