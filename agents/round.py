"""The steps of a round (PFA Algorithm 1), each of which enqueues some stages."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property

from fairveil.agents.actions.base import ResponseKernel
from fairveil.agents.engine.dtypes import Column
from fairveil.agents.engine.rng import RoundKey
from fairveil.agents.engine.stage import Stage
from fairveil.agents.network import Network
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.stages import belief_update, decision, decline, dynamics, social_learning
from fairveil.agents.stages.capacity import evaluate_shift, solve_clearing_shift
from fairveil.agents.state import FIELDS
from fairveil.agents.statistics import Statistics
from fairveil.agents.versions import cache_on


class RoundRunner:
    """Rounds for the agents of `kernel`'s scheduler. `build_network` is called on first use.

    Rounds are fastest when each group is ordered by score, because the agents of a tile then scan
    few spline segments. Any order gives the right result.
    """

    def __init__(self, kernel: ResponseKernel, build_network: Callable[[], Network]) -> None:
        self.kernel, self.scheduler, self.versions = kernel, kernel.scheduler, kernel.versions
        self.threshold_shift = 0.0  # the sum of the capacity's shifts in earlier rounds
        self._unshifted_parameters, self._build_network = self.scheduler.parameters, build_network
        # For each column of initial values: its version and its source's, when they were equal.
        self._initial_versions: dict[str, tuple[int, ...]] = {}
        self.scheduler.register_tables(
            (),
            trial_shift=self._get_trial_shift,
            pooled_evidence=self._get_pooled_evidence,
            published_evidence=self._get_published_evidence,
            neighbour_starts=self._get_neighbour_starts,
            neighbours=self._get_neighbours,
        )
        if self.scheduler.parameters.outcomes:
            self.scheduler.get_writable("score_change")

    @cached_property
    def network(self) -> Network:
        """The neighbours whose evidence each agent reads."""
        return self._build_network()

    def set_parameters(self, parameters: RoundParameters) -> None:
        """Use `parameters` from now on, with `threshold_shift` added to their thresholds."""
        self._unshifted_parameters = parameters
        self.scheduler.parameters = parameters.shift_thresholds(self.threshold_shift)

    def run_initial_round(self) -> Statistics:
        """Run round 0, in which nobody moves and the thresholds are hard."""
        scheduler, parameters = self.scheduler, self.scheduler.parameters
        self.kernel.synchronise()
        scheduler.parameters = replace(parameters, noise=0, random_acceptance=0, outcomes=None)
        scheduler.enqueue(*self.kernel.idle_stages)
        self.decide()
        statistics = self.finish_round()
        scheduler.parameters = parameters
        return statistics

    def run_round(self, key: RoundKey) -> Statistics:
        """Run every step of a round up to `finish_round`."""
        self.start_round(key)
        self.respond()
        self.mark_declined()
        self.apply_capacity()
        self.decide()
        self.learn()
        self.carry_over()
        return self.finish_round()

    def start_round(self, key: RoundKey) -> None:
        """Start a round whose draws use `key`. Unless `respond` comes next, nobody has moved."""
        self.scheduler.flush()
        self.kernel.synchronise()
        self.scheduler.key, self.scheduler.fallback_stages = key, self.kernel.idle_stages

    def respond(self) -> None:
        """Move each agent to its best response, which is reused if none of its inputs changed."""
        self.scheduler.fallback_stages = ()
        self.kernel.synchronise()
        self.scheduler.enqueue_if_stale(*self.kernel.list_response_stages())

    def preview_response(self, agent: int) -> dict[str, Column]:
        """Return the values that `respond` would write for `agent`, by column."""
        self.kernel.synchronise()
        return self.scheduler.evaluate_stages(self.kernel.list_response_stages(), agent)

    def mark_declined(self) -> None:
        """Update the column `declined` for the current positions, if there are decline rules."""
        if self.kernel.has_decline_rules():
            self.scheduler.enqueue()  # any fallback stages change the positions
            self.kernel.ensure_position_actions()
            self.scheduler.enqueue_if_stale(self.kernel.decline_stage)

    def finalise_applications(self) -> None:
        """Make all positions feasible, and apply the decline rules to them."""
        self.kernel.project_positions()
        self.mark_declined()

    def apply_capacity(self) -> None:
        """Shift the thresholds so that the submitted positions fill any capacity on average.

        If the decline rules leave fewer applications than the capacity, all of those pass.
        """
        scheduler, parameters = self.scheduler, self.scheduler.parameters
        if not parameters.capacity:
            return

        def evaluate_share(shift: float) -> tuple[float, float]:
            self._get_trial_shift()[:] = shift
            scheduler.enqueue(evaluate_shift)
            totals, size = scheduler.collect_statistics().sum_groups(), scheduler.state.size
            return float(totals["passing_sum"] / size), float(totals["slope_sum"] / size)

        overturned, eligible_share = parameters.random_acceptance, 1.0
        if self.kernel.has_decline_rules():
            declined_count = scheduler.backend.xp.count_nonzero(scheduler.get_array("declined"))
            eligible_share -= int(declined_count) / scheduler.state.size
        target_share = (parameters.capacity - overturned * eligible_share) / (1 - overturned)
        shift, tie_probability = solve_clearing_shift(
            evaluate_share, min(target_share, eligible_share)
        )
        scheduler.parameters = replace(
            parameters, capacity_shift=shift, tie_probability=tie_probability
        )

    def decide(self) -> None:
        """Draw the decisions, and count them."""
        self.finalise_applications()
        self.scheduler.enqueue(decision.draw_decisions)
        if self.kernel.has_decline_rules():
            self.scheduler.enqueue(decline.reject_declined)
        self._enqueue_count()

    def count_results(self) -> None:
        """Count the decisions, unless nothing has changed since `decide` counted them."""
        self.finalise_applications()
        self._enqueue_count()

    def learn(self) -> None:
        """Update each agent's beliefs from its own decision, its group's or its neighbours'."""
        scheduler, parameters = self.scheduler, self.scheduler.parameters
        if not parameters.updates_beliefs:
            return
        evidence_stages = self.kernel.list_evidence_stages()
        if self.kernel.has_decline_rules():
            evidence_stages += (decline.clear_declined_evidence,)
        if parameters.shared:
            scheduler.enqueue(*evidence_stages, belief_update.sum_evidence)
            sums = scheduler.collect_statistics()["evidence_sum"]
            # The sums can be too large for float32 to resolve their differences, so subtract first.
            relative = sums - sums.max(axis=1)[:, None]
            self._get_pooled_evidence()[:] = scheduler.backend.xp.asarray(relative)
            evidence_stages = (belief_update.broadcast_evidence,)
        elif parameters.trust:
            scheduler.enqueue(*evidence_stages, social_learning.publish_evidence)
            scheduler.flush()  # every agent has to publish before any agent reads
            evidence_stages = (
                social_learning.sum_neighbour_evidence,
                social_learning.combine_evidence,
            )
        scheduler.enqueue(
            *evidence_stages,
            belief_update.apply_user_update
            if parameters.update
            else belief_update.reweight_beliefs,
            belief_update.normalise_beliefs,
            *[belief_update.apply_forgetting] * (parameters.forgetting > 0),
        )

    def carry_over(self) -> None:
        """Keep the share `carryover` of each action as the start of the next round."""
        if self.scheduler.parameters.carryover:
            self.kernel.carry_over(self.scheduler.key)

    def finish_round(self) -> Statistics:
        """Run all queued stages, and return the round's statistics."""
        scheduler = self.scheduler
        scheduler.enqueue(self.kernel.get_belief_sum_stage())
        if "score_change" in scheduler.state.arrays:
            scheduler.enqueue(dynamics.sum_score_changes)
        return scheduler.collect_statistics()

    def save_initial_state(self) -> None:
        """Store the current state as the one that newcomers start from, if there is turnover."""
        scheduler = self.scheduler
        if not any(scheduler.parameters.turnover):
            return
        self.kernel.synchronise()
        scheduler.get_writable("newcomer")
        for name, field in FIELDS.items():
            if (source := field.initial_of) and source in scheduler.state.arrays:
                scheduler.get_writable(name)[...] = scheduler.get_array(source)
                self._initial_versions[name] = self.versions.get_snapshot(name, source)

    def apply_dynamics(self) -> None:
        """Apply what follows a recorded round: outcomes, turnover and the capacity's shift."""
        scheduler, parameters = self.scheduler, self.scheduler.parameters
        if has_turnover := any(parameters.turnover):
            self.kernel.prepare_turnover()
        if parameters.outcomes:
            scheduler.enqueue(dynamics.apply_delayed_impact)
        if has_turnover:
            scheduler.enqueue(dynamics.draw_turnover)
            for name, snapshot in self._initial_versions.items():
                # Skipping an unchanged column lets the next round reuse the best responses.
                if self.versions.get_snapshot(name, str(FIELDS[name].initial_of)) != snapshot:
                    scheduler.enqueue(_get_reset_stage(name))
            if "score_change" in scheduler.state.arrays:
                scheduler.enqueue(dynamics.clear_score_changes)
        scheduler.flush()
        if parameters.capacity:
            self.threshold_shift += parameters.capacity_shift
            self.set_parameters(self._unshifted_parameters)

    def _enqueue_count(self) -> None:
        """Enqueue the stages that count the decisions, and that sum any exposures."""
        self.kernel.enqueue_count()
        if stages := self.kernel.exposure_stages:
            self.scheduler.enqueue_if_stale(*stages)

    @cache_on()
    def _get_trial_shift(self) -> Column:
        """Return the one-element buffer that `evaluate_shift` reads."""
        return self.scheduler.backend.xp.zeros(1, "f4")

    @cache_on("candidates")
    def _get_pooled_evidence(self) -> Column:
        """Return the buffer of each group's log-likelihoods, as group × candidate."""
        state = self.scheduler.state
        return state.backend.xp.zeros((len(state.group_sizes), state.candidate_count), "f4")

    @cache_on("candidates")
    def _get_published_evidence(self) -> Column:
        """Return the buffer in which agents publish their log-likelihoods."""
        state = self.scheduler.state
        width = social_learning.compute_evidence_width(state.candidate_count)
        return state.backend.xp.zeros(state.size * width, "f4")

    @cache_on()
    def _get_neighbour_starts(self) -> Column:
        """Return the network's row offsets on the device."""
        return self.scheduler.backend.xp.asarray(self.network.starts)

    @cache_on()
    def _get_neighbours(self) -> Column:
        """Return the network's column indices on the device."""
        return self.scheduler.backend.xp.asarray(self.network.neighbours)


@cache
def _get_reset_stage(initial_name: str) -> Stage:
    """Return the stage that gives newcomers their values from the column `initial_name`."""
    field = FIELDS[initial_name]
    stage = dynamics.reset_candidate_column if field.per_candidate else dynamics.reset_column
    return stage.bind_sources(initial=initial_name, current=str(field.initial_of))
