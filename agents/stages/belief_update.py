"""Stages that update beliefs (PFA Eq. 9) from an agent's own decision, or from its group's.

They pass one row per candidate in `candidate_rows`: first log-likelihoods, then unnormalised
weights. In `beliefs`, the candidates' rows are `agent_count` apart.
"""

import math

from fairveil.agents.engine.callbacks import call_user_update
from fairveil.agents.engine.dtypes import HALF, HUGE, ONE, ROW, ZERO, Column, Real, f32, i64
from fairveil.agents.engine.odds import compute_final_log_odds, compute_odds_against, find_anchor
from fairveil.agents.engine.primitives import (
    accumulate,
    at,
    exp,
    lanes,
    log1p,
    maximum,
    minimum,
    reduce_sum,
)
from fairveil.agents.engine.stage import (
    CandidateSums,
    Constant,
    GroupRow,
    Input,
    Output,
    Parameter,
    Sum,
    Table,
    declare_stage,
)
from fairveil.agents.stages.decision import MIN_MOVE
from fairveil.agents.state import StateField, declare_columns

MIN_ODDS, MAX_ODDS = f32(1e-17), f32(1e17)  # their squares are within float32's range
MIN_LOG_LIKELIHOOD = f32(math.log(1e-6))
MIN_BELIEF = f32(1e-30)
MIN_TOTAL_WEIGHT = f32(1e-37)
# Scales `MIN_BELIEF` to about 1, so that no weight underflows while it still matters.
WEIGHT_SCALE = f32(2.0**100)

declare_columns(rate=StateField("f4", default=1))  # a factor on the learning rate


@declare_stage
def compute_evidence(
    count: int,
    scratch: Column,
    candidate_rows: Column,
    position: Input,
    accepted: Input,
    candidate_thresholds: GroupRow,
    inverse_noise: Parameter,
    capacity_shift: Parameter,
    tie_log_odds: Parameter,
    random_acceptance: Parameter,
    is_gaussian_likelihood: Parameter,
    candidate_count: Constant,
    has_multiple_scorers: Constant,
) -> None:
    """Write the log-likelihood of each agent's decision under each candidate.

    With `has_multiple_scorers`, each candidate's row holds the positions on its scorer on entry.
    """
    odds_against = scratch
    positions = position
    if has_multiple_scorers:
        positions = candidate_rows
    stride = i64(has_multiple_scorers * ROW)
    anchor = HUGE
    for m in range(candidate_count):
        row = at(candidate_rows, m * ROW)
        submitted = at(positions, m * stride)
        threshold = candidate_thresholds[m]
        # Short loops, each for one case, keep their constants in the CPU's registers.
        if is_gaussian_likelihood > ZERO:  # PFA Eq. 38
            for i in lanes(count):
                z = compute_final_log_odds(
                    submitted[i], threshold, capacity_shift, tie_log_odds, inverse_noise
                )
                row[i] = maximum(-HALF * z * z, MIN_LOG_LIKELIHOOD)
        else:
            candidate_anchor = find_anchor(threshold, inverse_noise)
            if (stride > 0) | (candidate_anchor != anchor):
                anchor = candidate_anchor
                for i in lanes(count):
                    z = compute_final_log_odds(
                        submitted[i], anchor, capacity_shift, tie_log_odds, inverse_noise
                    )
                    odds_against[i] = z if accepted[i] > 0 else -z
                for i in lanes(count):
                    odds_against[i] = compute_odds_against(odds_against[i])
            accepted_factor = exp((threshold - anchor) * inverse_noise)
            rejected_factor = ONE / accepted_factor
            for i in lanes(count):
                odds = odds_against[i] * (accepted_factor if accepted[i] > 0 else rejected_factor)
                row[i] = minimum(maximum(odds, MIN_ODDS), MAX_ODDS)
            if random_acceptance > ZERO:
                for i in lanes(count):
                    row[i] = apply_random_acceptance(row[i], accepted[i] > 0, random_acceptance)
            for i in lanes(count):
                row[i] = maximum(-log1p(row[i]), MIN_LOG_LIKELIHOOD)


def apply_random_acceptance(odds: Real, is_accepted: Real, share: Real) -> Real:
    """Return the odds against a decision, if `share` of all rejections are overturned."""
    return (odds * (ONE - share) if is_accepted else odds + share) / (
        ONE + share * odds if is_accepted else ONE - share
    )


@declare_stage
def sum_evidence(
    count: int, candidate_rows: Column, candidate_count: Constant, evidence_sum: CandidateSums
) -> None:
    """Sum the log-likelihoods under each candidate."""
    for m in range(candidate_count):
        row = at(candidate_rows, m * ROW)
        total = ZERO
        for i in lanes(count):
            total = accumulate(total, row[i])
        evidence_sum[m] = reduce_sum(total)


@declare_stage
def broadcast_evidence(
    count: int, candidate_rows: Column, pooled_evidence: GroupRow, candidate_count: Constant
) -> None:
    """Give every agent its group's pooled log-likelihoods."""
    for m in range(candidate_count):
        row = at(candidate_rows, m * ROW)
        total = pooled_evidence[m]
        for i in lanes(count):
            row[i] = total


@declare_stage
def reweight_beliefs(
    count: int,
    scratch: Column,
    candidate_rows: Column,
    beliefs: Input,
    rate: Input,
    learning_rate: Parameter,
    candidate_count: Constant,
    agent_count: Table,
) -> None:
    """Turn the evidence into `belief × exp(rate × evidence)`, summed in the first scratch row."""
    half_rate = HALF * learning_rate
    total = scratch
    max_evidence = at(scratch, ROW)
    for i in lanes(count):
        max_evidence[i] = -HUGE
        total[i] = ZERO
    for m in range(candidate_count):
        belief = at(beliefs, m * agent_count)
        row = at(candidate_rows, m * ROW)
        for i in lanes(count):
            evidence = row[i]
            max_evidence[i] = maximum(max_evidence[i], evidence if belief[i] > ZERO else -HUGE)
    for m in range(candidate_count):
        belief = at(beliefs, m * agent_count)
        row = at(candidate_rows, m * ROW)
        for i in lanes(count):
            # The factor is applied as its square root twice, since it can underflow float32.
            root = exp(half_rate * rate[i] * minimum(row[i] - max_evidence[i], ZERO))
            weight = belief[i] * WEIGHT_SCALE * root * root
            row[i] = weight
            total[i] += weight


@declare_stage
def apply_user_update(
    count: int,
    scratch: Column,
    candidate_rows: Column,
    beliefs: Input,
    rate: Input,
    learning_rate: Parameter,
    candidate_count: Constant,
    agent_count: Table,
    invalid_weight_sum: Sum,
) -> None:
    """Do as `reweight_beliefs` does with the user's function, and count its invalid results."""
    total = scratch
    invalid_count = ZERO
    for i in lanes(count):
        total[i] = ZERO
    for m in range(candidate_count):
        belief = at(beliefs, m * agent_count)
        row = at(candidate_rows, m * ROW)
        for i in lanes(count):
            user_weight = f32(call_user_update(belief[i], exp(row[i]), learning_rate * rate[i]))
            weight = user_weight if belief[i] > ZERO else ZERO
            invalid_count = accumulate(invalid_count, ZERO if weight >= ZERO else ONE)
            row[i] = weight
            total[i] += weight
    for i in lanes(count):
        is_valid = (total[i] > MIN_TOTAL_WEIGHT) & (total[i] < HUGE)
        invalid_count = accumulate(invalid_count, ZERO if is_valid else ONE)
    invalid_weight_sum[0] = reduce_sum(invalid_count)


@declare_stage
def normalise_beliefs(
    count: int,
    scratch: Column,
    candidate_rows: Column,
    beliefs: Output,
    candidate_count: Constant,
    agent_count: Table,
) -> None:
    """Divide the weights by their sum. A zero belief stays zero, and no other becomes zero."""
    for i in lanes(count):
        scratch[i] = ONE / scratch[i]
    for m in range(candidate_count):
        belief = at(beliefs, m * agent_count)
        row = at(candidate_rows, m * ROW)
        for i in lanes(count):
            updated = maximum(row[i] * scratch[i], MIN_BELIEF)
            belief[i] = updated if belief[i] > ZERO else ZERO


@declare_stage
def apply_forgetting(
    count: int,
    scratch: Column,
    beliefs: Output,
    forgetting: Parameter,
    candidate_count: Constant,
    agent_count: Table,
) -> None:
    """Mix each agent's beliefs with the uniform distribution on their support."""
    support_size = scratch
    for i in lanes(count):
        support_size[i] = ZERO
    for m in range(candidate_count):
        belief = at(beliefs, m * agent_count)
        for i in lanes(count):
            support_size[i] += f32(belief[i] > ZERO)
    for m in range(candidate_count):
        belief = at(beliefs, m * agent_count)
        for i in lanes(count):
            mixture = (ONE - forgetting) * belief[i] + forgetting / support_size[i]
            updated = maximum(mixture, MIN_BELIEF)
            belief[i] = updated if belief[i] > ZERO else ZERO


@declare_stage
def sum_beliefs(
    count: int,
    beliefs: Input,
    move: Input,
    candidate_count: Constant,
    agent_count: Table,
    moved_sum: Sum,
    belief_sum: CandidateSums,
    mover_belief_sum: CandidateSums,
) -> None:
    """Count the agents that moved, and sum the beliefs of all agents and of those."""
    mover_count = ZERO
    for i in lanes(count):
        mover_count = accumulate(mover_count, f32(move[i] > MIN_MOVE))
    moved_sum[0] = reduce_sum(mover_count)
    for m in range(candidate_count):
        row = at(beliefs, m * agent_count)
        total = ZERO
        mover_total = ZERO
        for i in lanes(count):
            belief = row[i]
            total = accumulate(total, belief)
            mover_total = accumulate(mover_total, belief if move[i] > MIN_MOVE else ZERO)
        belief_sum[m] = reduce_sum(total)
        mover_belief_sum[m] = reduce_sum(mover_total)
