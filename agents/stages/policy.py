"""Stages for response policies other than maximising expected utility."""

from fairveil.agents.engine.callbacks import call_user_policy
from fairveil.agents.engine.dtypes import HUGE, ONE, ROW, ZERO, Column, f32, i64
from fairveil.agents.engine.primitives import accumulate, at, lanes, maximum, reduce_sum
from fairveil.agents.engine.stage import (
    Constant,
    GroupRow,
    Input,
    Output,
    Parameter,
    Sum,
    Table,
    declare_stage,
)
from fairveil.agents.state import StateField, declare_columns

POLICIES = ("expected", "likeliest", "worst_case", "never")
EXPECTED, LIKELIEST, WORST_CASE, NEVER, USER_DEFINED = range(5)
MIN_PLAUSIBLE_BELIEF = f32(0.01)  # the worst case is among candidates believed at least this much
MAX_USER_GAIN = f32(1e6)

declare_columns(policy=StateField("u1", default=EXPECTED))


@declare_stage
def compute_policy_weights(
    count: int,
    scratch: Column,
    candidate_rows: Column,
    policy: Input,
    beliefs: Input,
    score: Input,
    candidate_thresholds: GroupRow,
    random_acceptance: Parameter,
    candidate_count: Constant,
    has_multiple_scorers: Constant,
    agent_count: Table,
) -> None:
    """Write the weight that each agent's best response gives to passing under each candidate.

    A policy that targets one candidate breaks ties by the order of the candidates. Random
    acceptance scales all weights down. With `has_multiple_scorers`, each candidate's row holds the
    scores on its scorer on entry.
    """
    passing_value = ONE - random_acceptance
    target = scratch
    max_priority = at(scratch, ROW)
    scores = score
    if has_multiple_scorers:
        scores = candidate_rows
    for i in lanes(count):
        target[i] = -ONE
        max_priority[i] = -HUGE
    for m in range(candidate_count):
        belief_row = at(beliefs, m * agent_count)
        score_row = at(scores, m * i64(has_multiple_scorers * ROW))
        threshold = candidate_thresholds[m]
        for i in lanes(count):
            belief = belief_row[i]
            shortfall = threshold - score_row[i] if belief >= MIN_PLAUSIBLE_BELIEF else -HUGE
            priority = belief if policy[i] == LIKELIEST else shortfall
            is_better = (priority > max_priority[i]) & (policy[i] != NEVER)
            target[i] = maximum(target[i], f32(m) if is_better else -ONE)
            max_priority[i] = maximum(max_priority[i], priority)
    for m in range(candidate_count):
        belief_row = at(beliefs, m * agent_count)
        row = at(candidate_rows, m * ROW)
        for i in lanes(count):
            belief = belief_row[i]
            uses_beliefs = (policy[i] == EXPECTED) | (policy[i] == USER_DEFINED)
            row[i] = passing_value * (belief if uses_beliefs else f32(target[i] == f32(m)))


@declare_stage
def apply_user_policy(
    count: int,
    scratch: Column,
    candidate_rows: Column,
    policy: Input,
    score: Input,
    beliefs: Input,
    position: Output,
    candidate_thresholds: GroupRow,
    candidate_count: Constant,
    agent_count: Table,
    invalid_gain_sum: Sum,
) -> None:
    """Replace the best response in `position` with the user's, and count its invalid results.

    The first scratch row holds each agent's largest gain that costs at most 1. A negative gain is
    valid only if the best response is negative, which it can be in order to pass a decline rule.
    """
    agent_beliefs = candidate_rows
    invalid_count = ZERO
    for i in lanes(count):
        if policy[i] == USER_DEFINED:
            for m in range(candidate_count):
                agent_beliefs[m] = beliefs[m * agent_count + i]
            best = position[i] - score[i]
            max_gain = scratch[i]
            gain = f32(
                call_user_policy(
                    score[i], best, max_gain, agent_beliefs, candidate_thresholds, candidate_count
                )
            )
            min_gain = -MAX_USER_GAIN if best < ZERO else ZERO
            is_valid = (gain >= min_gain) & (gain <= MAX_USER_GAIN)
            invalid_count = accumulate(invalid_count, ZERO if is_valid else ONE)
            if is_valid & (gain != best) & ((max_gain > ZERO) | (best < ZERO)):
                position[i] = score[i] + gain
                for m in range(candidate_count):  # a gain that targets a threshold meets it exactly
                    if gain == candidate_thresholds[m] - score[i]:
                        position[i] = candidate_thresholds[m]
    invalid_gain_sum[0] = reduce_sum(invalid_count)
