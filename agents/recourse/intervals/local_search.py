"""Random proposals that find good actions long before the bounds can prove that they are.

Every row starts from the same random state, so its frontier does not depend on the other rows.
"""

import numpy as np

from fairveil.agents.actions.constrained.frontier import CHANGES, COST, GAIN
from fairveil.agents.recourse.batching import jit_inline, jit_internal
from fairveil.agents.recourse.branch_and_bound import compute_power
from fairveil.agents.recourse.intervals.archive import find_first_reaching
from fairveil.agents.recourse.intervals.boxes import (
    POINT,
    compute_category_cost,
    compute_numeric_cost,
    find_cheapest_change,
)
from fairveil.agents.recourse.intervals.problem import SCALE, RowProblem, try_action
from fairveil.agents.recourse.intervals.program import HIGH, LOW
from fairveil.mechanisms.typing import Floats

# The shares of the mutations that start below the threshold, and that only shrink one change.
PREDECESSOR_SHARE, SHRINKING_SHARE = 0.25, 0.3
MAX_STEP = 0.7  # relative to the action's length, and to its cost
# Knuth's linear congruential generator.
MULTIPLIER, INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


@jit_inline
def draw_uniform(problem: RowProblem) -> float:
    """Return the next number from [0, 1)."""
    problem.rng_state[0] = problem.rng_state[0] * MULTIPLIER + INCREMENT
    return np.int64(problem.rng_state[0] >> np.uint64(11)) / 2**53


@jit_inline
def probe_box(problem: RowProblem, box: Floats, target_cost: float) -> None:
    """Try the action of about `target_cost` in the direction of the centre of `box`."""
    for feature in range(len(problem.changes)):
        is_numeric = feature < len(problem.cost_function.scales)
        centre = (box[LOW, feature] + box[HIGH, feature]) / 2
        problem.changes[feature] = centre if is_numeric else box[POINT, feature]
    _scale_to_cost(problem, target_cost)
    try_action(problem, problem.root)


@jit_internal
def mutate_action(problem: RowProblem) -> None:
    """Try a variation on an archived action, mostly to reach a threshold at a lower cost."""
    archive, changes, cost_function = problem.archive, problem.changes, problem.cost_function
    actions, length, numeric_count = archive.actions, archive.length[0], len(cost_function.scales)
    index = int(draw_uniform(problem) * (length + 1))
    if len(archive.thresholds) and not (archive.noise and draw_uniform(problem) < 0.5):
        first = 0
        while first < len(archive.thresholds) - 1 and archive.thresholds[first] <= actions[0, GAIN]:
            first += 1
        choice = first + int(draw_uniform(problem) * (len(archive.thresholds) - first))
        index = find_first_reaching(archive, GAIN, archive.thresholds[choice])
    cost = actions[index, COST] if 0 < index < length else archive.max_useful_cost[0]
    is_predecessor = index == length or draw_uniform(problem) < PREDECESSOR_SHARE
    parent = actions[max(index - is_predecessor, 0)]
    for feature in range(len(changes)):
        changes[feature] = parent[CHANGES + feature]
    selected = int(draw_uniform(problem) * len(changes))
    if selected >= numeric_count:
        low, high = problem.root[LOW, selected], problem.root[HIGH, selected]
        changes[selected] = low + int(draw_uniform(problem) * (high - low + 1))
        _scale_to_cost(problem, cost * (1 - draw_uniform(problem) ** 2))
    elif not is_predecessor and draw_uniform(problem) < SHRINKING_SHARE:
        min_cost_change = find_cheapest_change(cost_function.hessian, changes, selected)
        changes[selected] += min(1.0, 1.2 * draw_uniform(problem) ** 2) * (
            min_cost_change - changes[selected]
        )
    else:
        fraction = draw_uniform(problem) ** 2
        radius = compute_power(cost, cost_function.root / cost_function.power) * fraction * MAX_STEP
        for feature in range(numeric_count):
            if feature == selected or draw_uniform(problem) < 1 / numeric_count:
                offset = (2 * draw_uniform(problem) - 1) * radius
                changes[feature] += offset * problem.limits[SCALE, feature]
        _scale_to_cost(problem, cost * (1 - fraction * draw_uniform(problem) * MAX_STEP))
    try_action(problem, problem.root)


@jit_inline
def _scale_to_cost(problem: RowProblem, target_cost: float) -> None:
    """Scale the numeric part of `problem.changes`, so that the action costs `target_cost`."""
    cost_function, changes = problem.cost_function, problem.changes
    cost = compute_numeric_cost(cost_function, changes)
    budget = target_cost - compute_category_cost(cost_function, problem.values, changes)
    if cost > 0 and budget > 0:
        factor = compute_power(budget / cost, cost_function.root / cost_function.power)
        for feature in range(len(cost_function.scales)):
            changes[feature] *= factor
