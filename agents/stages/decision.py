"""Stages that draw the decisions, and count a round's results."""

from fairveil.agents.engine.dtypes import HUGE, ONE, ROW, ZERO, Column, Real, f32, u32
from fairveil.agents.engine.odds import compute_final_log_odds, compute_probability
from fairveil.agents.engine.primitives import accumulate, at, lanes, minimum, reduce_sum
from fairveil.agents.engine.rng import draw_uniform
from fairveil.agents.engine.stage import Constant, Input, Output, Parameter, Sum, declare_stage

MIN_MOVE = f32(0.01)  # in sd: an agent that gains less does not count as having moved

# The scratch rows that an action model fills for `count_results`: the cost of the agent's action,
# its qualification after it, and its cost of reaching the true threshold.
COST_ROW, QUALIFICATION_ROW, RECOURSE_COST_ROW, ACCEPTANCE_ROW = range(4)


def fill_acceptance_probabilities(
    count: int,
    position: Column,
    threshold: Real,
    shift: Real,
    tie_log_odds: Real,
    inverse_noise: Real,
    random_acceptance: Real,
    probabilities: Column,
) -> None:
    """Write each agent's probability of acceptance under the true mechanism."""
    for i in lanes(count):
        passes = compute_probability(
            compute_final_log_odds(position[i], threshold, shift, tie_log_odds, inverse_noise)
        )
        probabilities[i] = passes + random_acceptance * (ONE - passes)


@declare_stage
def reset_positions(count: int, score: Input, position: Output) -> None:
    """Set each agent's position to its score, as if it did not move."""
    for i in lanes(count):
        position[i] = score[i]


@declare_stage
def draw_decisions(
    count: int,
    first_agent: int,
    low_key: int,
    high_key: int,
    scratch: Column,
    position: Input,
    accepted: Output,
    true_threshold: Parameter,
    capacity_shift: Parameter,
    tie_log_odds: Parameter,
    inverse_noise: Parameter,
    random_acceptance: Parameter,
) -> None:
    """Accept each agent with the probability that the true mechanism gives to its position."""
    fill_acceptance_probabilities(
        count, position, true_threshold, capacity_shift, tie_log_odds, inverse_noise,
        random_acceptance, scratch,
    )  # fmt: skip
    for i in lanes(count):
        draw = draw_uniform(u32(u32(first_agent) + u32(i)), low_key, high_key)
        accepted[i] = u32(draw < scratch[i])


@declare_stage
def count_results(
    count: int,
    scratch: Column,
    score: Input,
    position: Input,
    accepted: Input,
    declined: Input,
    move: Output,
    qualified: Output,
    true_threshold: Parameter,
    capacity_shift: Parameter,
    tie_log_odds: Parameter,
    inverse_noise: Parameter,
    random_acceptance: Parameter,
    expected_counts: Parameter,
    caps_burden: Constant,
    accepted_sum: Sum,
    qualified_sum: Sum,
    qualified_accepted_sum: Sum,
    cost_sum: Sum,
    burden_sum: Sum,
    burdened_sum: Sum,
    no_recourse_sum: Sum,
) -> None:
    """Write `move` and `qualified`, and sum the round's statistics.

    A qualified agent's burden is its cost of reaching the threshold. With `caps_burden` that is at
    most 1, the value of the acceptance that the agent loses if the threshold is out of reach.
    """
    max_burden = ONE if caps_burden else HUGE
    acceptance = at(scratch, ACCEPTANCE_ROW * ROW)
    # Short loops keep their constants in the CPU's registers.
    for i in lanes(count):
        move[i] = position[i] - score[i]
        acceptance[i] = f32(accepted[i] > 0)
    if expected_counts > ZERO:
        fill_acceptance_probabilities(
            count, position, true_threshold, capacity_shift, tie_log_odds, inverse_noise,
            random_acceptance, acceptance,
        )  # fmt: skip
        for i in lanes(count):
            acceptance[i] *= f32(declined[i] == 0)
    accepted_total = ZERO
    qualified_total = ZERO
    true_positive_total = ZERO
    cost_total = ZERO
    burden_total = ZERO
    burdened_total = ZERO
    no_recourse_total = ZERO
    for i in lanes(count):
        action_cost = scratch[COST_ROW * ROW + i]
        recourse_cost = scratch[RECOURSE_COST_ROW * ROW + i]
        is_qualified = scratch[QUALIFICATION_ROW * ROW + i] >= ZERO
        qualified[i] = u32(is_qualified)
        # Conditions are cast to floats, because a conditional sum would not be vectorised.
        burden = minimum(recourse_cost, max_burden)
        is_burdened = f32(is_qualified & (burden < HUGE))
        accepted_total = accumulate(accepted_total, acceptance[i])
        qualified_total = accumulate(qualified_total, f32(is_qualified))
        true_positive_total = accumulate(true_positive_total, acceptance[i] * f32(is_qualified))
        cost_total = accumulate(cost_total, action_cost)
        burden_total = accumulate(burden_total, burden * is_burdened)
        burdened_total = accumulate(burdened_total, is_burdened)
        no_recourse_total = accumulate(
            no_recourse_total, (ONE - acceptance[i]) * f32(recourse_cost > ONE)
        )
    accepted_sum[0] = reduce_sum(accepted_total)
    qualified_sum[0] = reduce_sum(qualified_total)
    qualified_accepted_sum[0] = reduce_sum(true_positive_total)
    cost_sum[0] = reduce_sum(cost_total)
    burden_sum[0] = reduce_sum(burden_total)
    burdened_sum[0] = reduce_sum(burdened_total)
    no_recourse_sum[0] = reduce_sum(no_recourse_total)
