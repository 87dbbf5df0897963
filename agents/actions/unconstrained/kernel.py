"""The stages and tables of unconstrained actions."""

from fairveil.agents.actions.base import ResponseKernel
from fairveil.agents.actions.cost_coefficients import compute_gain_cost
from fairveil.agents.actions.unconstrained.best_response import fill_max_gains, maximise_utility
from fairveil.agents.actions.unconstrained.splines import build_spline_table
from fairveil.agents.engine.dtypes import HUGE, ONE, ROW, ZERO, Column, u32
from fairveil.agents.engine.primitives import lanes, maximum
from fairveil.agents.engine.rng import RoundKey
from fairveil.agents.engine.stage import Input, Output, Parameter, Stage, declare_stage
from fairveil.agents.scheduler import StageScheduler
from fairveil.agents.stages.decision import (
    COST_ROW,
    QUALIFICATION_ROW,
    RECOURSE_COST_ROW,
    count_results,
)
from fairveil.agents.stages.policy import apply_user_policy
from fairveil.agents.state import StateField, declare_columns
from fairveil.agents.versions import cache_on

# Whether a decline rule rejects the agent's current features, which no move along the line changes.
ELIGIBILITY_COLUMNS = declare_columns(ineligible=StateField("bool", 0))


@declare_stage
def evaluate_moves(
    count: int,
    scratch: Column,
    score: Input,
    qualification: Input,
    cost: Input,
    position: Input,
    true_threshold: Parameter,
    capacity_shift: Parameter,
    improvement: Parameter,
    quadratic_cost: Parameter,
    linear_cost: Parameter,
    max_gain: Parameter,
) -> None:
    """Fill the scratch rows that `count_results` reads."""
    threshold = true_threshold + capacity_shift
    immobile_cost = ZERO if max_gain > ZERO else HUGE
    for i in lanes(count):
        gain = position[i] - score[i]
        shortfall = maximum(threshold - score[i], ZERO)
        recourse_cost = cost[i] * compute_gain_cost(shortfall, quadratic_cost, linear_cost)
        scratch[COST_ROW * ROW + i] = cost[i] * compute_gain_cost(gain, quadratic_cost, linear_cost)
        scratch[QUALIFICATION_ROW * ROW + i] = qualification[i] + improvement * gain
        scratch[RECOURSE_COST_ROW * ROW + i] = recourse_cost + (
            immobile_cost if shortfall > ZERO else ZERO
        )


@declare_stage
def retain_moves(
    count: int,
    position: Input,
    move: Input,
    score: Output,
    qualification: Output,
    carryover: Parameter,
    improvement: Parameter,
) -> None:
    """Add the share `carryover` of each move to the next round's score and qualification."""
    for i in lanes(count):
        # Subtracting from the position keeps it exactly when `carryover` is 1.
        score[i] = position[i] - (ONE - carryover) * move[i]
        qualification[i] += improvement * carryover * move[i]


@declare_stage
def reset_ineligible_positions(
    count: int, ineligible: Input, score: Input, position: Output
) -> None:
    """Cancel the moves of the agents that are declined at any position."""
    for i in lanes(count):
        start = score[i]
        target = position[i]
        position[i] = start if ineligible[i] > 0 else target


@declare_stage
def decline_ineligible(count: int, ineligible: Input, declined: Output) -> None:
    """Decline the application of every ineligible agent."""
    for i in lanes(count):
        declined[i] = u32(ineligible[i] > 0)


@declare_stage
def remove_declined_recourse(count: int, scratch: Column, declined: Input) -> None:
    """Set a declined agent's cost of recourse to that of an agent that cannot move."""
    for i in lanes(count):
        recourse_cost = scratch[RECOURSE_COST_ROW * ROW + i]
        scratch[RECOURSE_COST_ROW * ROW + i] = HUGE if declined[i] > 0 else recourse_cost


class UnconstrainedKernel(ResponseKernel):
    """The kernel for agents that can gain any score, at a cost that depends on the gain alone."""

    decline_stage = decline_ineligible

    def __init__(self, scheduler: StageScheduler) -> None:
        super().__init__(scheduler)
        scheduler.register_tables(
            ("cost",), splines=self._get_splines, segment_count=self._get_segment_count
        )

    def has_decline_rules(self) -> bool:
        return "ineligible" in self.scheduler.state.arrays

    def list_response_stages(self) -> tuple[Stage, ...]:
        user_stages = (
            (fill_max_gains, apply_user_policy) if self.scheduler.parameters.policy else ()
        )
        rule_stages = (reset_ineligible_positions,) * self.has_decline_rules()
        return *self.list_policy_stages(), maximise_utility, *user_stages, *rule_stages

    def enqueue_count(self) -> None:
        rule_stages = (remove_declined_recourse,) * self.has_decline_rules()
        self.scheduler.enqueue_if_stale(evaluate_moves, *rule_stages, count_results)

    def carry_over(self, key: RoundKey) -> None:
        self.scheduler.enqueue(retain_moves)

    @cache_on("parameters", "cost")
    def _get_splines(self) -> Column:
        """Return the acceptance splines, which extend as far as the cheapest agent can move."""
        parameters = self.scheduler.parameters
        if (splines := parameters.splines) is None:
            coefficients = parameters.cost_coefficients.scale_by(self.scheduler.get_cost_range()[0])
            thresholds = parameters.candidate_thresholds.T.astype("f8")
            splines = build_spline_table(thresholds, parameters.noise, coefficients)
        return self.scheduler.backend.xp.asarray(splines)

    def _get_segment_count(self) -> int:
        """Return the number of spline segments of each group."""
        return self._get_splines().shape[1]
