"""Feasibility constraints on changes to the mutable features."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fairveil.mechanisms.formulas.decline_rules import NO_RULES, DeclineRules
from fairveil.mechanisms.formulas.derived import DerivedFeatures
from fairveil.mechanisms.scorers.trees import encode_features
from fairveil.mechanisms.typing import Bools, Floats


@dataclass(frozen=True, eq=False)
class ActionSet:
    """The bounds of the mutable numeric features, and the levels of the categorical ones.

    A row's *values* are its numeric features followed by its category codes, which index the lists
    in `categories`. A *change* is the difference between two vectors of values. Every array field
    has shape (numeric features,).
    """

    numeric_features: list[str]
    lower_bounds: Floats
    upper_bounds: Floats
    max_decrease: Floats  # per action, as is `max_increase`
    max_increase: Floats
    steps: Floats  # 0 for a continuous feature
    categories: dict[str, list[str]]
    min_changes: Floats | float = 0.0  # applies only to non-linear scorers
    derived: DerivedFeatures = field(default_factory=DerivedFeatures)  # those that actions change
    decline_rules: DeclineRules = NO_RULES

    @property
    def names(self) -> list[str]:
        """The mutable features, numeric ones first."""
        return [*self.numeric_features, *self.categories]

    @property
    def has_formulas(self) -> bool:
        """Whether an action can change a derived feature, or the result of a decline rule."""
        return bool(self.derived) or self.decline_rules.depends_on(self.names)

    @property
    def discrete(self) -> Bools:
        """A mask over `names` of the features that are categorical or have a step."""
        return np.append(self.steps > 0, np.ones(len(self.categories), bool))

    def encode_features(self, features: pd.DataFrame) -> Floats:
        """Return the values of `features`, with shape (rows, mutable features)."""
        return encode_features(features, self.names, self.categories)

    def compute_change_bounds(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds on the change of each numeric feature of `values`.

        Each has shape (rows, numeric features). Both are 0 for a missing value.
        """
        numeric = values[:, : len(self.numeric_features)]
        decrease = np.nan_to_num(
            (numeric - self.lower_bounds).clip(0, self.max_decrease), posinf=np.inf
        )
        increase = np.nan_to_num(
            (self.upper_bounds - numeric).clip(0, self.max_increase), posinf=np.inf
        )
        return -self.floor_to_steps(decrease), self.floor_to_steps(increase)

    def floor_to_steps(self, lengths: Floats) -> Floats:
        """Round `lengths` down to multiples of `steps`, except for continuous features."""
        step_counts = np.floor(lengths / np.where(self.steps > 0, self.steps, 1) + 1e-9)
        return np.multiply(step_counts, self.steps, out=lengths.copy(), where=self.steps > 0)

    def drop_small_changes(self, changes: Floats) -> Floats:
        """Return a copy of `changes`, with numeric changes below `min_changes` set to zero."""
        changes = changes.copy()
        numeric = changes[..., : len(self.numeric_features)]
        numeric[np.abs(numeric) < (1 - 1e-9) * self.min_changes] = 0
        return changes

    def apply_action(self, values: Floats, changes: Floats) -> Floats:
        """Return the values after `changes`, clipped so that rounding cannot violate a bound.

        A value that starts outside its bounds may stay there. Features are on the last axis.
        """
        new_values, numeric_count = values + changes, len(self.numeric_features)
        numeric = values[..., :numeric_count]
        new_values[..., :numeric_count] = new_values[..., :numeric_count].clip(
            np.fmin(self.lower_bounds, numeric), np.fmax(self.upper_bounds, numeric)
        )
        return new_values

    def find_infeasible(self, before: pd.DataFrame, after: pd.DataFrame) -> Bools:
        """Return the mask of the rows that are declined `after` an action, or became undefined."""
        return self.decline_rules.find_declined(after) | self.derived.find_undefined(before, after)

    def compute_linear_gains(
        self, weights: list[Floats], values: Floats, changes: Floats
    ) -> Floats:
        """Return the increase in a linear function for each row of `changes` from `values`.

        `weights` holds one array for the numeric features, then one per categorical feature.
        """
        numeric_weights, *category_weights = weights
        gains = (changes[:, : len(numeric_weights)] * numeric_weights).sum(axis=1)
        for index, level_weights in enumerate(category_weights, len(numeric_weights)):
            codes = values[:, index].astype(np.intp)
            gains += level_weights[codes + changes[:, index].astype(np.intp)] - level_weights[codes]
        return gains

    def move_features(self, features: pd.DataFrame, changes: Floats) -> pd.DataFrame:
        """Return each row of `features` after the same row of `changes`."""
        return self.assign_values(
            features, self.apply_action(self.encode_features(features), changes)
        )

    def assign_values(self, features: pd.DataFrame, values: Floats) -> pd.DataFrame:
        """Return a copy of `features` whose mutable columns are decoded from `values`.

        The derived features follow.
        """
        updated = features.copy(deep=False)
        for name, column in zip(self.names, values.T, strict=True):
            levels = self.categories.get(name)
            updated[name] = (
                pd.Categorical.from_codes(column.astype(int), levels) if levels else column
            )
        return self.derived.update_features(features, updated)
