"""The effects of constrained actions on qualification and on exposure."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.qualification import QualificationModel
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.typing import Bools, Floats, Indexes

ACTIONS_PER_BATCH = 65_536  # limits the frames in which changed rows are evaluated


@dataclass(frozen=True, eq=False)
class ActionBatch:
    """Actions with the states that they start from.

    `rows` (into `features`) and `values` are by state. `states` and `changes` are by action.
    """

    features: pd.DataFrame
    rows: Indexes
    values: Floats
    states: Indexes
    changes: Floats


@dataclass(frozen=True, eq=False)
class ActionEffects:
    """The change in qualification and in exposure that each action of `action_set` causes.

    An action improves qualification by `scale` times the change in the score of `scorer`, with the
    features outside `is_honest` held at their original values.
    """

    action_set: ActionSet
    scorer: Scorer
    scale: float
    is_honest: Bools  # over the mutable features
    improvement_per_gain: float | None  # if improvement is proportional to an action's gain
    exposure: str | None  # the feature that holds the amount at risk

    @classmethod
    def from_model(
        cls,
        action_set: ActionSet,
        qualification_model: QualificationModel,
        improvement_share: float,
        gameable: Collection[str],
        acting_scorer: Scorer,
        sd: float,
        exposure: str | None,
    ) -> Self:
        """Return the effects of actions whose gains are on `acting_scorer`, in units of `sd`."""
        is_honest = np.array([name not in gameable for name in action_set.names], bool)
        scale = improvement_share * qualification_model.slope * bool(is_honest.any())
        is_proportional = not scale or (
            is_honest.all() and qualification_model.is_based_on(acting_scorer)
        )
        rate = scale * sd if is_proportional else None
        return cls(action_set, qualification_model.scorer, scale, is_honest, rate, exposure)

    @property
    def depends_on_row(self) -> bool:
        """Whether two rows with the same frontier can differ in the effects of its actions."""
        needs_scoring = self.improvement_per_gain is None and self._linear_weights is None
        return needs_scoring or self.exposure in self.action_set.derived.formulas

    def compute_improvement(self, batch: ActionBatch, gains: Floats | None = None) -> Floats:
        """Return the qualification that each action adds. Known `gains` can save the scoring."""
        if not self.scale:
            return np.zeros(len(batch.changes))
        if self._linear_weights is not None:
            return self.action_set.compute_linear_gains(
                self._linear_weights, batch.values[batch.states], batch.changes
            )
        if gains is not None and self.improvement_per_gain is not None:
            # The null action's gain is `DECLINED_GAIN` in a declined row.
            return np.where(batch.changes.any(axis=1), self.improvement_per_gain * gains, 0)
        return self.scale * self._compute_score_changes(self.scorer, batch, self.is_honest)

    def compute_exposure_changes(self, batch: ActionBatch) -> Floats:
        """Return the exposure that each action adds."""
        assert self.exposure
        names = self.action_set.names
        if self.exposure in self.action_set.derived.formulas:
            scorer = LinearScorer(0.0, {self.exposure: 1.0})
            return self._compute_score_changes(scorer, batch, np.ones(len(names), bool))
        if self.exposure in names:
            return batch.changes[:, names.index(self.exposure)]
        return np.zeros(len(batch.changes))

    @cached_property
    def _linear_weights(self) -> list[Floats] | None:
        """The weights for `compute_linear_gains`, or None unless improvement is linear."""
        scorer, action_set = self.scorer, self.action_set
        if not isinstance(scorer, LinearScorer) or action_set.derived.formulas.keys() & {
            *scorer.inputs
        }:
            return None
        numeric_count = len(action_set.numeric_features)
        masks = self.is_honest[:numeric_count], *self.is_honest[numeric_count:]
        weights = scorer.get_weight_arrays(action_set.numeric_features, action_set.categories)
        return [self.scale * mask * array for mask, array in zip(masks, weights, strict=True)]

    def _compute_score_changes(self, scorer: Scorer, batch: ActionBatch, mask: Bools) -> Floats:
        """Return each action's change in the score of `scorer`, counting the features in `mask`."""
        action_set, score_changes = self.action_set, np.zeros(len(batch.changes))
        formulas = action_set.derived.formulas
        formula_inputs = (name for formula in formulas.values() for name in formula.columns)
        columns = {*scorer.inputs, *action_set.names, *formulas, *formula_inputs}
        features = batch.features[[name for name in batch.features if name in columns]]
        changed_actions = np.flatnonzero(batch.changes[:, mask].any(axis=1))
        for start in range(0, len(changed_actions), ACTIONS_PER_BATCH):
            actions = changed_actions[start : start + ACTIONS_PER_BATCH]
            states, inverse = np.unique(batch.states[actions], return_inverse=True)
            rows = features.iloc[batch.rows[states]]
            values = np.where(mask, batch.values[states], action_set.encode_features(rows))
            new_values = action_set.apply_action(values[inverse], batch.changes[actions] * mask)
            score_changes[actions] = (
                scorer.score(action_set.assign_values(rows.iloc[inverse], new_values))
                - scorer.score(action_set.assign_values(rows, values))[inverse]
            )
        return score_changes
