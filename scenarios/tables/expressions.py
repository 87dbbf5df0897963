"""Columns derived from a comparison such as `grade >= 10`, or from bands, without `eval`."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.names import (
    BOOLEAN_WORDS,
    casefold_name,
    normalise_text,
    resolve_name,
    resolve_value,
)
from fairveil.scenarios.tables.parsing import match_precision, parse_categories, parse_dates

OPERATORS = {
    ">=": (operator.ge, "<"),
    "<=": (operator.le, ">"),
    "==": (operator.eq, "!="),
    "!=": (operator.ne, "=="),
    ">": (operator.gt, "<="),
    "<": (operator.lt, ">="),
}
COMPARISON = re.compile(r"([^<>=]+?)\s*(>=|<=|==|!=|>|<|=)\s*(.+)")


@dataclass(frozen=True)
class ColumnExpression:
    """A column, optionally compared with a value, and the scenario `key` that specified it."""

    key: str
    column: str
    operator: str | None = None
    value: str = ""

    @classmethod
    def from_text(cls, text: str, column_names: Iterable[str], key: str) -> Self:
        """Parse `text` as one of `column_names` or, failing that, as a comparison on one."""
        column_names = list(column_names)
        match = COMPARISON.fullmatch(normalise_text(text))
        if not match or casefold_name(text) in map(casefold_name, column_names):
            return cls(key, resolve_name(text, column_names, key, "column"))
        name, symbol, value = match.groups()
        column = resolve_name(name, column_names, key, "column")
        return cls(key, column, "==" if symbol == "=" else symbol, value.strip("'\""))

    def __str__(self) -> str:
        return (
            f"{self.column} {self.operator} {self.value or repr(self.value)}"
            if self.operator
            else self.column
        )

    def evaluate_comparison(
        self, cells: pd.Series, read_numbers: Callable[[], Floats]
    ) -> pd.Categorical:
        """Return a categorical with code 1 where `cells` satisfy the comparison, and else 0.

        A missing cell gives a missing value. `read_numbers` is called only for a numeric
        comparison.
        """
        assert self.operator
        compare, opposite = OPERATORS[self.operator]
        bound: Any
        if compare in (operator.eq, operator.ne):
            values = pd.Series(parse_categories(cells))
            if not self.value:  # `!= ''` selects the non-missing cells.
                values, bound = values.isna(), True
            elif compare is operator.ne and self._is_allowed_absent_value(values.cat.categories):
                bound = self.value
            else:
                bound = resolve_value(self.value, values.cat.categories, self.key, "value")
        elif re.fullmatch(r"\d{4}-\d\d-\d\d", self.value):
            values, bound = parse_dates(cells, self.key), self._parse_bound(pd.Timestamp)
        else:
            bound, values = self._parse_bound(float), pd.Series(numeric_values := read_numbers())
            bound = float(match_precision(numeric_values, bound))
        codes = np.where(values.isna(), -1, compare(values, bound))
        return pd.Categorical.from_codes(
            codes, [f"{self.column} {opposite} {self.value}", str(self)]
        )

    def _is_allowed_absent_value(self, categories: Iterable[str]) -> bool:
        """Return whether this is a filter on a value that `categories` lack, other than a typo."""
        casefolded, operand = (
            [casefold_name(category) for category in categories],
            casefold_name(self.value),
        )
        if (
            not self.key.endswith("where")
            or operand in casefolded
            or (operand in BOOLEAN_WORDS and set(casefolded) <= set(BOOLEAN_WORDS))
        ):
            return False
        return operand.lstrip("-").isdecimal() or not get_close_matches(operand, casefolded)

    def _parse_bound(self, value_type: type) -> object:
        """Return `value` converted to `value_type`, or raise `InputError`."""
        try:
            return value_type(self.value)
        except ValueError:
            raise InputError(
                f"compare {self.column!r} with a number, as in 2.5, or with a date, as in "
                f"2020-12-31. {self.value!r} is neither.",
                key=self.key,
            ) from None


def assign_bands(values: Floats, edges: Sequence[float]) -> pd.Categorical:
    """Return the band of each of `values`. A value at one of `edges` is in the upper band."""
    edge_texts = [normalise_text(edge) for edge in edges]
    inner_names = [f"{low} to under {high}" for low, high in pairwise(edge_texts)]
    codes = np.where(
        np.isnan(values), -1, np.searchsorted(match_precision(values, edges), values, "right")
    )
    return pd.Categorical.from_codes(
        codes, [f"under {edge_texts[0]}", *inner_names, f"{edge_texts[-1]} and over"]
    )
