"""Decline rules, which reject an application whatever its score."""

import operator
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairveil.mechanisms.formulas.formula import Formula
from fairveil.mechanisms.typing import Bools, Floats

COMPARISONS = {
    ">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le,
    "==": operator.eq, "!=": operator.ne,
}  # fmt: skip


@dataclass(frozen=True)
class NumericCondition:
    """A comparison of two formulas. As in pandas, only `!=` holds for a missing value."""

    left: Formula
    symbol: str  # a key of `COMPARISONS`
    right: Formula

    @property
    def columns(self) -> list[str]:
        return [*self.left.columns, *self.right.columns]

    def evaluate(self, features: pd.DataFrame) -> Bools:
        """Return the mask of the rows of `features` that meet the condition."""
        return COMPARISONS[self.symbol](self.left.evaluate(features), self.right.evaluate(features))


@dataclass(frozen=True)
class CategoryCondition:
    """A test of whether a categorical `feature` equals `category`, or if `is_negated` does not."""

    feature: str
    category: str
    is_negated: bool

    @property
    def columns(self) -> list[str]:
        return [self.feature]

    def evaluate(self, features: pd.DataFrame) -> Bools:
        """Return the mask of the rows of `features` that meet the condition."""
        return (features[self.feature] == self.category).to_numpy() != self.is_negated


type Condition = NumericCondition | CategoryCondition


@dataclass(frozen=True)
class DeclineRule:
    """A rule that declines the rows that meet all of its `conditions`."""

    text: str
    conditions: tuple[Condition, ...]

    @property
    def columns(self) -> list[str]:
        """The features that the rule reads."""
        return [name for condition in self.conditions for name in condition.columns]

    def evaluate(self, features: pd.DataFrame) -> Bools:
        """Return the mask of the rows of `features` that the rule declines."""
        return np.all([condition.evaluate(features) for condition in self.conditions], axis=0)


class DeclineRules(tuple[DeclineRule, ...]):
    """The rules of a policy. A row is declined if any of them declines it."""

    __slots__ = ()

    def find_declined(self, features: pd.DataFrame) -> Bools:
        """Return the mask of the declined rows of `features`."""
        is_declined = np.zeros(len(features), bool)
        for rule in self:
            is_declined |= rule.evaluate(features)
        return is_declined

    def override_scores(self, features: pd.DataFrame, scores: Floats) -> Floats:
        """Return `scores` with -inf for the declined rows, which no threshold accepts."""
        return np.where(self.find_declined(features), -np.inf, scores) if self else scores

    def depends_on(self, names: Collection[str]) -> bool:
        """Return whether any rule reads one of the features `names`."""
        return any(column in names for rule in self for column in rule.columns)


NO_RULES = DeclineRules()
