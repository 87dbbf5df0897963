"""Unconstrained actions ("free moves"), under which an agent's features follow from its score."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.agents.actions.cost_coefficients import CostCoefficients, compute_gain_cost
from fairveil.agents.actions.unconstrained.action_space import UnconstrainedActionSpace
from fairveil.agents.actions.unconstrained.kernel import UnconstrainedKernel
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.precision import cast_scores
from fairveil.agents.scheduler import StageScheduler
from fairveil.agents.stages.decision import MIN_MOVE
from fairveil.agents.stages.economics import fill_fixed_exposures, sum_exposures
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.simulation.actions.base import ActionModel, AvailableActions, FeatureChanges
from fairveil.simulation.cohort_index import CohortIndex
from fairveil.simulation.training.score_model import ScoreModel


class UnconstrainedActionModel(ActionModel):
    """The model in which all agents move along one direction, until the scorer changes."""

    def __init__(
        self, scheduler: StageScheduler, cohort_index: CohortIndex, score_model: ScoreModel
    ) -> None:
        super().__init__(scheduler, cohort_index, score_model)
        self.kernel, parameters = UnconstrainedKernel(scheduler), scheduler.parameters
        self._initial_thresholds = parameters.true
        self._initial_score_version = scheduler.versions.get_snapshot("score")
        self._edited_features: dict[int, pd.Series] = {}
        self._retained_changes: dict[str, Floats] = {}  # by feature, made under earlier scorers
        # The latest round's costs, and those of agents whose factor has been set since.
        self._latest_coefficients, self._latest_costs = (
            parameters.cost_coefficients,
            dict[int, float](),
        )
        if parameters.carryover or parameters.outcomes:  # a copy now is cheaper than rescoring
            _ = self._base_scores
        self._decline_rules = rules = cohort_index.context.decline_rules
        if rules:
            is_declined = cohort_index.map_to_agents(
                lambda batch: rules.find_declined(batch.features)
            )
            scheduler.get_writable("ineligible")[:] = scheduler.backend.xp.asarray(is_declined)
        if exposure := cohort_index.context.exposure:
            exposures = cohort_index.map_to_agents(
                lambda batch: batch.features[exposure].to_numpy("f4")
            )
            scheduler.get_writable("exposure")[:] = scheduler.backend.xp.asarray(exposures)
            self.kernel.exposure_stages = fill_fixed_exposures, sum_exposures

    @staticmethod
    def is_applicable(score_model: ScoreModel) -> bool:
        return isinstance(score_model.action_space, UnconstrainedActionSpace)

    def get_features_at(self, agents: Indexes, positions: Floats) -> pd.DataFrame:
        features = self.cohort_index.get_initial_features(agents).copy()
        for row, agent in enumerate(agents.tolist()) if self._edited_features else ():
            if agent in self._edited_features:
                features.iloc[row] = self._edited_features[agent]
        for name, changes in self._compute_changes(agents, positions).items():
            values = features[name].to_numpy()
            if (is_missing := np.isnan(values) & (changes != 0)).any():
                values = np.where(is_missing, self._get_median(name), values)
            features[name] = values + changes
        return features

    def get_submitted_features(self, agents: Indexes) -> pd.DataFrame:
        positions = self.scheduler.read_column("position", agents).astype("f8")
        return self.get_features_at(agents, positions)

    def get_feature_changes(self, agents: Indexes) -> FeatureChanges:
        context, positions = (
            self.cohort_index.context,
            self.scheduler.read_column("position", agents),
        )
        changes = self._compute_changes(agents, positions.astype("f8"))
        has_moved = np.zeros(len(agents), bool)
        for name, step in self._direction.items():
            has_moved |= np.abs(changes[name]) > MIN_MOVE * abs(step) * self.score_model.sd
        if context.score_column in changes:
            before = self.cohort_index.get_initial_features(agents)[context.score_column].to_numpy()
            after = context.scale.to_user(before + changes[context.score_column])
            changes[context.score_column] = after - context.scale.to_user(before)
        return {
            name: (np.zeros(len(agents)), change * has_moved) for name, change in changes.items()
        }

    def find_declined(self, agents: Indexes) -> Bools:
        return self.scheduler.read_column("ineligible", agents)

    def list_available_actions(self, agent: int, next_gain: float) -> AvailableActions:
        scheduler = self.scheduler
        group = scheduler.state.get_groups(np.array([agent]))[0]
        factor = scheduler.read_column("cost", agent).item()
        coefficients = scheduler.parameters.cost_coefficients.scale_by(factor)
        max_gain = max(min(coefficients.max_gain[group], 6), next_gain)
        gains = np.union1d(np.linspace(0, max_gain, 120), [next_gain])
        costs = compute_gain_cost(gains, coefficients.quadratic[group], coefficients.linear[group])
        score = scheduler.read_column("score", agent).item()
        is_declined = self.find_declined(np.full(len(gains), agent))
        return AvailableActions(gains, costs, score + gains[:, None], is_declined)

    def estimate_max_gains(self) -> tuple[float, float]:
        coefficients = self.scheduler.parameters.cost_coefficients
        min_factor = self.scheduler.get_cost_range()[0]
        return coefficients.max_gain.mean(), coefficients.scale_by(min_factor).max_gain.max()

    def get_action_cost(self, agent: int) -> float:
        scheduler, coefficients = self.scheduler, self._latest_coefficients
        group = scheduler.state.get_groups(np.array([agent]))[0]
        gain = float(scheduler.read_column("move", agent))
        cost = compute_gain_cost(gain, coefficients.quadratic[group], coefficients.linear[group])
        return self._latest_costs.get(agent, float(cost * scheduler.read_column("cost", agent)))

    def set_features(self, agent: int, features: pd.Series, score: float) -> None:
        self._base_scores[agent] = score - self.scheduler.read_column("score_change", agent)
        for changes in self._retained_changes.values():
            changes[agent] = 0
        self._edited_features[agent] = features
        self._update_eligibility(np.array([agent]))
        if exposure := self.cohort_index.context.exposure:
            self.scheduler.get_writable("exposure")[agent] = features[exposure]
        super().set_score(agent, score)

    def set_score(self, agent: int, score: float) -> None:
        """Move the mutable features of `agent` so that they have this `score`."""
        if not self.score_model.cost_coefficients.can_act or not self._direction:
            raise InputError(
                "no mutable feature changes it here.", key="score", hint="Set `features` instead."
            )
        features = self.get_features_at(np.array([agent]), np.array([score]))
        self.set_features(agent, features.astype(object).iloc[0], score)

    def set_cost_factor(self, agent: int, factor: float) -> None:
        self._latest_costs[agent] = self.get_action_cost(agent)
        super().set_cost_factor(agent, factor)

    def record_round(self) -> None:
        self._latest_coefficients = self.scheduler.parameters.cost_coefficients
        self._latest_costs = {}

    def reset_newcomers(self) -> None:
        if not (self._edited_features or self._retained_changes):
            return
        is_new = self.scheduler.read_column("newcomer")
        self._base_scores[is_new] = self.scheduler.read_column("initial_score")[is_new]
        for changes in self._retained_changes.values():
            changes[is_new] = 0
        replaced_agents = [agent for agent in self._edited_features if is_new[agent]]
        for agent in replaced_agents:
            del self._edited_features[agent]
        self._update_eligibility(np.array(replaced_agents, np.intp))

    def rescore_agents(self, score_model: ScoreModel, parameters: RoundParameters) -> None:
        scheduler, scorer, previous_sd = self.scheduler, score_model.scorer, self.score_model.sd
        previous_scores, score_changes = map(scheduler.read_column, ("score", "score_change"))
        if (previous_scores != self._base_scores).any():
            gains = previous_sd * (previous_scores - self._base_scores.astype("f8") - score_changes)
            self._retained_changes = {
                name: self._retained_changes.get(name, 0) + step * gains
                for name, step in self._direction.items()
            }
        scores = self.cohort_index.map_to_agents(lambda batch: batch.get_scores(scorer))
        to_device = scheduler.backend.xp.asarray
        if any(parameters.turnover):
            initial_scores = cast_scores(score_model.standardise_scores(scores), -np.inf)
            scheduler.get_writable("initial_score")[:] = to_device(initial_scores)
        if edits := self._edited_features:
            scores[list(edits)] = scorer.score(pd.DataFrame(edits.values()))
        for name, changes in self._retained_changes.items():
            scores += getattr(scorer, "weights", {}).get(name, 0) * changes
        self._base_scores = cast_scores(score_model.standardise_scores(scores), -np.inf)
        scheduler.get_writable("score")[:] = to_device(self._base_scores + score_changes)
        factor, latest = previous_sd / score_model.sd, self._latest_coefficients
        self._latest_coefficients = CostCoefficients(
            latest.quadratic / factor**2, latest.linear / factor
        )

    def get_state(self) -> dict[str, Any]:
        return {
            "paid_at": asdict(self._latest_coefficients),
            "paid_before_edit": list(self._latest_costs.items()),
            "edited": [(agent, row.to_dict()) for agent, row in self._edited_features.items()],
            "origins": self._base_scores,
            "carried": self._retained_changes,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._latest_coefficients = CostCoefficients(**state["paid_at"])
        self._latest_costs = dict(state["paid_before_edit"])
        self._edited_features = {
            agent: pd.Series(row, dtype=object) for agent, row in state["edited"]
        }
        self._base_scores, self._retained_changes = state["origins"], state["carried"]

    def _update_eligibility(self, agents: Indexes) -> None:
        """Apply the decline rules to the current features of `agents`."""
        if self._decline_rules and len(agents):
            scheduler, to_device = self.scheduler, self.scheduler.backend.xp.asarray
            scores = scheduler.read_column("score", agents).astype("f8")
            is_declined = self._decline_rules.find_declined(self.get_features_at(agents, scores))
            scheduler.get_writable("ineligible")[to_device(agents)] = to_device(is_declined)

    def _compute_changes(self, agents: Indexes, positions: Floats) -> dict[str, Floats]:
        """Return the change in each mutable feature with which `agents` reach `positions`."""
        score_changes = self.scheduler.read_column("score_change", agents)
        gains = self.score_model.sd * (
            positions - (self._base_scores[agents].astype("f8") + score_changes)
        )
        retained = self._retained_changes
        return {
            name: gains * step + (retained[name][agents] if retained else 0)
            for name, step in self._direction.items()
        }

    def _get_median(self, name: str) -> float:
        """Return the value from which a missing feature `name` moves: the scorer's, if any."""
        medians, table = (
            getattr(self.score_model.scorer, "medians", {}),
            self.cohort_index.context.table,
        )
        assert table
        return medians[name] if name in medians else table.features[name].median()

    @property
    def _direction(self) -> dict[str, float]:
        """The change in each mutable feature per unit of score."""
        assert isinstance(self.score_model.action_space, UnconstrainedActionSpace)
        return self.score_model.action_space.direction

    @cached_property
    def _base_scores(self) -> NDArray[np.float32]:
        """Each agent's score before any move on the current scorer, stored on first use."""
        if self.scheduler.versions.get_snapshot("score") == self._initial_score_version:
            return self.scheduler.read_column("score").copy()
        return self.cohort_index.map_to_agents(
            lambda batch: self.score_model.score_batch(batch, self._initial_thresholds)
        )
