"""Branch and bound over the numeric features within a hyperrectangle.

The objective of a change `Δ` is its base cost plus `shortfall² / (2 softness)`, where `shortfall`
is `max(target_gain - weights·Δ, 0)`. With a tiny `softness` the minimiser is the cheapest action
that reaches `target_gain`, and with `target_gain` 0 it is the cheapest point in the hyperrectangle.
The objective is convex, so its continuous relaxation is solved exactly, and gives the lower bounds
for branching on the features that have steps.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.batching import copy_row, jit_inline, jit_internal
from fairveil.mechanisms.typing import Bools, Floats

MAX_BRANCHES = 20_000
BRANCH_COUNT, TRUNCATION_COUNT = range(2)  # indices into `SolverWorkspace.counters`


class SolverWorkspace(NamedTuple):
    """One thread's preallocated arrays, each with shape (numeric features,) unless noted.

    The caller sets the hyperrectangle in `low` and `high`. `point` holds the solution of the last
    relaxation, and `incumbent` the best solution that respects the steps.
    """

    low: Floats
    high: Floats
    incumbent: Floats
    point: Floats
    factor: Floats  # Cholesky factor of the free features, above two right-hand sides
    is_active: Bools  # whether each feature is fixed at a bound
    free_indices: NDArray[np.int64]
    stack: Floats  # (depth, 7): see `minimise_objective`
    counters: NDArray[np.int64]

    @classmethod
    def from_feature_count(cls, feature_count: int) -> Self:
        """Allocate a workspace for `feature_count` numeric features."""
        low, high, incumbent, point = np.zeros((4, feature_count))
        is_active, free_indices = np.zeros(feature_count, bool), np.zeros(feature_count, np.int64)
        counters = np.zeros(2, np.int64)
        factor, stack = np.zeros((feature_count + 2, feature_count)), np.zeros((feature_count, 7))
        return cls(low, high, incumbent, point, factor, is_active, free_indices, stack, counters)


@jit_inline
def compute_power(value: float, power: float) -> float:
    """Return `value ** power`, with fast paths for the powers 1, 2 and 0.5."""
    if power == 1:
        return value
    return value * value if power == 2 else np.sqrt(value) if power == 0.5 else value**power


@jit_internal
def compute_base_cost(cost_function: CostFunction, change: Floats) -> float:
    """Return the base cost of the numeric `change`, which is its cost to the power `root`."""
    total = 0.0
    for j in range(len(cost_function.scales)):
        if cost_function.is_correlated:
            for k in range(len(cost_function.scales)):
                total += 0.5 * change[j] * cost_function.hessian[j, k] * change[k]
        else:
            total += compute_power(abs(change[j]) / cost_function.scales[j], cost_function.power)
    return max(total, 0.0)


@jit_inline
def compute_dot_product(weights: Floats, change: Floats) -> float:
    """Return `weights·change`. `change` may be longer than `weights`."""
    total = 0.0
    for j in range(len(weights)):
        total += weights[j] * change[j]
    return total


@jit_internal
def compute_base_tolerance(
    cost_function: CostFunction, base: float, max_cost_weight: float, utility: float
) -> float:
    """Return the increase in `base` that costs at most `utility` to any agent who can afford it."""
    cost = compute_power(base, 1 / cost_function.root)
    return compute_power(cost + utility * max(1 / max_cost_weight, cost), cost_function.root) - base


@jit_internal
def minimise_objective(
    cost_function: CostFunction,
    weights: Floats,
    target_gain: float,
    softness: float,
    upper_bound: float,
    tolerance: float,
    workspace: SolverWorkspace,
) -> float:
    """Return the minimum within `tolerance`, and store its minimiser in `workspace.incumbent`.

    If no point improves on `upper_bound` by more than `tolerance`, return `upper_bound`. The search
    is depth-first. Each depth fixes one feature of `branching_order`, at multiples of its step in
    order of distance from the relaxed solution. It stops after `MAX_BRANCHES` relaxations.
    """
    # The columns of a stack frame: the feature's bounds before branching, the relaxation's value
    # and its position in steps, the next step count on each side, and the side being explored.
    low, high, lower_bound, centre, below, above, side = 0, 1, 2, 3, 4, 5, 6
    stack, depth, branch_count = workspace.stack, 0, 0
    value = solve_relaxation(cost_function, weights, target_gain, softness, workspace)
    while True:
        if value < upper_bound - tolerance and depth < len(cost_function.branching_order):
            j, frame = cost_function.branching_order[depth], stack[depth]
            frame[low], frame[high], frame[lower_bound] = workspace.low[j], workspace.high[j], value
            frame[centre] = workspace.point[j] / cost_function.steps[j]
            frame[below] = np.floor(frame[centre] + 1e-9)
            frame[above], depth = frame[below] + 1, depth + 1
        else:
            if value < upper_bound - tolerance:
                upper_bound = value
                copy_row(workspace.point, workspace.incumbent)
            if depth:  # by convexity, the rest of this side is no better
                frame = stack[depth - 1]
                frame[int(frame[side])] = np.nan
        while depth:
            j, frame = cost_function.branching_order[depth - 1], stack[depth - 1]
            step = cost_function.steps[j]
            can_go_down = (frame[below] + 0.5) * step > frame[low]
            can_go_up = (frame[above] - 0.5) * step < frame[high]
            if (
                (can_go_down or can_go_up)
                and frame[lower_bound] < upper_bound - tolerance
                and branch_count < MAX_BRANCHES
            ):
                break
            workspace.low[j], workspace.high[j], depth = frame[low], frame[high], depth - 1
        if not depth:
            workspace.counters[BRANCH_COUNT] += branch_count + 1
            workspace.counters[TRUNCATION_COUNT] += branch_count == MAX_BRANCHES
            return upper_bound
        is_below_nearer = frame[centre] - frame[below] <= frame[above] - frame[centre]
        next_side = below if can_go_down and (is_below_nearer or not can_go_up) else above
        step_count, frame[side] = frame[next_side], next_side
        frame[next_side] += 1 if next_side == above else -1
        workspace.low[j] = workspace.high[j] = workspace.point[j] = step_count * step
        if abs(step_count - frame[centre]) > 1e-9:
            value = solve_relaxation(cost_function, weights, target_gain, softness, workspace)
            branch_count += 1


@jit_internal
def solve_relaxation(
    cost_function: CostFunction,
    weights: Floats,
    target_gain: float,
    softness: float,
    workspace: SolverWorkspace,
) -> float:
    """Return the minimum without step constraints, and store its minimiser in `workspace.point`."""
    if cost_function.is_correlated:
        _solve_active_set(cost_function, weights, target_gain, softness, workspace)
    else:
        _solve_separable(cost_function, weights, target_gain, softness, workspace)
    shortfall = max(target_gain - compute_dot_product(weights, workspace.point), 0.0)
    return compute_base_cost(cost_function, workspace.point) + shortfall * shortfall / (
        2 * softness
    )


@jit_internal
def _solve_active_set(
    cost_function: CostFunction,
    weights: Floats,
    target_gain: float,
    softness: float,
    workspace: SolverWorkspace,
) -> None:
    """Solve the relaxation for correlated features by a primal active-set method.

    Each iteration minimises over the free features, and steps towards that solution. It then fixes
    the first feature to reach a bound, or else releases the one that most violates the KKT
    conditions. `multiplier` is the marginal base cost of gain, `shortfall / softness`.
    """
    point = workspace.point
    is_active = workspace.is_active
    free_indices = workspace.free_indices
    factor = workspace.factor
    hessian, feature_count = cost_function.hessian, len(workspace.point)
    for j in range(feature_count):
        point[j] = min(max(point[j], workspace.low[j]), workspace.high[j])
        is_active[j] = point[j] == workspace.low[j] or point[j] == workspace.high[j]
    for _ in range(20 + 8 * feature_count):
        free_count, shortfall, denominator = 0, target_gain, softness
        for j in range(feature_count):
            free_indices[free_count] = j
            free_count += not is_active[j]
            shortfall -= is_active[j] * weights[j] * point[j]
        solution, direction = factor[free_count], factor[free_count + 1]
        for a in range(free_count):
            solution[a], direction[a] = 0.0, weights[free_indices[a]]
            for j in range(feature_count):
                solution[a] -= is_active[j] * hessian[free_indices[a], j] * point[j]
            for b in range(a + 1):
                factor[a, b] = hessian[free_indices[a], free_indices[b]]
        _solve_cholesky(factor, free_count)
        for a in range(free_count):
            shortfall -= weights[free_indices[a]] * solution[a]
            denominator += weights[free_indices[a]] * direction[a]
        multiplier = max(shortfall, 0.0) / denominator
        step_length = 1.0
        blocking_feature = -1
        blocking_bound = 0.0
        for a in range(free_count):
            j = free_indices[a]
            solution[a] += multiplier * direction[a]
            clipped = min(max(solution[a], workspace.low[j]), workspace.high[j])
            step_to_bound = (clipped - point[j]) / (solution[a] - point[j])
            if clipped != solution[a] and step_to_bound <= step_length:
                step_length, blocking_feature, blocking_bound = step_to_bound, j, clipped
        for a in range(free_count):
            point[free_indices[a]] += step_length * (solution[a] - point[free_indices[a]])
        if blocking_feature >= 0:
            point[blocking_feature], is_active[blocking_feature] = blocking_bound, True
            continue
        released_feature, max_violation = -1, 0.0
        for j in range(feature_count):
            if is_active[j] and workspace.low[j] < workspace.high[j]:
                gradient = compute_dot_product(hessian[j], point) - multiplier * weights[j]
                violation = (
                    -gradient if point[j] == workspace.low[j] else gradient
                ) * cost_function.scales[j]
                if violation > max(
                    max_violation,
                    1e-10 * (1 + abs(multiplier * weights[j]) * cost_function.scales[j]),
                ):
                    released_feature, max_violation = j, violation
        if released_feature < 0:
            return
        is_active[released_feature] = False


@jit_internal
def _solve_cholesky(factor: Floats, size: int) -> None:
    """Factorise `factor[:size, :size]` in place, and solve for the two rows below it.

    Those rows hold the right-hand sides, and are overwritten by the solutions. The factor's
    diagonal is stored as its reciprocal.
    """
    for a in range(size + 2):
        for b in range(min(a + 1, size)):
            total = factor[a, b]
            for c in range(b):
                total -= factor[a, c] * factor[b, c]
            factor[a, b] = 1 / np.sqrt(total) if a == b else total * factor[b, b]
    for a in range(size, size + 2):
        for b in range(size - 1, -1, -1):
            for c in range(b + 1, size):
                factor[a, b] -= factor[c, b] * factor[a, c]
            factor[a, b] *= factor[b, b]


@jit_internal
def _solve_separable(
    cost_function: CostFunction,
    weights: Floats,
    target_gain: float,
    softness: float,
    workspace: SolverWorkspace,
) -> None:
    """Solve the relaxation for uncorrelated features by following the minimum-cost path.

    The path is piecewise linear, with a breakpoint wherever a feature reaches its bound.
    """
    point = workspace.point
    direction = workspace.factor[0]
    power = cost_function.power
    scales = cost_function.scales
    for j in range(len(point)):
        point[j] = min(max(0.0, workspace.low[j]), workspace.high[j])
    for _ in range(len(point)):
        best_feature, best_efficiency, shortfall = (
            -1,
            0.0,
            target_gain - compute_dot_product(weights, point),
        )
        for j in range(len(point)):
            bound = workspace.high[j] if weights[j] > 0 else workspace.low[j]
            direction[j] = abs(weights[j]) * scales[j] * (point[j] != bound)
            if direction[j] > best_efficiency:
                best_feature, best_efficiency = j, direction[j]
        if best_feature < 0 or shortfall <= 0:
            return
        max_step, blocking_feature = np.inf, -1
        for j in range(len(point)):
            relative_rate = (
                1.0 * (j == best_feature)
                if power == 1
                else compute_power(direction[j] / best_efficiency, 1 / (power - 1))
            )
            direction[j] = np.copysign(relative_rate * scales[j], weights[j])
            bound = workspace.high[j] if weights[j] > 0 else workspace.low[j]
            if relative_rate > 0 and (bound - point[j]) / direction[j] < max_step:
                max_step, blocking_feature = (bound - point[j]) / direction[j], j
        start = abs(point[best_feature]) / scales[best_feature]
        gain_rate = compute_dot_product(weights, direction)
        optimal_step = _solve_step_length(
            start, gain_rate, shortfall, softness * power / best_efficiency, power
        )
        for j in range(len(point)):
            point[j] += min(optimal_step, max_step) * direction[j]
        if optimal_step < max_step:
            return
        point[blocking_feature] = (
            workspace.high[blocking_feature]
            if weights[blocking_feature] > 0
            else workspace.low[blocking_feature]
        )


@jit_internal
def _solve_step_length(
    start: float, rate: float, shortfall: float, scale: float, power: float
) -> float:
    """Return the `t >= 0` at which `scale × (start + t)^(power - 1) = shortfall - rate × t`.

    This equates the marginal cost and the marginal penalty. It uses bisection unless `power` is 1
    or 2, and returns 0 if the root is negative.
    """
    if power == 1:
        return max((shortfall - scale) / rate, 0.0)
    if power == 2:
        return max((shortfall - scale * start) / (rate + scale), 0.0)
    low, high = 0.0, shortfall / rate
    for _ in range(52):
        middle = (low + high) / 2
        if scale * (start + middle) ** (power - 1) < shortfall - rate * middle:
            low = middle
        else:
            high = middle
    return low
