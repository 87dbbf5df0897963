"""The protected classes of `population.classes`, with each row's group in each class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.metrics.groups import INTERSECTION_SEPARATOR
from fairveil.mechanisms.thresholds.constraints import MAX_GROUPS
from fairveil.mechanisms.typing import Bools, Indexes
from fairveil.scenarios.groups import (
    CLASSES_KEY,
    MISSING_GROUP,
    UNKNOWN_GROUPS_KEY,
    mark_unknown_groups,
    resolve_class_reference,
)
from fairveil.scenarios.names import resolve_names
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.tables.column_reader import ColumnReader
from fairveil.scenarios.tables.expressions import ColumnExpression
from fairveil.scenarios.tables.parsing import MISSING_GROUP_VALUES
from fairveil.scenarios.tables.quality.identifiers import check_not_identifier


@dataclass(frozen=True)
class ProtectedClass:
    """A partition of a table's rows into groups, one of which is the reference."""

    name: str  # the column, or the comparison on it
    groups: Indexes  # by row, an index into `group_names`
    group_names: tuple[str, ...]
    reference: int
    is_unknown: Bools  # by group

    def select_rows(self, rows: Indexes | Bools) -> Self:
        """Return the class of `rows`, in which a group can be empty."""
        return replace(self, groups=self.groups[rows])


def fill_missing_groups(cells: pd.Categorical) -> pd.Categorical:
    """Return `cells` with the category `MISSING_GROUP` in place of each missing value."""
    if not cells.isna().any():
        return cells
    return cells.set_categories(dict.fromkeys([*cells.categories, MISSING_GROUP])).fillna(
        MISSING_GROUP
    )


def read_classes(
    reader: ColumnReader,
    source: DataSourceSettings,
    roles: dict[str, str],
    group_names: Sequence[str],
) -> tuple[ProtectedClass, ...]:
    """Return the classes of `reader.rows`.

    `roles` maps the columns that cannot be a class to their role. `group_names` are the groups of
    `population.group`, which `population.unknown_groups` may also name.
    """
    classes: dict[str, ProtectedClass] = {}
    for text, reference in (source.classes or {}).items():
        expression = reader.parse_expression("classes", text)
        if role := roles.get(expression.column):
            raise InputError(f"{expression.column!r} is population.{role}.", key=CLASSES_KEY)
        if str(expression) in classes:
            raise InputError(f"{text!r} appears twice, in different spellings.", key=CLASSES_KEY)
        classes[str(expression)] = _read_class(reader, source, expression, reference)
    names = [*group_names, *(name for entry in classes.values() for name in entry.group_names)]
    aliases = [alias for name in names for alias in (name, *name.split(INTERSECTION_SEPARATOR))]
    resolve_names(source.unknown_groups or (), dict.fromkeys(aliases), UNKNOWN_GROUPS_KEY, "group")
    return tuple(classes.values())


def _read_class(
    reader: ColumnReader, source: DataSourceSettings, expression: ColumnExpression, reference: str
) -> ProtectedClass:
    """Return the class that `expression` defines, whose reference group `reference` names."""
    name = str(expression)
    if not (expression.operator or expression.column in reader.bands):
        check_not_identifier(reader.get_cells(expression.column), CLASSES_KEY)
    cells = reader.read_categories(expression, MISSING_GROUP_VALUES)
    reader.raise_errors()
    cells = fill_missing_groups(cells).remove_unused_categories()
    group_names = tuple(cells.categories)
    if len(group_names) > MAX_GROUPS:
        raise InputError(
            f"{name!r} makes {len(group_names):,} groups, and the limit is {MAX_GROUPS:,}.",
            key=CLASSES_KEY,
            hint="Give a comparison such as 'age >= 62', or put the values into bands.",
        )
    reference_index = resolve_class_reference(name, reference, group_names)
    is_unknown = mark_unknown_groups(source, group_names, [reference_index])
    if is_unknown[reference_index]:
        raise InputError(
            f"the reference group of {name!r}, {reference!r}, is an unknown group.", key=CLASSES_KEY
        )
    if np.count_nonzero(~is_unknown) < 2:
        raise InputError(
            f"{name!r} has no known group besides {group_names[reference_index]!r}.",
            key=CLASSES_KEY,
            hint="Remove that class.",
        )
    groups = cells.codes.astype(np.intp)
    return ProtectedClass(name, groups, group_names, reference_index, is_unknown)
