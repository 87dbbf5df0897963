"""Boxes of actions: their cheapest action, their lattice and their bisection.

A box has shape (3, mutable features): the lower and upper bounds on each change, which are feasible
changes themselves, and a point near its cheapest action. The change of a category is a
difference of codes.
"""

import numpy as np

from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.batching import jit_inline
from fairveil.agents.recourse.branch_and_bound import compute_base_cost, compute_power
from fairveil.agents.recourse.intervals.program import HIGH, LOW
from fairveil.mechanisms.typing import Floats

POINT = 2  # the row of a box after LOW and HIGH
MAX_DESCENT_PASSES = 3  # a box inherits its parent's point, so the descent goes on as boxes shrink
RELATIVE_COST_GAP = 1e-4


@jit_inline
def compute_numeric_cost(cost_function: CostFunction, changes: Floats) -> float:
    """Return the cost of the numeric part of `changes`."""
    return compute_power(compute_base_cost(cost_function, changes), 1 / cost_function.root)


@jit_inline
def compute_category_cost(cost_function: CostFunction, values: Floats, changes: Floats) -> float:
    """Return the cost of the categorical part of `changes` from `values`."""
    total, numeric_count = 0.0, len(cost_function.scales)
    for feature in range(numeric_count, len(values)):
        source, target = int(values[feature]), int(values[feature] + changes[feature])
        total += cost_function.transition_costs[feature - numeric_count, source, target]
    return total


@jit_inline
def compute_cost_bound(cost_function: CostFunction, values: Floats, box: Floats) -> float:
    """Return a lower bound on the cost in `box`, and move its POINT to the cheapest change."""
    numeric_count, point = len(cost_function.scales), box[POINT]
    for feature in range(numeric_count):
        start = point[feature] if cost_function.is_correlated else 0.0
        point[feature] = min(max(start, box[LOW, feature]), box[HIGH, feature])
    if cost_function.is_correlated:
        base = _minimise_quadratic(cost_function.hessian, box, point)
    else:
        base = compute_base_cost(cost_function, point)
    total = compute_power(base, 1 / cost_function.root)
    for feature in range(numeric_count, len(point)):
        level, min_cost = int(values[feature]), np.inf
        for change in range(int(box[LOW, feature]), int(box[HIGH, feature]) + 1):
            cost = cost_function.transition_costs[feature - numeric_count, level, level + change]
            if cost <= min_cost:
                min_cost, point[feature] = cost, change
        total += min_cost
    return total


@jit_inline
def _minimise_quadratic(hessian: Floats, box: Floats, point: Floats) -> float:
    """Move `point` towards the minimum of `½ ΔᵀHΔ` in `box`, and return a lower bound on that.

    The method is coordinate descent. By convexity, the tangent plane at any point gives a bound.
    """
    bound = 0.0
    for _ in range(MAX_DESCENT_PASSES):
        for feature in range(len(hessian)):
            optimum = find_cheapest_change(hessian, point, feature)
            point[feature] = min(max(optimum, box[LOW, feature]), box[HIGH, feature])
        value = gap = 0.0
        for row in range(len(hessian)):
            gradient = 0.0
            for column in range(len(hessian)):
                gradient += hessian[row, column] * point[column]
            value += gradient * point[row] / 2
            gap += max(
                gradient * (point[row] - box[LOW, row]), gradient * (point[row] - box[HIGH, row])
            )
        bound = max(bound, value - gap)
        if gap <= RELATIVE_COST_GAP * value:
            break
    return bound


@jit_inline
def find_cheapest_change(hessian: Floats, changes: Floats, feature: int) -> float:
    """Return the change of the numeric `feature` that is cheapest, given the other `changes`."""
    gradient, inverse_curvature = 0.0, 1 / hessian[feature, feature]
    for other in range(len(hessian)):
        gradient += hessian[feature, other] * changes[other]
    return changes[feature] - gradient * inverse_curvature


@jit_inline
def round_change(change: float, low: float, high: float, step: float, min_change: float) -> float:
    """Return a feasible change near `change`, within the bounds `low` and `high` of a box."""
    change = min(max(np.rint(change / step) * step if step else change, low), high)
    return 0.0 if abs(change) < min_change else change


@jit_inline
def bisect_range(low: float, high: float, step: float, min_change: float) -> tuple[float, float]:
    """Return the upper bound of the first half of a box's range, and the lower of the second."""
    first = second = (low + high) / 2
    if step:
        index = np.floor((np.rint(low / step) + np.rint(high / step)) / 2)
        first, second = index * step, (index + 1) * step
    if abs(first) < min_change:
        first = 0.0 if first >= 0 else -min_change
    if abs(second) < min_change:
        second = 0.0 if second <= 0 else min_change
    return first, second
