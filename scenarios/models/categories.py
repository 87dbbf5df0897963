"""Matching of a table's cells to a model's categories, and of its columns to a model's inputs."""

import re
from collections.abc import Callable, Hashable, Sequence
from numbers import Number
from typing import Any

import pandas as pd

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.scenarios.names import casefold_name, normalise_text
from fairveil.scenarios.schema.decision_maker import SCORER_KEY
from fairveil.scenarios.tables.parsing import MISSING_VALUES

type Key = Callable[[Any], Hashable]


def _convert_to_number(value: Any) -> Hashable:
    """Return `value` as a float if possible, and otherwise as case-folded text."""
    try:
        return float(value)
    except TypeError, ValueError:
        return casefold_name(value)


# From the strictest comparison to the loosest. Libraries replace spaces or all punctuation by "_".
CATEGORY_KEYS: tuple[Key, ...] = (
    lambda value: (isinstance(value, str), value),
    str,
    normalise_text,
    casefold_name,
)
NAME_KEYS: tuple[Key, ...] = (
    str,
    normalise_text,
    lambda name: normalise_text(name).replace(" ", "_"),
    lambda name: re.sub(r"\W", "_", normalise_text(name)),
    lambda name: casefold_name(name).replace(" ", "_"),
    lambda name: re.sub(r"\W", "_", casefold_name(name)),
)


class Matcher:
    """An index of `choices` under each of the normalisation functions `keys`, strictest first."""

    def __init__(self, choices: Sequence[Any], keys: Sequence[Key]) -> None:
        self._indices_by_key: list[tuple[Key, dict[Hashable, list[int]]]] = []
        for key in keys:
            indices: dict[Hashable, list[int]] = {}
            for index, choice in enumerate(choices):
                if not pd.isna(choice):
                    indices.setdefault(key(choice), []).append(index)
            self._indices_by_key.append((key, indices))

    @classmethod
    def from_categories(cls, categories: Sequence[Any]) -> Matcher:
        """Index `categories`. If all are numbers, text such as '010' matches by numeric value."""
        is_numeric = all(isinstance(value, Number) for value in categories)
        return cls(categories, [*CATEGORY_KEYS, *[_convert_to_number] * is_numeric])

    def find_indices(self, value: Any) -> list[int]:
        """Return the indices of the choices that equal `value` under the first key with any."""
        matches = (indices.get(key(value)) for key, indices in self._indices_by_key)
        return next(filter(None, matches), [])


def compute_matched_share(cells: pd.Series, categories: Sequence[Any]) -> float:
    """Return the share of the non-missing `cells` that match one of `categories`."""
    matcher, counts = Matcher.from_categories(categories), cells.head(5000).value_counts()
    counts = counts[[casefold_name(value) not in MISSING_VALUES for value in counts.index]]
    is_matched = [bool(matcher.find_indices(value)) for value in counts.index]
    return float(counts[is_matched].sum() / counts.sum()) if counts.sum() else 1.0


def resolve_columns(input_names: Sequence[str], column_names: Sequence[str]) -> dict[str, str]:
    """Map each of `input_names` to its match in `column_names`, omitting those without one.

    Raise `InputError` if an input matches several columns, or two inputs match the same column.
    """
    matcher, columns = Matcher(column_names, NAME_KEYS), dict[str, str]()
    exact_names = set(input_names) & set(column_names)
    for name in input_names:
        matches = [column_names[index] for index in matcher.find_indices(name)]
        matches = [column for column in matches if column == name or column not in exact_names]
        if len(matches) > 1:
            raise InputError(
                f"the model's input {name!r} could be any of the columns {format_list(matches)}.",
                key=SCORER_KEY,
                hint=f"Rename the right one to {name!r}.",
            )
        if conflicts := [
            input_name for input_name, column in columns.items() if [column] == matches
        ]:
            raise InputError(
                f"the model's inputs {conflicts[0]!r} and {name!r} both match the column "
                f"{matches[0]!r}.",
                key=SCORER_KEY,
                hint="Give each a column of its exact name.",
            )
        if matches:
            columns[name] = matches[0]
    return columns
