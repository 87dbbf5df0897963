"""Derived features, which follow their inputs through every action."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from fairveil.mechanisms.formulas.formula import Formula
from fairveil.mechanisms.typing import Bools, Floats

# A smaller relative difference between a column and its formula comes from storing it as text.
MAX_STORAGE_ERROR = 1e-12


@dataclass(frozen=True)
class DerivedFeatures:
    """The formula of each derived feature, listed after any derived features that it reads."""

    formulas: Mapping[str, Formula] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.formulas)

    def select_dependents(self, names: Collection[str]) -> Self:
        """Return the derived features that depend on any of `names`, directly or through others."""
        formulas: dict[str, Formula] = {}
        for name, formula in self.formulas.items():
            if any(column in names or column in formulas for column in formula.columns):
                formulas[name] = formula
        return type(self)(formulas)

    def update_features(self, before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
        """Return `after`, with each formula's change from `before` added to its feature.

        A feature keeps its value where its formula is unchanged or undefined.
        """
        if not self.formulas:
            return after
        after = after.copy(deep=False)
        for name, formula in self.formulas.items():
            recorded = before[name].to_numpy("f8")
            initial, current = formula.evaluate(before), formula.evaluate(after)
            is_changed = np.isfinite(current) & (current != initial)
            after[name] = np.where(
                is_changed, current + compute_residuals(recorded, initial), recorded
            )
        return after

    def find_undefined(self, before: pd.DataFrame, after: pd.DataFrame) -> Bools:
        """Return the mask of the rows in which a formula is defined `before`, but not `after`."""
        is_undefined = np.zeros(len(after), bool)
        for formula in self.formulas.values():
            is_undefined |= np.isfinite(formula.evaluate(before)) & ~np.isfinite(
                formula.evaluate(after)
            )
        return is_undefined


def compute_residuals(recorded: Floats, exact: Floats) -> Floats:
    """Return the rounding error of a derived feature, or 0 where its `exact` value is undefined."""
    is_defined = np.isfinite(exact)
    exact = np.where(is_defined, exact, 0)
    residuals = recorded - exact
    return np.where(
        ~is_defined | (np.abs(residuals) <= MAX_STORAGE_ERROR * np.abs(exact)), 0, residuals
    )
