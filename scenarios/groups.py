"""The groups that a scenario's or an audit's settings compare."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.metrics.groups import (
    INTERSECTION_SEPARATOR,
    GroupComparison,
    check_known_groups,
    is_unknown_name,
    select_compared,
)
from fairveil.mechanisms.typing import Bools
from fairveil.scenarios.names import (
    BOOLEAN_WORDS,
    casefold_name,
    resolve_name,
    resolve_names,
    resolve_value,
)
from fairveil.scenarios.schema.data_source import DataSourceSettings, find_class_reference
from fairveil.scenarios.tables.expressions import COMPARISON

UNKNOWN_GROUPS_KEY, CLASSES_KEY = "population.unknown_groups", "population.classes"
MISSING_GROUP = "(missing)"  # the group of the rows that have no value in a class's column


def find_unknown_groups(source: DataSourceSettings, names: Sequence[str]) -> Bools:
    """Return the mask of the groups of `population.group` whose value is unknown."""
    pair = [index for index in _find_pair(source, names) if index is not None]
    is_unknown = mark_unknown_groups(source, names, pair)
    check_known_groups(names, is_unknown, UNKNOWN_GROUPS_KEY)
    return is_unknown


def mark_unknown_groups(
    source: DataSourceSettings, names: Sequence[str], named_indexes: list[int]
) -> Bools:
    """Return the mask of the `names` that stand for an unknown value.

    An entry of `unknown_groups` names a group, or a value in one column of an intersection.
    Without that setting the names decide, except at `named_indexes`.
    """
    aliases = [(name, *name.split(INTERSECTION_SEPARATOR)) for name in names]
    unknown_names = {MISSING_GROUP} if source.classes else set()
    is_unknown = np.zeros(len(names), bool)
    if (entries := source.unknown_groups) is None:
        is_unknown[:] = list(map(is_unknown_name, names))
        is_unknown[named_indexes] = False
    else:
        choices = dict.fromkeys(alias for entry in aliases for alias in entry)
        if source.classes:  # An entry can belong to another class. `read_classes` validates it.
            keys = set(map(casefold_name, choices))
            entries = tuple(entry for entry in entries if casefold_name(entry) in keys)
        unknown_names.update(resolve_names(entries, choices, UNKNOWN_GROUPS_KEY, "group"))
    return is_unknown | [not unknown_names.isdisjoint(entry) for entry in aliases]


def resolve_class_reference(expression: str, reference: str, names: Sequence[str]) -> int:
    """Return the index in `names` of `reference`, which is true or false for a comparison."""
    key, text = f"{CLASSES_KEY}.{expression}", casefold_name(reference)
    choices = [name for name in names if name != MISSING_GROUP]
    symbols = [match[2] for name in choices if (match := COMPARISON.fullmatch(name))]
    if (match := COMPARISON.fullmatch(expression)) and symbols and text in BOOLEAN_WORDS:
        symbol = "==" if match[2] == "=" else match[2]
        for name, name_symbol in zip(choices, symbols, strict=False):
            if (name_symbol == symbol) == BOOLEAN_WORDS[text]:
                return names.index(name)
        raise InputError(f"it is {text} in no row.", key=key)
    return names.index(resolve_value(reference, choices, key, "group"))


def find_compared_groups(
    source: DataSourceSettings, names: Sequence[str], group_sizes: ArrayLike
) -> Bools:
    """Return the mask of the groups that enter a gap or a constraint."""
    return select_compared(group_sizes, source.smallest_group, find_unknown_groups(source, names))


def describe_unknown_groups(names: Iterable[str]) -> str:
    """Return the note on the groups that `find_unknown_groups` marks."""
    return (
        f"These groups are shown, but enter no gap, constraint or verdict: {format_list(names)}. "
        "unknown_groups sets that."
    )


def create_comparison(
    source: DataSourceSettings,
    names: Sequence[str],
    favourable_rates: NDArray[np.float64],
    compared: Bools,
) -> GroupComparison:
    """Return the comparison of the `compared` groups, with any pair that `source` names."""
    pair = _find_pair(source, names)
    return GroupComparison.from_rates(favourable_rates, compared, *pair, "population.reference")


def find_named_pair(population: Mapping[str, Any]) -> tuple[bool, bool]:
    """Return whether the stored `population` name the protected and the reference group."""
    group: Sequence[str] = population.get("group") or []
    is_class = len(group) == 1 and find_class_reference(population.get("classes"), group[0])
    return bool(population.get("protected")), bool(population.get("reference") or is_class)


def _find_pair(source: DataSourceSettings, names: Sequence[str]) -> tuple[int | None, int | None]:
    """Return the indexes in `names` of the protected and the reference group, or None if unset."""
    protected, reference = (
        names.index(resolve_name(name, names, f"population.{key}", "group")) if name else None
        for key, name in (("protected", source.protected), ("reference", source.reference))
    )
    if source.class_reference is None:
        return protected, reference
    class_reference = resolve_class_reference(source.group[0], source.class_reference, names)
    if reference not in (None, class_reference):
        raise InputError(
            f"{source.reference!r} differs from {names[class_reference]!r}, the reference group in "
            f"{CLASSES_KEY}.",
            key="population.reference",
            hint="Leave it out.",
        )
    return protected, class_reference
