"""The best response (PFA Eq. 8) where each candidate has its own scorer.

`score_offsets` holds each state's score on each candidate's scorer, less its true score. For each
action, `gain_offsets` holds its gain on each scorer less its true gain, and then the maximum gain
on each scorer of that action and all cheaper ones.
"""

from fairveil.agents.actions.constrained.best_response import (
    ACTION_FIELDS,
    COST,
    FRONTIER_FIELDS,
    GAIN,
    IS_DECLINED,
    LENGTH,
    MONOTONE_COUNT,
    START,
)
from fairveil.agents.engine.dtypes import ROW, ZERO, Column, Real, f32, i64, u32
from fairveil.agents.engine.odds import compute_log_odds, compute_probability
from fairveil.agents.engine.primitives import at, lanes, maximum
from fairveil.agents.engine.stage import (
    Constant,
    GroupRow,
    Input,
    Output,
    Parameter,
    Table,
    declare_stage,
)

MIN_BLOCK_SIZE = 4
UTILITY_TOLERANCE = f32(2e-5)


@declare_stage
def select_multi_scorer_actions(
    count: int,
    candidate_rows: Column,
    state_index: Input,
    score: Input,
    cost: Input,
    beliefs: Input,
    position: Output,
    action_index: Output,
    candidate_thresholds: GroupRow,
    linear_cost: Parameter,
    inverse_noise: Parameter,
    frontiers: Table,
    actions: Table,
    gain_offsets: Table,
    score_offsets: Table,
    agent_count: Table,
    candidate_count: Constant,
    has_policy_weights: Constant,
) -> None:
    """Write each agent's best action, skipping blocks whose bound is at most `best_utility`."""
    weights = beliefs
    stride = i64(agent_count)
    if has_policy_weights:
        weights = candidate_rows
        stride = i64(ROW)
    for i in lanes(count):
        entry = at(frontiers, FRONTIER_FIELDS * state_index[i])
        frontier = at(actions, ACTION_FIELDS * entry[START])
        frontier_offsets = at(gain_offsets, 2 * candidate_count * entry[START])
        state_offsets = at(score_offsets, candidate_count * state_index[i])
        agent_weights = at(weights, i)
        cost_weight = linear_cost * cost[i]
        best_utility = compute_expected_acceptance(
            candidate_count, candidate_thresholds, inverse_noise, score[i],
            state_offsets, frontier_offsets, agent_weights, stride,
        )  # fmt: skip
        if entry[IS_DECLINED] > 0:
            best_utility = ZERO
        position[i] = score[i]
        action_index[i] = u32(0)
        index = i64(entry[MONOTONE_COUNT])
        length = i64(entry[LENGTH])
        block_size = length
        while index < length:
            action_cost = cost_weight * frontier[ACTION_FIELDS * index + COST]
            if block_size > MIN_BLOCK_SIZE:
                block_size = block_size if index + block_size < length else length - index
                max_gains = at(frontier_offsets, candidate_count * (2 * (index + block_size) - 1))
                upper_bound = compute_expected_acceptance(
                    candidate_count, candidate_thresholds, inverse_noise, score[i],
                    state_offsets, max_gains, agent_weights, stride,
                )  # fmt: skip
                can_skip = upper_bound - action_cost <= best_utility + UTILITY_TOLERANCE
                index += block_size if can_skip else i64(0)
                block_size = block_size * 4 if can_skip else block_size >> 2
            else:
                trial = score[i] + frontier[ACTION_FIELDS * index + GAIN]
                action_offsets = at(frontier_offsets, 2 * candidate_count * index)
                acceptance = compute_expected_acceptance(
                    candidate_count, candidate_thresholds, inverse_noise, trial,
                    state_offsets, action_offsets, agent_weights, stride,
                )  # fmt: skip
                utility = acceptance - action_cost
                if utility > best_utility:
                    best_utility = utility
                    position[i] = trial
                    action_index[i] = u32(index)
                index += 1
                block_size += 1


def compute_expected_acceptance(
    candidate_count: int,
    thresholds: Column,
    inverse_noise: Real,
    position: Real,
    score_offsets: Column,
    gain_offsets: Column,
    weights: Column,
    stride: int,
) -> Real:
    """Return one agent's expected acceptance, at `position` on the true scorer."""
    total = ZERO
    for m in range(candidate_count):
        candidate_position = position + (score_offsets[m] + gain_offsets[m])
        log_odds = compute_log_odds(candidate_position, thresholds[m], inverse_noise)
        total += weights[m * stride] * compute_probability(log_odds)
    return total


@declare_stage
def fill_candidate_scores(
    count: int,
    candidate_rows: Column,
    state_index: Input,
    score: Input,
    score_offsets: Table,
    candidate_count: Constant,
) -> None:
    """Write each agent's score on each candidate's scorer, before its action."""
    for m in range(candidate_count):
        for i in lanes(count):
            offset = score_offsets[candidate_count * state_index[i] + m]
            candidate_rows[m * ROW + i] = score[i] + offset


@declare_stage
def fill_candidate_positions(
    count: int,
    candidate_rows: Column,
    state_index: Input,
    action_index: Input,
    position: Input,
    frontiers: Table,
    gain_offsets: Table,
    score_offsets: Table,
    candidate_count: Constant,
) -> None:
    """Write each agent's score on each candidate's scorer, after its action."""
    for m in range(candidate_count):
        for i in lanes(count):
            action = i64(frontiers[FRONTIER_FIELDS * state_index[i] + START]) + action_index[i]
            score_offset = score_offsets[candidate_count * state_index[i] + m]
            gain_offset = gain_offsets[2 * candidate_count * action + m]
            candidate_rows[m * ROW + i] = position[i] + (score_offset + gain_offset)


@declare_stage
def compute_max_scorer_gains(
    count: int,
    state_index: Input,
    action_index: Input,
    move: Input,
    effective_gain: Output,
    frontiers: Table,
    gain_offsets: Table,
    candidate_count: Constant,
) -> None:
    """Write the largest gain of each agent's action on any scorer."""
    for i in lanes(count):
        action = i64(frontiers[FRONTIER_FIELDS * state_index[i] + START]) + action_index[i]
        offsets = at(gain_offsets, 2 * candidate_count * action)
        max_offset = ZERO
        for m in range(candidate_count):
            max_offset = maximum(max_offset, offsets[m])
        effective_gain[i] = move[i] + max_offset
