"""The stages and tables of actions within feature constraints."""

from functools import partial

import numpy as np

from fairveil.agents.actions.base import ResponseKernel
from fairveil.agents.actions.constrained import best_response, multi_scorer_response
from fairveil.agents.actions.constrained.state_index import FeatureStateIndex
from fairveil.agents.engine.dtypes import Column
from fairveil.agents.engine.rng import RoundKey
from fairveil.agents.engine.stage import Stage
from fairveil.agents.stages.belief_update import compute_evidence, sum_beliefs
from fairveil.agents.stages.decision import count_results, reset_positions
from fairveil.agents.stages.policy import apply_user_policy
from fairveil.agents.state import StateField, declare_columns
from fairveil.agents.versions import cache_on

# An agent's largest gain on any scorer, or `HUGE` if its action passed a decline rule.
EFFECTIVE_GAIN_COLUMNS = declare_columns(effective_gain=StateField("f4", 0, stored_as="headway"))

COUNT_STAGES = (best_response.evaluate_actions, count_results, best_response.mark_uncertain_states)
USER_POLICY_STAGES = (
    best_response.fill_max_gains,
    apply_user_policy,
    best_response.project_onto_frontiers,
)
SUM_BELIEFS_BY_EFFECTIVE_GAIN = sum_beliefs.bind_sources(move="effective_gain")
# The stages that write `effective_gain`, by `has_multiple_scorers` and `has_decline_rules`.
EFFECTIVE_GAIN_STAGES: dict[tuple[bool, bool], tuple[Stage, ...]] = {
    (False, False): (),
    (False, True): (best_response.mark_rule_passing_actions.bind_sources(gain="move"),),
    (True, False): (multi_scorer_response.compute_max_scorer_gains,),
    (True, True): (
        multi_scorer_response.compute_max_scorer_gains,
        best_response.mark_rule_passing_actions.bind_sources(gain="effective_gain"),
    ),
}


class ConstrainedKernel(ResponseKernel):
    """The kernel for agents that select an action from the frontier of their feature state.

    `submission` holds the states and the `state_index` column that `action_index` refers to. They
    outlast carry-over and turnover, so that the submitted features can still be reconstructed.
    """

    idle_stages = (reset_positions, best_response.reset_actions)
    decline_stage = best_response.decline_null_actions

    def __init__(self, index: FeatureStateIndex) -> None:
        super().__init__(index.scheduler)
        self.index = index
        self.record_submission()
        state_tables = ("frontiers", "actions", "gain_offsets", "score_offsets")
        self.scheduler.register_tables(
            ("states", "cost"),
            **{name: partial(self._get_state_table, name) for name in state_tables},
            pruned_starts=partial(self._get_pruned_table, 0),
            pruned_actions=partial(self._get_pruned_table, 1),
            recourse_cost_bounds=self._get_recourse_cost_bounds,
            uncertain_states=self._get_uncertain_states,
        )

    def record_submission(self) -> None:
        """Record that `action_index` refers to the current states."""
        self.submission = self.index.states, self.scheduler.state.arrays["state_index"]

    def synchronise(self) -> None:
        self.index.sync_states()

    def is_bounded(self) -> bool:
        return True

    def has_decline_rules(self) -> bool:
        return bool(self.index.states.action_space.action_set.decline_rules)

    def has_multiple_scorers(self) -> bool:
        return self.index.states.action_space.has_multiple_scorers

    def list_response_stages(self) -> tuple[Stage, ...]:
        stages = self.list_policy_stages()
        if self.has_multiple_scorers():
            scoring_stages = (multi_scorer_response.fill_candidate_scores,) if stages else ()
            return *scoring_stages, *stages, multi_scorer_response.select_multi_scorer_actions
        user_stages = USER_POLICY_STAGES if self.scheduler.parameters.policy else ()
        return *stages, best_response.select_actions, *user_stages

    def ensure_position_actions(self) -> None:
        self.index.sync_states()
        self.versions.get_cached(
            "covered", ("position on host",), self.index.ensure_position_actions
        )

    def project_positions(self) -> None:
        self.ensure_position_actions()
        self.record_submission()
        self._enqueue_projection()

    def enqueue_count(self) -> None:
        extra_stages = EFFECTIVE_GAIN_STAGES[self.has_multiple_scorers(), self.has_decline_rules()]
        self.scheduler.enqueue_if_stale(*COUNT_STAGES, *extra_stages)
        self.scheduler.after_launch = self._recount_uncertain_states

    def list_evidence_stages(self) -> tuple[Stage, ...]:
        if self.has_multiple_scorers():
            return multi_scorer_response.fill_candidate_positions, compute_evidence
        return (compute_evidence,)

    def get_belief_sum_stage(self) -> Stage:
        return sum_beliefs if self.get_gain_column() == "move" else SUM_BELIEFS_BY_EFFECTIVE_GAIN

    def get_gain_column(self) -> str:
        """Return the name of the column that exceeds `MIN_MOVE` for the agents that moved."""
        has_effective_gain = self.has_multiple_scorers() or self.has_decline_rules()
        return "effective_gain" if has_effective_gain else "move"

    def carry_over(self, key: RoundKey) -> None:
        self.index.carry_over(key)

    def prepare_turnover(self) -> None:
        if self.index.states is not self.index.initial_states:
            self.index.sync_states()
            state_index = self.scheduler.get_array("state_index")
            self.scheduler.replace_column("state_index", state_index.copy())

    def get_candidate_positions(self) -> Column:
        scheduler, (states, state_index) = self.scheduler, self.submission
        position = scheduler.get_array("position")
        if not states.action_space.has_multiple_scorers:
            return position
        state_indices = scheduler.backend.to_host(state_index)
        actions = states.frontiers.starts[state_indices] + scheduler.read_column("action_index")
        offsets = states.score_offsets[state_indices] + states.get_gain_offsets(actions)
        return position + scheduler.backend.xp.asarray(offsets.T, "f4")

    @cache_on("position on host", "frontiers")
    def _enqueue_projection(self) -> None:
        """Enqueue the projection of every position onto its frontier."""
        self.scheduler.enqueue(best_response.project_onto_frontiers)

    def _recount_uncertain_states(self) -> None:
        """Solve for the exact cost of recourse where the count marked it, and count again."""
        scheduler, xp = self.scheduler, self.scheduler.backend.xp
        if xp.count_nonzero(is_uncertain := self._get_uncertain_states()):
            states, thresholds = self.index.states, scheduler.parameters.final_thresholds
            bounds = states.get_recourse_cost_bounds(thresholds)
            indices = np.flatnonzero(scheduler.backend.to_host(is_uncertain))
            states.refine_recourse_costs(bounds, indices, thresholds)
            self._get_recourse_cost_bounds()[:] = xp.asarray(bounds.ravel(), "f4")
            is_uncertain[:] = 0
            scheduler.launch_stages(COUNT_STAGES)

    def _get_state_table(self, name: str) -> Column:
        """Return the states' table `name` on the device."""
        return self._get_state_tables()[name]

    @cache_on("states")
    def _get_state_tables(self) -> dict[str, Column]:
        """Return the tables that depend only on the states, on the device."""
        tables = self.index.states.kernel_tables
        return {name: self.scheduler.backend.xp.asarray(table) for name, table in tables.items()}

    def _get_pruned_table(self, index: int) -> Column:
        """Return the pruned frontiers' row offsets (0) or rows (1), on the device."""
        return self._get_pruned_tables()[index]

    @cache_on("states", "parameters", "cost")
    def _get_pruned_tables(self) -> list[Column]:
        """Return the pruned frontiers as flat arrays on the device."""
        pruned = self.index.states.get_pruned_frontiers(self.index.build_pruning_parameters())
        return [self.scheduler.backend.xp.asarray(array.ravel()) for array in pruned]

    @cache_on("states", "parameters")
    def _get_recourse_cost_bounds(self) -> Column:
        """Return each state's lower and upper bound on the cost of reaching its threshold."""
        states, parameters = self.index.states, self.scheduler.parameters
        if parameters.expected_counts:  # training tries many thresholds, and needs no burden
            return self.scheduler.backend.xp.zeros(2 * len(states.rows), "f4")
        bounds = states.get_recourse_cost_bounds(parameters.final_thresholds)
        return self.scheduler.backend.xp.asarray(bounds.ravel(), "f4")

    @cache_on("states")
    def _get_uncertain_states(self) -> Column:
        """Return the buffer that `mark_uncertain_states` writes to."""
        return self.scheduler.backend.xp.zeros(len(self.index.states.rows), "u1")
