"""One row's recourse problem, and the evaluation of its actions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.batching import jit_inline, jit_internal
from fairveil.agents.recourse.intervals.archive import ActionArchive, insert_action, is_improvement
from fairveil.agents.recourse.intervals.boxes import (
    compute_category_cost,
    compute_numeric_cost,
    round_change,
)
from fairveil.agents.recourse.intervals.program import HIGH, LOW, IntervalProgram, run_program
from fairveil.agents.recourse.intervals.score_bounds import ScoreBounder, compute_score_bound
from fairveil.mechanisms.typing import Floats

MIN_VALUE, MAX_VALUE, STEP, MIN_CHANGE, SCALE = range(5)  # the rows of `limits`


class RowProblem(NamedTuple):
    """The policy and the costs, with one thread's arrays for the current row."""

    program: IntervalProgram
    bounder: ScoreBounder
    cost_function: CostFunction
    archive: ActionArchive
    limits: Floats  # (5, mutable features)
    values: Floats  # the row's mutable features
    registers: Floats
    root: Floats  # the box of all affordable actions
    changes: Floats  # the action under evaluation
    rng_state: NDArray[np.uint64]  # one element


@jit_inline
def load_changes(problem: RowProblem, low_changes: Floats, high_changes: Floats) -> int:
    """Fill the registers with the values after a range of changes, as `apply_action` gives them.

    Return the result of `run_program`.
    """
    limits, registers = problem.limits, problem.registers
    for feature in range(len(problem.values)):
        value = problem.values[feature]
        low, high = min(limits[MIN_VALUE, feature], value), max(limits[MAX_VALUE, feature], value)
        first, last = value + low_changes[feature], value + high_changes[feature]
        registers[feature, LOW] = low if first < low else high if first > high else first
        registers[feature, HIGH] = low if last < low else high if last > high else last
    return run_program(problem.program, registers)


@jit_internal
def try_action(problem: RowProblem, box: Floats) -> None:
    """Round `problem.changes` to an action in `box`, and archive that if it is an improvement."""
    archive, changes, limits = problem.archive, problem.changes, problem.limits
    for feature in range(len(changes)):
        changes[feature] = round_change(
            changes[feature],
            box[LOW, feature],
            box[HIGH, feature],
            limits[STEP, feature],
            limits[MIN_CHANGE, feature],
        )
    cost = compute_numeric_cost(problem.cost_function, changes)
    cost += compute_category_cost(problem.cost_function, problem.values, changes)
    if not 0 < cost <= archive.max_useful_cost[0] or load_changes(problem, changes, changes) < 0:
        return
    score = compute_score_bound(problem.bounder, problem.registers)
    if is_improvement(archive, cost, score):
        insert_action(archive, cost, score, changes)
