"""Recourse solver for linear scorers, whose frontiers depend only on a row's change bounds.

The second derivative of any mixture of acceptance curves is at most `MAX_LOGISTIC_CURVATURE /
noise²`. So under any belief, the optimal action also minimises `cost + shortfall² / (2 softness)`
for some target gain, where `softness` follows from that bound. A frontier holds enough of these
minimisers that no omitted one is better by more than `UTILITY_GAP`.

A *box* is a hyperrectangle of numeric changes, stored as its lower bounds followed by its upper
bounds. The widest box is solved first, and tighter ones only for rows where that is infeasible.
"""

import numpy as np
import pandas as pd

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.constrained.frontier import (
    CHANGES,
    COST,
    GAIN,
    MAX_FRONTIER_LENGTH,
    ParetoFrontiers,
    SearchBounds,
    find_nondominated,
)
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.batching import (
    append_rows,
    copy_row,
    find_unique_rows,
    jit_entry_point,
    jit_internal,
    solve_in_batches,
)
from fairveil.agents.recourse.branch_and_bound import (
    TRUNCATION_COUNT,
    SolverWorkspace,
    compute_base_cost,
    compute_base_tolerance,
    compute_dot_product,
    compute_power,
    minimise_objective,
    solve_relaxation,
)
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.typing import Bools, Floats, Indexes

MAX_LOGISTIC_CURVATURE = 0.0963  # the logistic function's largest second derivative
UTILITY_GAP, SOLVER_TOLERANCE = 6.5e-4, 2e-4  # in utility: between actions, and per solve
MIN_NOISE = 1e-6  # substitutes for zero noise
HARD_CONSTRAINT_SOFTNESS = 1e-20  # makes the target gain a hard constraint
BOXES_PER_BATCH, MAX_STACK_DEPTH = 64, 256


class LinearRecourseSolver:
    """A frontier and minimum-cost solver for one linear `scorer`, with gains in units of `sd`."""

    max_rows = 20_000_000

    def __init__(
        self, scorer: LinearScorer, sd: float, action_set: ActionSet, cost_function: CostFunction
    ) -> None:
        self.action_set, self.cost_function = action_set, cost_function
        self._weights, *self._category_weights = (
            weights / sd
            for weights in scorer.get_weight_arrays(
                action_set.numeric_features, action_set.categories
            )
        )
        self._frontier_cache: dict[tuple[SearchBounds, bytes], ParetoFrontiers] = {}

    def build_frontiers(
        self, features: pd.DataFrame, search_bounds: SearchBounds, search_budget: int = 1
    ) -> ParetoFrontiers:
        """Return the frontier of each row of `features`. `search_budget` has no effect here."""
        values, numeric_count = self.action_set.encode_features(features), len(self._weights)
        numeric_frontiers = self._build_numeric_frontiers(
            np.hstack(self.action_set.compute_change_bounds(values)), search_bounds
        )
        if not self._category_weights:
            return numeric_frontiers
        unique_rows, inverse = find_unique_rows(
            np.c_[numeric_frontiers.starts, values[:, numeric_count:]]
        )
        tables = [
            _combine_frontiers(
                numeric_frontiers.get_frontier(row),
                self._build_category_frontier(values[row, numeric_count:]),
                search_bounds.max_cost,
            )
            for row in unique_rows
        ]
        lengths = np.array(list(map(len, tables)))
        return ParetoFrontiers.from_lengths(
            np.concatenate(tables), lengths, numeric_frontiers.is_exact[unique_rows]
        ).extract_rows(inverse)

    def compute_cost_lower_bounds(
        self, frontiers: ParetoFrontiers, gains: Floats, search_bounds: SearchBounds
    ) -> Floats:
        """Return a lower bound on each row's cost of `gains`, which may lie between two actions."""
        # An omitted action can be cheaper than a listed one with different categories.
        if self._category_weights:
            return np.zeros(len(gains))
        indices = frontiers.search_gains(gains)
        previous_costs = frontiers.actions[np.maximum(indices - 1, frontiers.starts), COST]
        return np.where(
            indices > frontiers.last_indices, search_bounds.unaffordable_cost, previous_costs
        )

    def compute_min_costs(
        self, features: pd.DataFrame, gains: Floats, search_bounds: SearchBounds
    ) -> Floats:
        """Return each row's minimum cost of gaining `gains` sd, or inf if that is infeasible."""
        values, numeric_count = self.action_set.encode_features(features), len(self._weights)
        boxes, costs = (
            np.hstack(self.action_set.compute_change_bounds(values)),
            np.empty(len(values)),
        )
        unique_rows, inverse = find_unique_rows(values[:, numeric_count:])
        for unique_index, row in enumerate(unique_rows):
            mask = inverse == unique_index
            category_actions = self._build_category_frontier(values[row, numeric_count:])
            costs[mask] = _solve_min_costs(
                self.cost_function,
                self._weights,
                boxes[mask],
                gains[mask],
                category_actions,
                search_bounds.max_cost_weight,
                SolverWorkspace.from_feature_count(numeric_count),
            )
        return costs

    def _build_numeric_frontiers(
        self, change_bounds: Floats, search_bounds: SearchBounds
    ) -> ParetoFrontiers:
        """Return the frontiers over the numeric features, given one box per row in `change_bounds`.

        This is constraint generation: every row starts with the widest box, and only the bounds
        that its frontier violates are added. Most rows therefore share a frontier.
        """
        action_set, numeric_count = self.action_set, len(self._weights)
        widest = [
            action_set.floor_to_steps(max_changes)
            for max_changes in (action_set.max_decrease, action_set.max_increase)
        ]
        boxes = np.tile(np.append(-widest[0], widest[1]), (len(change_bounds), 1))
        signs, pending = np.repeat([-1, 1], numeric_count), np.arange(len(change_bounds))
        parts, indices = list[ParetoFrontiers](), np.empty(len(change_bounds), np.intp)
        while len(pending):
            unique_rows, inverse = find_unique_rows(boxes[pending])
            frontiers = self._solve_boxes(boxes[pending[unique_rows]], search_bounds)
            indices[pending] = sum(len(part.starts) for part in parts) + inverse
            parts.append(frontiers)
            changes = frontiers.actions[:, CHANGES:]
            extents = np.maximum.reduceat(np.hstack([-changes, changes]), frontiers.starts)
            is_violated = extents[inverse] > signs * change_bounds[pending] * (1 + 1e-12)
            boxes[pending] = np.where(is_violated, change_bounds[pending], boxes[pending])
            pending = pending[is_violated.any(axis=1)]
        return ParetoFrontiers.from_parts(parts).extract_rows(indices)

    def _solve_boxes(self, boxes: Floats, search_bounds: SearchBounds) -> ParetoFrontiers:
        """Return the frontier of each of `boxes`, with shape (boxes, 2 × numeric features)."""

        def solve_batch(rows: slice) -> ParetoFrontiers:
            """Solve `boxes[rows]` in a new workspace."""
            workspace = SolverWorkspace.from_feature_count(len(self._weights))
            return ParetoFrontiers.from_lengths(
                *_build_frontier_table(
                    self.cost_function, self._weights, boxes[rows], *search_bounds[:3], workspace
                )
            )

        if len(boxes) > 1:
            return solve_in_batches(solve_batch, len(boxes), BOXES_PER_BATCH, use_threads=True)
        # A single box is usually the widest, which every round requests, so cache it.
        if (key := (search_bounds, boxes.tobytes())) not in self._frontier_cache:
            self._frontier_cache = dict(list(self._frontier_cache.items())[-16:]) | {
                key: solve_batch(slice(1))
            }
        return self._frontier_cache[key]

    def _build_category_frontier(self, codes: Floats) -> Floats:
        """Return the frontier of the actions that change only categories, starting from `codes`."""
        frontier = np.zeros((1, CHANGES))
        for code, weights, transition_costs in zip(
            codes.astype(int),
            self._category_weights,
            self.cost_function.transition_costs,
            strict=True,
        ):
            reachable = np.flatnonzero(np.isfinite(transition_costs[code]))
            actions = np.c_[
                transition_costs[code, reachable],
                weights[reachable] - weights[code],
                reachable - code,
            ]
            frontier = _combine_frontiers(frontier, actions, np.inf)
        return frontier


def _combine_frontiers(left: Floats, right: Floats, max_cost: float) -> Floats:
    """Return the frontier of all pairs of actions from `left` and `right` (a Minkowski sum).

    It ends at the first action that costs more than `max_cost`.
    """
    sums = (left[:, None, :CHANGES] + right[:, :CHANGES]).reshape(-1, CHANGES)
    order, is_nondominated = find_nondominated(sums[:, COST], sums[:, GAIN])
    selected = order[is_nondominated][
        : sums[order[is_nondominated], COST].searchsorted(max_cost, "right") + 1
    ]
    # Thin to the last action, which gains most, in each narrow bin of cost.
    if len(selected) > MAX_FRONTIER_LENGTH:
        cost_bins = np.floor(np.log(sums[selected, COST] + 1e-9 * sums[selected[-1], COST]) / 4e-4)
        selected = selected[
            np.diff(cost_bins, append=np.inf).astype(bool) | (selected == selected[0])
        ]
    left_indices, right_indices = np.divmod(selected, len(right))
    return np.hstack([sums[selected], left[left_indices, CHANGES:], right[right_indices, CHANGES:]])


@jit_entry_point
def _build_frontier_table(
    cost_function: CostFunction,
    weights: Floats,
    boxes: Floats,
    noise: float,
    min_cost_weight: float,
    max_cost_weight: float,
    workspace: SolverWorkspace,
) -> tuple[Floats, Indexes, Bools]:
    """Return the concatenated frontiers of `boxes`, their lengths, and whether each is exact."""
    width, used_count = CHANGES + len(weights), 0
    table = np.empty((0, width))
    frontier = np.empty((MAX_FRONTIER_LENGTH, width))
    stack = np.empty((MAX_STACK_DEPTH, width))
    lengths, is_exact = np.empty(len(boxes), np.intp), np.empty(len(boxes), np.bool_)
    # The largest derivative of the base cost with respect to the cost.
    max_base_slope = cost_function.root * (1 / min_cost_weight) ** (cost_function.root - 1)
    softness = (
        min_cost_weight * max(noise, MIN_NOISE) ** 2 / (MAX_LOGISTIC_CURVATURE * max_base_slope)
    )
    for row in range(len(boxes)):
        max_gain = _load_box(weights, boxes[row], workspace)
        _find_last_action(
            cost_function,
            weights,
            softness,
            max_gain,
            min_cost_weight,
            max_cost_weight,
            workspace,
            stack[0],
        )
        lengths[row] = _fill_frontier(
            cost_function,
            weights,
            softness,
            min_cost_weight,
            max_cost_weight,
            workspace,
            stack,
            frontier,
        )
        is_exact[row] = (
            not workspace.counters[TRUNCATION_COUNT] and lengths[row] < MAX_FRONTIER_LENGTH
        )
        table = append_rows(table, used_count, frontier, lengths[row])
        used_count += lengths[row]
    return table[:used_count], lengths, is_exact


@jit_internal
def _load_box(weights: Floats, box: Floats, workspace: SolverWorkspace) -> float:
    """Reset `workspace` to search `box`, and return the maximum gain within it."""
    max_gain, workspace.counters[TRUNCATION_COUNT] = 0.0, 0
    for j in range(len(weights)):
        workspace.low[j], workspace.high[j] = box[j], box[len(weights) + j]
        workspace.point[j] = workspace.incumbent[j] = 0
        if weights[j]:
            max_gain += weights[j] * (workspace.high[j] if weights[j] > 0 else workspace.low[j])
    return max_gain


@jit_internal
def _write_incumbent(
    cost_function: CostFunction, weights: Floats, workspace: SolverWorkspace, action: Floats
) -> None:
    """Write `workspace.incumbent` to `action`, with its base cost in the COST column."""
    action[COST] = compute_base_cost(cost_function, workspace.incumbent)
    action[GAIN] = compute_dot_product(weights, workspace.incumbent)
    copy_row(workspace.incumbent, action[CHANGES:])


@jit_internal
def _find_last_action(
    cost_function: CostFunction,
    weights: Floats,
    softness: float,
    max_gain: float,
    min_cost_weight: float,
    max_cost_weight: float,
    workspace: SolverWorkspace,
    action: Floats,
) -> None:
    """Write to `action` one that no agent can afford, or else the one with `max_gain`."""
    max_base, target_gain = compute_power(1 / min_cost_weight, cost_function.root), 0.0
    for j in range(len(weights)):
        target_gain = max(
            target_gain,
            abs(weights[j])
            * cost_function.scales[j]
            * compute_power(max_base, 1 / cost_function.power),
        )
    target_gain = min(target_gain, max_gain)
    _write_incumbent(cost_function, weights, workspace, action)
    for _ in range(200):
        if action[COST] > max_base or action[GAIN] >= max_gain - 1e-9:
            return
        tolerance = compute_base_tolerance(
            cost_function, action[COST], max_cost_weight, SOLVER_TOLERANCE
        )
        minimise_objective(
            cost_function, weights, target_gain, softness, np.inf, tolerance, workspace
        )
        _write_incumbent(cost_function, weights, workspace, action)
        target_gain *= 1.5


@jit_internal
def _fill_frontier(
    cost_function: CostFunction,
    weights: Floats,
    softness: float,
    min_cost_weight: float,
    max_cost_weight: float,
    workspace: SolverWorkspace,
    stack: Floats,
    frontier: Floats,
) -> int:
    """Fill `frontier` from the null action to `stack[0]` by subdivision, and return its length.

    Between the last accepted action and the top of `stack`, search for an action that beats both by
    more than `UTILITY_GAP`. Push it if there is one, and otherwise accept the top. The COST column
    holds base costs until the final loop converts them.
    """
    max_base, length, stack_size = compute_power(1 / min_cost_weight, cost_function.root), 1, 1
    for index in range(frontier.shape[1]):
        frontier[0, index] = 0
    while stack_size and frontier[length - 1, COST] <= max_base and length < len(frontier):
        left, right = frontier[length - 1], stack[stack_size - 1]
        extra_gain, extra_cost = right[GAIN] - left[GAIN], right[COST] - left[COST]
        gap = compute_base_tolerance(cost_function, left[COST], max_cost_weight, UTILITY_GAP)
        tolerance = compute_base_tolerance(
            cost_function, left[COST], max_cost_weight, SOLVER_TOLERANCE
        )
        is_split = False
        if extra_gain > 1e-12 and extra_cost > gap and stack_size < len(stack):
            # An action in between has its largest advantage at the target gain where `left` and
            # `right` have equal objectives.
            middle_gain = left[GAIN] + extra_gain / 2
            crossover_gain = left[GAIN] + np.sqrt(2 * extra_cost * softness)
            crossover_gain = (
                middle_gain + extra_cost * softness / extra_gain
                if crossover_gain > right[GAIN]
                else crossover_gain
            )
            crossover_bound = (
                right[COST] + max(crossover_gain - right[GAIN], 0.0) ** 2 / (2 * softness) - gap
            )
            for attempt in range(1 + (crossover_gain < middle_gain)):
                # At low noise that action is adjacent to `left`, so prefer a split at the midpoint.
                target_gain, upper_bound = (
                    (middle_gain, right[COST]) if attempt else (crossover_gain, crossover_bound)
                )
                if (
                    minimise_objective(
                        cost_function,
                        weights,
                        target_gain,
                        softness,
                        upper_bound,
                        tolerance,
                        workspace,
                    )
                    == upper_bound
                ):
                    break
                if left[GAIN] < compute_dot_product(weights, workspace.incumbent) < right[GAIN]:
                    _write_incumbent(cost_function, weights, workspace, stack[stack_size])
                    is_split = True
        if not is_split and extra_gain > 1e-12:
            while length > 1 and frontier[length - 1, COST] >= right[COST]:
                length -= 1
            copy_row(right, frontier[length])
            length += 1
        stack_size += 1 if is_split else -1
    for index in range(length):
        frontier[index, COST] = compute_power(frontier[index, COST], 1 / cost_function.root)
    return length


@jit_entry_point
def _solve_min_costs(
    cost_function: CostFunction,
    weights: Floats,
    boxes: Floats,
    gains: Floats,
    category_actions: Floats,
    max_cost_weight: float,
    workspace: SolverWorkspace,
) -> Floats:
    """Return the minimum cost of each of `gains` within its box, over all `category_actions`."""
    costs = np.full(len(boxes), np.inf)
    for row in range(len(boxes)):
        max_gain = _load_box(weights, boxes[row], workspace)
        for category_action in category_actions:
            target_gain = gains[row] - category_action[GAIN]
            if target_gain <= max_gain and category_action[COST] < costs[row]:
                tolerance = compute_base_tolerance(
                    cost_function,
                    solve_relaxation(
                        cost_function, weights, target_gain, HARD_CONSTRAINT_SOFTNESS, workspace
                    ),
                    max_cost_weight,
                    UTILITY_GAP,
                )
                minimise_objective(
                    cost_function,
                    weights,
                    target_gain,
                    HARD_CONSTRAINT_SOFTNESS,
                    np.inf,
                    tolerance,
                    workspace,
                )
                cost = category_action[COST] + compute_power(
                    compute_base_cost(cost_function, workspace.incumbent), 1 / cost_function.root
                )
                costs[row] = min(costs[row], cost)
    return costs
