"""The assignment of agents to feature states."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fairveil.agents.actions.constrained.action_space import ConstrainedActionSpace
from fairveil.agents.actions.constrained.feature_states import GAIN_EPSILON, FeatureStates
from fairveil.agents.actions.constrained.frontier import GAIN
from fairveil.agents.actions.constrained.pruning import PruningParameters
from fairveil.agents.engine.rng import RoundKey, draw_uniform
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.precision import cast_scores
from fairveil.agents.recourse.batching import find_unique_rows
from fairveil.agents.recourse.multi_scorer import StandardisedScorer
from fairveil.agents.scheduler import StageScheduler
from fairveil.agents.state import StateField, declare_columns
from fairveil.agents.versions import cache_on
from fairveil.mechanisms.typing import Floats, Indexes

CARRY_OVER_SALT = 0x9E3779B9  # makes the draws for keeping an action independent of the decisions'

ACTION_COLUMNS = declare_columns(
    state_index=StateField("i4", 0, stored_as="seat"),
    action_index=StateField("u2", 0, stored_as="choice"),  # in the latest round
    action_cost=StateField("f4", 0, stored_as="paid"),  # in the latest round
)
declare_columns(
    initial_state_index=StateField("i4", 0, stored_as="first_seat", initial_of="state_index")
)


class FeatureStateIndex:
    """The agents' current feature states, kept consistent with their scores and cost weights.

    Copies of a table row start in one state. A retained action, an edit or a changed score leads to
    a new one. The version "states" changes with `states`, and "frontiers" when all are searched
    again.
    """

    def __init__(
        self, scheduler: StageScheduler, states: FeatureStates, scorer: StandardisedScorer
    ) -> None:
        self.scheduler, self.versions = scheduler, scheduler.versions
        self.initial_states = self.states = states
        self.pending_edits: dict[int, pd.Series] = {}  # features that have no state yet, by agent
        self._scorer = scorer
        self.needs_all_gains = False  # whether user code has chosen a gain

    @cache_on("score", "parameters", "cost", "gains")
    def sync_states(self) -> None:
        """Assign states to edited agents, and widen the frontiers' `search_bounds` if needed."""
        self._sync_scores()
        self._sync_search_bounds()

    def require_all_gains(self) -> None:
        """Extend frontiers that hold only the best responses, so that any gain can be chosen."""
        if self.states.search_bounds.thresholds:
            self.needs_all_gains = True
            self.versions.mark_changed("gains")
            self.sync_states()

    def ensure_position_actions(self) -> None:
        """Call `require_all_gains` if user code has set a position that is no best response."""
        if not self.states.search_bounds.thresholds:
            return
        position, score, state_index, action_index = map(
            self.scheduler.read_column, ("position", "score", "state_index", "action_index")
        )
        frontiers = self.states.frontiers
        actions = frontiers.starts[state_index] + action_index
        gains = frontiers.actions[actions.clip(max=len(frontiers.actions) - 1), GAIN]
        if ((position != score) & (np.abs(position - score - gains) > 1e-5)).any():
            self.require_all_gains()

    def set_states(self, states: FeatureStates) -> None:
        """Replace `states`, and invalidate the kernel's tables."""
        self.scheduler.flush()
        self.states = states
        self.versions.mark_changed("states")

    def carry_over(self, key: RoundKey) -> None:
        """Keep a share of each continuous change, and with that probability all discrete ones."""
        scheduler, xp = self.scheduler, self.scheduler.backend.xp
        share = scheduler.parameters.carryover
        self.sync_states()
        movers = scheduler.backend.to_host(xp.flatnonzero(scheduler.get_array("action_index")))
        salted_key = np.array(key, "u4") ^ np.uint32(CARRY_OVER_SALT)
        keeps_discrete, states = draw_uniform(movers.astype("u4"), *salted_key) < share, self.states
        action_set = states.action_space.action_set
        if action_set.discrete.all():
            movers, keeps_discrete = movers[keeps_discrete], keeps_discrete[keeps_discrete]
        if not len(movers):
            return
        state_indices, action_indices = (
            scheduler.read_column(name, movers).astype(np.intp)
            for name in ("state_index", "action_index")
        )
        outcome_keys = (state_indices << 17) + 2 * action_indices + keeps_discrete
        _, first, inverse = np.unique(outcome_keys, return_index=True, return_inverse=True)
        sources = state_indices[first]
        retained_shares = np.where(action_set.discrete, keeps_discrete[first, None], share)
        changes = states.get_changes(sources, action_indices[first]) * retained_shares
        values = action_set.apply_action(states.values[sources], changes)
        improvements = states.compute_improvement(sources, changes).astype("f4")
        scheduler.get_writable("qualification")[xp.asarray(movers)] += xp.asarray(
            improvements[inverse]
        )
        new_states = replace(states.select_states(sources), values=values)
        self._assign_states(
            movers, inverse, self._score_states(new_states, scheduler.parameters.true)
        )

    def rescore_states(
        self, scorer: StandardisedScorer, action_space: ConstrainedActionSpace, thresholds: Floats
    ) -> None:
        """Give every state and agent its score on `scorer`, whose true thresholds are given."""
        self.sync_states()
        scheduler, self._scorer = self.scheduler, scorer
        states = replace(self.states, action_space=action_space, offsets=0 * self.states.offsets)
        self.set_states(self._score_states(states, thresholds))
        scores, arrays = scheduler.backend.xp.asarray(self.states.scores), scheduler.state.arrays
        score_changes = arrays.get("score_change", 0)
        scheduler.get_writable("score")[:] = scores[arrays["state_index"]] + score_changes
        if "initial_state_index" in arrays:
            scheduler.get_writable("initial_score")[:] = scores[arrays["initial_state_index"]]

    def restore_states(self, states: FeatureStates, scorer: StandardisedScorer) -> None:
        """Adopt stored `states`, whose scores are on `scorer`."""
        self._scorer = scorer
        self.set_states(states)

    def build_pruning_parameters(self) -> PruningParameters:
        """Return what the pruned frontiers depend on, under the current parameters and costs."""
        parameters = self.scheduler.parameters
        min_factor, max_factor = self.scheduler.get_cost_range()
        weights = parameters.linear_cost / (1 - parameters.random_acceptance)
        return PruningParameters(
            parameters.candidate_thresholds,
            float(np.float32(parameters.inverse_noise)),
            min_factor * weights,
            max_factor * weights,
        )

    @cache_on("score")
    def _sync_scores(self) -> None:
        """Assign a new state to each agent that was edited, or whose score is not its state's."""
        scheduler, xp = self.scheduler, self.scheduler.backend.xp
        state_scores = xp.asarray(self.states.scores)[scheduler.get_array("state_index")]
        differs = scheduler.get_array("score") != state_scores
        edited_agents = np.array(sorted(self.pending_edits), np.intp)
        differs[xp.asarray(edited_agents)] = True
        if not len(agents := scheduler.backend.to_host(xp.flatnonzero(differs))):
            return
        state_indices = scheduler.read_column("state_index", agents)
        scores = scheduler.read_column("score", agents)
        # Agents with the same state and score share a new state, unless they were edited.
        keys = state_indices.astype("i8") << 32 | scores.view("u4")
        keys[edited := agents.searchsorted(edited_agents)] = -1 - edited_agents
        first, inverse = find_unique_rows(keys[:, None])
        states, scores = self.states.select_states(state_indices[first]), scores[first]
        offsets = states.offsets + (scores - states.scores.astype("f8"))
        states = replace(states, offsets=offsets, scores=scores)
        if len(edited):
            states = self._apply_edits(states, inverse[edited])
        self._assign_states(agents, inverse, states)
        if (
            np.abs(states.offsets).max() > GAIN_EPSILON / 2
        ):  # the thresholds are for unshifted scores
            self.needs_all_gains = True
            self.versions.mark_changed("gains")

    @cache_on("parameters", "cost", "gains")
    def _sync_search_bounds(self) -> None:
        """Search all frontiers again if they do not serve a cost weight or a threshold."""
        states, weights = self.states, self.scheduler.parameters.linear_cost
        min_factor, max_factor = self.scheduler.get_cost_range()
        bounds = states.search_bounds.expand_to(
            weights.min() * min_factor, weights.max() * max_factor
        )
        thresholds = list_search_thresholds(
            states.action_space, self.scheduler.parameters, self._scorer
        )
        bounds = bounds._replace(thresholds=None if self.needs_all_gains else thresholds)
        if bounds != states.search_bounds:
            self.set_states(states.search_frontiers(states.action_space, bounds))
            self.versions.mark_changed("frontiers")

    def _apply_edits(self, states: FeatureStates, indices: Indexes) -> FeatureStates:
        """Return `states` with the pending edits, in order of agent, applied at `indices`."""
        edits = [self.pending_edits.pop(agent) for agent in sorted(self.pending_edits)]
        rows = append_rows(states.base_features, edits)
        features = rows.iloc[-len(indices) :]
        states.rows[indices] = np.arange(len(states.base_features), len(rows))
        states.values[indices] = states.action_space.action_set.encode_features(features)
        states.offsets[indices] = states.scores[indices] - self._scorer.compute_z_scores(features)
        return replace(states, base_features=rows).search_frontiers(
            states.action_space, states.search_bounds
        )

    def _score_states(self, states: FeatureStates, thresholds: Floats) -> FeatureStates:
        """Return `states` with the scores and frontiers that their features give."""
        features = states.get_features(np.arange(len(states.rows)))
        scores = self._scorer.compute_z_scores(features) + states.offsets
        states = replace(states, scores=cast_scores(scores, thresholds[states.groups]))
        return states.search_frontiers(states.action_space, states.search_bounds, features)

    def _assign_states(self, agents: Indexes, indices: Indexes, new_states: FeatureStates) -> None:
        """Move `agents` to `new_states[indices]`, and drop unused states once most are unused."""
        scheduler, xp, old_states = self.scheduler, self.scheduler.backend.xp, self.states
        # A copy, because the kernel keeps the latest round's indices into the old states.
        state_index = scheduler.get_array("state_index").copy()
        state_index[xp.asarray(agents)] = xp.asarray(len(old_states.rows) + indices)
        scheduler.get_writable("score")[xp.asarray(agents)] = xp.asarray(new_states.scores[indices])
        states, thresholds = (
            old_states.concatenate_states(new_states),
            scheduler.parameters.final_thresholds,
        )
        cost_bounds = np.concatenate(
            [
                old_states.get_recourse_cost_bounds(thresholds),
                new_states.get_recourse_cost_bounds(thresholds),
            ]
        )
        is_used = xp.zeros(len(cost_bounds), bool)
        is_used[state_index] = True
        # The states of newcomers come first and are all kept, so their indices never change.
        if (initial := scheduler.state.arrays.get("initial_state_index")) is not None:
            is_used[: int(initial.max()) + 1] = True
        pruning, pruned = self.build_pruning_parameters(), None
        if not states.action_space.has_multiple_scorers:
            pruned = old_states.get_pruned_frontiers(pruning).append_states(
                new_states.get_pruned_frontiers(pruning)
            )
        if 2 * int(is_used.sum()) < len(is_used):
            state_index = (is_used.cumsum(dtype="i4") - 1)[state_index]
            mask = scheduler.backend.to_host(is_used)
            states, cost_bounds = states.extract_states(np.flatnonzero(mask)), cost_bounds[mask]
            pruned = pruned and pruned.select_states(mask)
        states.cache.get_or_compute(thresholds.tobytes(), lambda: cost_bounds)
        states.cache.get_or_compute(pruning.cache_key, lambda: pruned)
        scheduler.replace_column("state_index", state_index)
        self.set_states(states)


def list_search_thresholds(
    action_space: ConstrainedActionSpace, parameters: RoundParameters, scorer: StandardisedScorer
) -> tuple[tuple[float, ...], ...] | None:
    """Return `SearchBounds.thresholds`, which is None if agents may aim at any other score."""
    if (
        not action_space.uses_thresholds
        or parameters.capacity
        or parameters.outcomes
        or parameters.policy
    ):
        return None
    thresholds = np.vstack(
        [parameters.true, parameters.believed, *parameters.list_all_thresholds()]
    )
    return tuple(
        tuple(np.unique(scorer.mean + scorer.sd * group).tolist()) for group in thresholds.T
    )


def append_rows(frame: pd.DataFrame, rows: list[Any]) -> pd.DataFrame:
    """Return `frame` with `rows`, which are mappings or Series, appended in its dtypes."""
    return pd.concat([frame, pd.DataFrame(rows).astype(frame.dtypes)]) if rows else frame
