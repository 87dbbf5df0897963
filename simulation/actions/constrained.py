"""Constrained actions ("feasible moves"), which agents select from Pareto frontiers."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fairveil.agents.actions.constrained.action_space import ConstrainedActionSpace
from fairveil.agents.actions.constrained.exposure import ExposureTables, fill_submitted_exposures
from fairveil.agents.actions.constrained.feature_states import (
    GAIN_EPSILON,
    STORED_FIELDS,
    FeatureStates,
)
from fairveil.agents.actions.constrained.frontier import COST, GAIN, SearchBounds
from fairveil.agents.actions.constrained.kernel import ConstrainedKernel
from fairveil.agents.actions.constrained.state_index import (
    ACTION_COLUMNS,
    FeatureStateIndex,
    append_rows,
    list_search_thresholds,
)
from fairveil.agents.engine.dtypes import Column
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.recourse.optimality_gap import estimate_optimality_gap
from fairveil.agents.scheduler import StageScheduler
from fairveil.agents.stages.decision import MIN_MOVE
from fairveil.agents.stages.economics import sum_exposures
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.simulation.actions.base import ActionModel, AvailableActions, FeatureChanges
from fairveil.simulation.cohort_index import CohortIndex
from fairveil.simulation.training.score_model import ScoreModel


class ConstrainedActionModel(ActionModel):
    """The model in which an agent can take only the actions on its feature state's frontier."""

    kernel: ConstrainedKernel

    def __init__(
        self, scheduler: StageScheduler, cohort_index: CohortIndex, score_model: ScoreModel
    ) -> None:
        super().__init__(scheduler, cohort_index, score_model)
        self.index = FeatureStateIndex(
            scheduler, self._assign_initial_states(), score_model.standardised_scorer
        )
        self.kernel = ConstrainedKernel(self.index)
        if cohort_index.context.exposure:
            ExposureTables(self.index).register_tables()
            self.kernel.exposure_stages = fill_submitted_exposures, sum_exposures

    @staticmethod
    def is_applicable(score_model: ScoreModel) -> bool:
        return isinstance(score_model.action_space, ConstrainedActionSpace)

    def get_features_at(self, agents: Indexes, positions: Floats) -> pd.DataFrame:
        """Return the features of the first action that reaches each position, or else the last."""
        states, indices = self._get_current_states(agents)
        frontiers = states.frontiers.extract_rows(indices)
        first = frontiers.search_gains(positions - states.scores[indices] - 2 * GAIN_EPSILON)
        action_indices = np.minimum(first, frontiers.last_indices) - frontiers.starts
        action_indices[positions == states.scores[indices]] = 0  # even if that is declined
        return states.get_features(indices, states.get_values_after(indices, action_indices))

    def get_submitted_features(self, agents: Indexes) -> pd.DataFrame:
        states, indices, values = self._get_submission(agents)
        return states.get_features(indices, values)

    def get_feature_changes(self, agents: Indexes) -> FeatureChanges:
        states, indices, after = self._get_submission(agents)
        action_set, initial = states.action_space.action_set, self.index.initial_states
        has_initial_rows = (
            states.base_features is initial.base_features
            and action_set is initial.action_space.action_set
        )
        row_values = (
            initial.values if has_initial_rows else action_set.encode_features(states.base_features)
        )
        before = row_values[states.rows[indices]]
        is_negligible = (
            self.scheduler.read_column(self.kernel.get_gain_column(), agents) <= MIN_MOVE
        )
        after[is_negligible] = states.values[indices[is_negligible]]
        return dict(zip(action_set.names, zip(before.T, after.T, strict=True), strict=True))

    def find_declined(self, agents: Indexes) -> Bools:
        states, indices = self._get_current_states(agents)
        return states.is_declined[indices]

    def get_response_features(self, agent: int, response: dict[str, Column]) -> pd.DataFrame:
        states, indices = self._get_current_states(np.array([agent]))
        action_indices = np.array([int(response["action_index"])])
        return states.get_features(indices, states.get_values_after(indices, action_indices))

    def tabulate_actions(self, agent: int) -> pd.DataFrame:
        states, indices, action_indices, costs = self._find_affordable_actions(agent)
        actions = states.frontiers.starts[indices] + action_indices
        gains, candidate_sds = states.get_gains(actions), self.score_model.candidate_sds
        candidate_gains = zip(
            candidate_sds, gains + states.get_gain_offsets(actions).T, strict=False
        )
        changes = states.get_changes(indices, action_indices)
        columns = {
            "gain": gains * self.score_model.sd,
            **{f"gain_{name}": values * candidate_sds[name] for name, values in candidate_gains},
            "cost": costs,
            "improvement": states.compute_improvement(indices, changes),
        }
        if self.kernel.has_decline_rules():
            columns["declined"] = states.is_declined[indices] & (action_indices == 0)
        features = states.get_features(indices, states.get_values_after(indices, action_indices))
        mutable = features[states.action_space.action_set.names]
        return pd.DataFrame(columns).join(mutable.add_prefix("x_").reset_index(drop=True))

    def list_available_actions(self, agent: int, next_gain: float) -> AvailableActions:
        states, indices, action_indices, costs = self._find_affordable_actions(agent)
        actions = states.frontiers.starts[indices] + action_indices
        gains = states.get_gains(actions)
        offsets = (
            states.score_offsets[indices] + states.get_gain_offsets(actions)
            if states.action_space.has_multiple_scorers
            else 0
        )
        positions = (states.scores[indices] + gains)[:, None] + offsets
        is_declined = states.is_declined[indices] & (action_indices == 0)
        return AvailableActions(gains, costs, positions, is_declined)

    def estimate_max_gains(self) -> tuple[float, float]:
        frontiers = self.index.states.frontiers
        max_gains = frontiers.actions[frontiers.last_indices, GAIN].clip(0)
        return float(np.median(max_gains)), float(max_gains.max())

    def require_all_gains(self) -> None:
        self.index.require_all_gains()

    def project_gain(self, agent: int, gain: float) -> float:
        """Return the gain of the first action that gains at least `gain`, or else of the last."""
        self.index.require_all_gains()
        states, (state,) = self._get_current_states(np.array([agent]))
        gains = states.frontiers.get_frontier(state)[
            : states.frontiers.monotone_lengths[state], GAIN
        ]
        index = min(gains.searchsorted(gain - 1.1 * GAIN_EPSILON) if gain else 0, len(gains) - 1)
        return float(gains[index] + GAIN_EPSILON) if index else 0.0

    def get_action_cost(self, agent: int) -> float:
        return float(self.scheduler.read_column("action_cost", agent))

    def get_moves_to_validate(self) -> Column:
        """Return the latest moves. An action may lose score to suit another scorer, or a rule."""
        move, action_index = map(self.scheduler.get_array, ("move", "action_index"))
        return self.scheduler.backend.xp.where(action_index > 0, abs(move), move)

    def set_features(self, agent: int, features: pd.Series, score: float) -> None:
        self.index.pending_edits[agent] = features
        self.set_score(agent, score)

    def rescore_agents(self, score_model: ScoreModel, parameters: RoundParameters) -> None:
        action_space = _get_action_space(score_model)
        self.index.rescore_states(score_model.standardised_scorer, action_space, parameters.true)

    def estimate_optimality_gap(self, estimated: set[Any]) -> dict[str, Any] | None:
        if (states := self.index.initial_states) in estimated:
            return None
        estimated.add(states)
        return estimate_optimality_gap(states, self.scheduler.parameters)

    def get_state(self) -> dict[str, Any]:
        self.index.sync_states()
        states = self.index.states
        added_rows = states.base_features.iloc[len(self.index.initial_states.base_features) :]
        return {
            "situations": {name: getattr(states, name) for name in STORED_FIELDS},
            "added": added_rows.astype(object).to_dict("records"),
            "scope": states.search_bounds[:3],
            "needs_all_gains": self.index.needs_all_gains,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        initial = self.index.initial_states
        rows = append_rows(initial.base_features, state["added"])
        bounds = SearchBounds(*state["scope"])._replace(noise=self.scheduler.parameters.noise)
        states = replace(initial, base_features=rows, **state["situations"])
        action_space, scorer = (
            _get_action_space(self.score_model),
            self.score_model.standardised_scorer,
        )
        self.index.needs_all_gains = state.get("needs_all_gains", False)
        if not self.index.needs_all_gains:
            bounds = bounds._replace(
                thresholds=list_search_thresholds(action_space, self.scheduler.parameters, scorer)
            )
        self.index.restore_states(states.search_frontiers(action_space, bounds), scorer)
        self.kernel.record_submission()

    def _assign_initial_states(self) -> FeatureStates:
        """Fill `state_index` with one state for each row of the cohort, and return those states."""
        scheduler, cohort = self.scheduler, self.cohort_index.cohort
        action_space = _get_action_space(self.score_model)
        action_space.check_row_count(int(cohort.distinct_sizes.sum()))
        state_index, *_ = map(scheduler.get_writable, ACTION_COLUMNS)
        batches = list(cohort.iter_batches())
        copy_counts = np.concatenate([
            np.ones(len(batch.features), int) if batch.copies is None else batch.copies
            for batch in batches
        ])  # fmt: skip
        is_used = copy_counts > 0
        indices = np.arange(np.count_nonzero(is_used), dtype="i4")
        scheduler.backend.fill_repeated(state_index, indices, copy_counts[is_used])
        self.cohort_index.reorder_column(state_index, scheduler.backend.xp)
        bounds = action_space.round_search_bounds(
            self.cohort_index.context.compute_search_bounds(*scheduler.get_cost_range())
        )
        bounds = bounds._replace(
            thresholds=list_search_thresholds(
                action_space, scheduler.parameters, self.score_model.standardised_scorer
            )
        )
        thresholds = scheduler.parameters.true
        scores = np.concatenate(
            [self.score_model.score_batch(batch, thresholds) for batch in batches]
        )[is_used]

        def build_states() -> FeatureStates:
            rows = pd.concat([batch.features for batch in batches])[is_used]
            groups = np.concatenate(
                [np.full(len(batch.features), batch.group) for batch in batches]
            )
            frontiers = action_space.get_shared_frontiers(cohort, rows, groups[is_used], bounds)
            return FeatureStates(
                action_space, bounds, rows, np.arange(len(rows)), groups[is_used],
                action_space.action_set.encode_features(rows), np.zeros(len(rows)), scores,
                action_space.copy_shared_frontiers(frontiers),
                action_space.compute_score_offsets(rows),
            )  # fmt: skip

        return action_space.state_cache.get_or_compute(
            (action_space, cohort, bounds, scores.tobytes()), build_states
        )

    def _get_current_states(self, agents: Indexes) -> tuple[FeatureStates, Indexes]:
        """Return the states that the next round starts from, and the indices of `agents`."""
        self.index.sync_states()
        return self.index.states, self.scheduler.read_column("state_index", agents)

    def _find_affordable_actions(
        self, agent: int
    ) -> tuple[FeatureStates, Indexes, Indexes, Floats]:
        """Return the states, and each action that `agent` considers at a cost of at most 1.

        An action is given by its state index, its action index and its cost.
        """
        scheduler, agents = self.scheduler, np.array([agent])
        states, (state,) = self._get_current_states(agents)
        weight = scheduler.parameters.linear_cost[scheduler.state.get_groups(agents)[0]]
        costs = (
            weight
            * scheduler.read_column("cost", agent).item()
            * states.frontiers.get_frontier(state)[:, COST]
        )
        mask = costs <= 1
        mask[
            1 : states.frontiers.monotone_lengths[state]
        ] &= not states.action_space.has_multiple_scorers
        return states, np.full(mask.sum(), state), np.flatnonzero(mask), costs[mask]

    def _get_submission(self, agents: Indexes) -> tuple[FeatureStates, Indexes, Floats]:
        """Return the latest round's states, the indices of `agents`, and their submitted values."""
        backend, action_indices = (
            self.scheduler.backend,
            self.scheduler.read_column("action_index", agents),
        )
        states, state_index = self.kernel.submission
        indices = backend.to_host(state_index[backend.xp.asarray(agents)])
        return states, indices, states.get_values_after(indices, action_indices)


def _get_action_space(score_model: ScoreModel) -> ConstrainedActionSpace:
    """Return the action space of `score_model`, which must be a constrained one."""
    assert isinstance(score_model.action_space, ConstrainedActionSpace)
    return score_model.action_space
