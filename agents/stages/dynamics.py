"""Stages that apply delayed score changes and turnover, after a round has been recorded."""

from fairveil.agents.engine.dtypes import ZERO, Column, Real, f32, u32
from fairveil.agents.engine.primitives import accumulate, at, lanes, reduce_sum
from fairveil.agents.engine.rng import draw_uniform
from fairveil.agents.engine.stage import (
    Constant,
    Input,
    Output,
    Parameter,
    Sum,
    Table,
    declare_stage,
)
from fairveil.agents.state import StateField, declare_columns

TURNOVER_SALT = u32(0x7F4A7C15)  # makes the draws for leaving independent of the decisions'

# The part of the score that outcomes have added.
OUTCOME_COLUMNS = declare_columns(score_change=StateField("f4", 0, stored_as="lasting"))
TURNOVER_COLUMNS = declare_columns(
    newcomer=StateField("bool", 0),  # whether the agent has yet to apply
    initial_score=StateField("f4", 0, stored_as="first_score", initial_of="score"),
    initial_qualification=StateField(
        "f4", 0, stored_as="first_qualification", initial_of="qualification"
    ),
    prior=StateField("f4", 0, per_candidate=True, initial_of="beliefs"),
)


def compute_delayed_impact(accepted: Real, qualified: Real, success: Real, failure: Real) -> Real:
    """Return the permanent score change that follows one decision (Liu et al. 2018)."""
    return f32(accepted > 0) * (success if qualified > 0 else failure)


@declare_stage
def sum_score_changes(
    count: int,
    accepted: Input,
    qualified: Input,
    score_change: Input,
    success_change: Parameter,
    failure_change: Parameter,
    score_change_sum: Sum,
) -> None:
    """Sum the permanent score changes so far, including this round's."""
    total = ZERO
    for i in lanes(count):
        change = compute_delayed_impact(accepted[i], qualified[i], success_change, failure_change)
        total = accumulate(total, score_change[i] + change)
    score_change_sum[0] = reduce_sum(total)


@declare_stage
def apply_delayed_impact(
    count: int,
    accepted: Input,
    qualified: Input,
    score: Output,
    qualification: Output,
    score_change: Output,
    success_change: Parameter,
    failure_change: Parameter,
    qualification_slope: Parameter,
) -> None:
    """Add this round's permanent score changes to the scores and qualifications."""
    for i in lanes(count):
        change = compute_delayed_impact(accepted[i], qualified[i], success_change, failure_change)
        score[i] += change
        score_change[i] += change
        qualification[i] += qualification_slope * change


@declare_stage
def draw_turnover(
    count: int,
    first_agent: int,
    low_key: int,
    high_key: int,
    accepted: Input,
    newcomer: Output,
    accepted_exit_rate: Parameter,
    rejected_exit_rate: Parameter,
) -> None:
    """Draw the agents that leave, and mark their replacements in `newcomer`."""
    for i in lanes(count):
        agent = u32(u32(first_agent) + u32(i))
        draw = draw_uniform(agent, u32(low_key ^ TURNOVER_SALT), u32(high_key ^ TURNOVER_SALT))
        newcomer[i] = u32(draw < (accepted_exit_rate if accepted[i] > 0 else rejected_exit_rate))


def copy_for_newcomers(count: int, newcomer: Column, source: Column, target: Column) -> None:
    """Copy `source` to `target` where `newcomer` is set."""
    for i in lanes(count):
        initial_value = source[i]
        current_value = target[i]
        target[i] = initial_value if newcomer[i] > 0 else current_value


@declare_stage
def reset_column(count: int, newcomer: Input, initial: Input, current: Output) -> None:
    """Give newcomers their `initial` values. Bind `initial` and `current` to two columns."""
    copy_for_newcomers(count, newcomer, initial, current)


@declare_stage
def reset_candidate_column(
    count: int,
    newcomer: Input,
    initial: Input,
    current: Output,
    candidate_count: Constant,
    agent_count: Table,
) -> None:
    """Do as `reset_column` does, for a column with a row for each candidate."""
    for m in range(candidate_count):
        offset = m * agent_count
        copy_for_newcomers(count, newcomer, at(initial, offset), at(current, offset))


@declare_stage
def clear_score_changes(count: int, newcomer: Input, score_change: Output) -> None:
    """Set the permanent score change of newcomers to zero."""
    for i in lanes(count):
        score_change[i] *= f32(newcomer[i] == 0)
