"""Recourse solver for a model that exposes only its scores.

A row with few feasible actions is solved by enumeration. For any other row, the solver estimates
the gradient by finite differences, runs a line search along it, and then runs an evolutionary
search from the nondominated actions. Through formulas, it also starts from a sample of all actions,
and from the cheapest that passes the decline rules. Every row uses the same random numbers, so its
frontier does not depend on the other rows in its batch.
"""

import numpy as np
import pandas as pd

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.constrained.frontier import (
    CHANGES,
    DECLINED_GAIN,
    ParetoFrontiers,
    SearchBounds,
    find_nondominated,
)
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.base import FullFrontierSolver, compute_affordable_bounds
from fairveil.agents.recourse.batching import solve_in_batches
from fairveil.agents.recourse.enumeration import (
    MAX_ENUMERATED_ACTIONS,
    MAX_EXACT_ACTIONS,
    ActionEnumerator,
    count_feature_values,
)
from fairveil.agents.recourse.intervals.solver import IntervalRecourseSolver
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.typing import Floats, Indexes

OFFSPRING_COUNT, GENERATION_COUNT = 32, 4
PROBE_FRACTIONS = np.array([0.15, -0.15, 0.5, -0.5, 1, -1])  # of the largest affordable change
ROWS_PER_BATCH = 512
SAMPLE_SIZE, FORMULA_BUDGET_FACTOR = 256, 4  # for actions through formulas


class BlackBoxRecourseSolver(FullFrontierSolver):
    """A frontier solver for one black-box `scorer`, whose gains are divided by `sd`."""

    max_rows = 200_000

    def __init__(
        self, scorer: Scorer, sd: float, action_set: ActionSet, cost_function: CostFunction
    ) -> None:
        super().__init__(action_set, cost_function)
        self.scorer, self.sd = scorer, sd

    def build_frontiers(
        self, features: pd.DataFrame, search_bounds: SearchBounds, search_budget: int = 1
    ) -> ParetoFrontiers:
        """Return the frontier of each row of `features`. `search_budget` scales the evaluations."""

        def solve_batch(rows: slice) -> ParetoFrontiers:
            """Solve each of `rows` by enumeration or evolution, and restore their order."""
            batch = features.iloc[rows]
            values = self.action_set.encode_features(batch)
            bounds = compute_affordable_bounds(
                self.action_set, self.cost_function, values, search_bounds
            )
            is_searched = count_feature_values(self.action_set, *bounds).prod(axis=1) > max_actions
            parts = []
            if not is_searched.all():
                enumerator = ActionEnumerator(self.scorer, self.action_set, self.cost_function)
                parts.append(
                    enumerator.build_frontiers(batch[~is_searched], search_bounds, self.sd)
                )
            if is_searched.any():
                actions = _EvaluatedActions(self, batch[is_searched], search_bounds)
                parts.append(actions.solve_by_evolution(search_budget))
            return ParetoFrontiers.from_partition(parts, is_searched)

        max_actions = max(
            MAX_ENUMERATED_ACTIONS * search_budget, MAX_EXACT_ACTIONS * self.action_set.has_formulas
        )
        return solve_in_batches(
            solve_batch, len(features), ROWS_PER_BATCH // search_budget, use_threads=False
        )


class _EvaluatedActions:
    """The actions evaluated so far for a batch of rows.

    `_changes` has shape (rows, actions, mutable features), and the other arrays have shape
    (rows, actions). Action 0 is the null action.
    """

    def __init__(
        self, solver: BlackBoxRecourseSolver, features: pd.DataFrame, search_bounds: SearchBounds
    ) -> None:
        self._solver, self._features, self._max_cost = solver, features, search_bounds.max_cost
        self._action_set, self._cost_function = solver.action_set, solver.cost_function
        self._numeric_count = len(solver.cost_function.scales)
        self._values = self._action_set.encode_features(features)
        self._low, self._high = compute_affordable_bounds(
            self._action_set, self._cost_function, self._values, search_bounds
        )
        self._level_counts = np.array(list(map(len, self._action_set.categories.values())), int)
        self._changes = np.zeros((len(features), 0, len(self._action_set.names)))
        self._costs = self._scores = np.zeros((len(features), 0))
        self._is_feasible = np.zeros((len(features), 0), bool)
        self._search_bounds = search_bounds

    def solve_by_evolution(self, search_budget: int) -> ParetoFrontiers:
        """Return approximate frontiers, evolved from a line search and single category changes."""
        rng, generation_factor = np.random.default_rng(0), 1 + 2 * (search_budget > 1)
        self._evaluate_changes(np.zeros((1, 1)))
        self._search_along_gradient()
        for index, level_count in enumerate(self._level_counts, self._numeric_count):
            category_changes = np.zeros(
                (len(self._values), level_count, len(self._action_set.names))
            )
            category_changes[..., index] = np.arange(level_count) - self._values[:, index, None]
            self._evaluate_changes(category_changes)
        generation_count = GENERATION_COUNT * generation_factor
        if self._action_set.has_formulas:
            self._sample_actions(SAMPLE_SIZE * search_budget, rng)
            generation_count *= FORMULA_BUDGET_FACTOR
        for _ in range(generation_count):
            self._evaluate_changes(
                self._generate_offspring(OFFSPRING_COUNT * search_budget // generation_factor, rng)
            )
        return self._build_frontiers()

    def _sample_actions(self, sample_size: int, rng: np.random.Generator) -> None:
        """Evaluate random numeric changes, half of them near the cheapest that passes the rules."""
        action_set, cost_function = self._action_set, self._cost_function
        # On a constant scorer at its threshold, the frontier ends with that action.
        solver = IntervalRecourseSolver(LinearScorer(0.0, {}), 1.0, action_set, cost_function)
        bounds = self._search_bounds._replace(noise=0.0, thresholds=((0.0,),))
        frontiers = solver.build_frontiers(self._features, bounds)
        passing = frontiers.actions[frontiers.last_indices, None, CHANGES:]
        directions = rng.standard_normal((sample_size, self._numeric_count))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        lengths = cost_function.compute_max_changes(self._max_cost) / cost_function.scales
        changes = directions * rng.random((sample_size, 1)) * lengths
        changes = changes @ np.linalg.cholesky(2 * cost_function.inverse_hessian).T
        changes = np.pad(changes, ((1, 0), (0, len(self._level_counts))))
        self._evaluate_changes(
            np.where(np.arange(len(changes))[:, None] % 2, changes, passing + changes / 3)
        )

    def _search_along_gradient(self) -> None:
        """Probe each numeric feature, then evaluate points along the most cost-effective direction.

        The gradient is a central difference of the two smallest probes.
        """
        cost_function = self._cost_function
        numeric_count = self._numeric_count
        feature_count = len(self._action_set.names)
        if not numeric_count:
            return
        max_single_changes = cost_function.compute_max_changes(self._max_cost) / (
            np.sqrt(np.diag(cost_function.hessian) / 2) * cost_function.scales
        )
        lengths = (
            np.maximum(
                np.abs(PROBE_FRACTIONS)[:, None] * max_single_changes, self._action_set.steps
            )
            * np.sign(PROBE_FRACTIONS)[:, None]
        )
        self._evaluate_changes(
            (lengths[..., None] * np.eye(numeric_count, feature_count)).reshape(-1, feature_count)
        )
        up, down = slice(1, 1 + numeric_count), slice(1 + numeric_count, 1 + 2 * numeric_count)
        scores = np.where(np.isfinite(self._scores), self._scores, self._scores[:, :1])
        probe_distances = (self._changes[:, up] - self._changes[:, down]).sum(axis=-1)
        gradient = (scores[:, up] - scores[:, down]) / np.where(
            probe_distances, probe_distances, np.inf
        )
        gradient *= np.where(gradient > 0, self._high > 0, self._low < 0)
        if cost_function.is_correlated:
            direction = gradient @ cost_function.inverse_hessian
        else:
            rates = np.abs(gradient * cost_function.scales) ** (
                1 / max(cost_function.power - 1, 0.25)
            )
            direction = np.sign(gradient) * rates * cost_function.scales
        direction = np.pad(direction, ((0, 0), (0, feature_count - numeric_count)))
        costs = cost_function.compute_costs(self._values, direction)
        max_step = (self._max_cost / np.where(costs > 0, costs, np.inf)) ** (
            cost_function.root / cost_function.power
        )
        self._evaluate_changes(
            (max_step[:, None] * direction)[:, None]
            * np.linspace(0, 1.1, OFFSPRING_COUNT + 1)[1:, None]
        )

    def _generate_offspring(self, offspring_count: int, rng: np.random.Generator) -> Floats:
        """Return changes with shape (rows, offspring_count, mutable features).

        Each derives from a random nondominated action. It is either rescaled and perturbed, or
        averaged with the next action on the frontier. Some categories are redrawn.
        """
        cost_function = self._cost_function
        numeric_count = self._numeric_count
        rows = np.arange(len(self._values))[:, None]
        order, lengths = self._sort_nondominated_first()
        ranks = (rng.random(offspring_count) * lengths[:, None]).astype(int)
        offspring = self._changes[rows, order[rows, ranks]]
        next_actions = self._changes[rows, order[rows, np.minimum(ranks + 1, lengths[:, None] - 1)]]
        numeric_changes = offspring[..., :numeric_count]
        is_crossover = (rng.random(offspring_count) < 0.25)[:, None]
        perturbations = rng.standard_normal((offspring_count, numeric_count)) * (
            rng.random((offspring_count, numeric_count)) < 0.6
        )
        perturbations = (
            perturbations
            @ np.linalg.cholesky(cost_function.inverse_hessian).T
            * np.geomspace(0.02, 0.7, offspring_count)[:, None]
        )
        mutated = numeric_changes * rng.lognormal(0, 0.15, (offspring_count, 1))
        mutated += perturbations * self._max_cost ** (cost_function.root / cost_function.power)
        numeric_changes[:] = np.where(
            is_crossover, (numeric_changes + next_actions[..., :numeric_count]) / 2, mutated
        )
        category_changes = (
            rng.integers(self._level_counts, size=(offspring_count, len(self._level_counts)))
            - self._values[:, None, numeric_count:]
        )
        is_inherited = rng.random(category_changes.shape[1:]) > 0.25
        offspring[..., numeric_count:] = np.where(
            is_inherited, offspring[..., numeric_count:], category_changes
        )
        return offspring

    def _evaluate_changes(self, changes: Floats) -> None:
        """Project `changes` onto the feasible set, and append them with their costs and scores.

        Actions that cost more than `_max_cost` score -inf.
        """
        solver, action_set, values = self._solver, self._action_set, self._values
        changes = np.broadcast_to(changes, (len(values), changes.shape[-2], values.shape[1])).copy()
        numeric_changes = changes[..., : self._numeric_count]
        steps = np.where(action_set.steps, action_set.steps, 1)
        numeric_changes[:] = np.where(
            action_set.steps, np.rint(numeric_changes / steps) * steps, numeric_changes
        )
        numeric_changes[:] = numeric_changes.clip(self._low[:, None], self._high[:, None])
        changes = action_set.drop_small_changes(changes)
        costs = self._cost_function.compute_costs(values[:, None], changes)
        rows, action_indices = np.nonzero(costs <= self._max_cost)
        before = self._features.iloc[rows]
        after = action_set.move_features(before, changes[rows, action_indices])
        scores, is_feasible = np.full(costs.shape, -np.inf), np.ones(costs.shape, bool)
        scores[rows, action_indices] = solver.scorer.score(after)
        if action_set.has_formulas:
            is_feasible[rows, action_indices] = ~action_set.find_infeasible(before, after)
        # Reuse the null action's score for zero-cost actions, because a model's rounding can depend
        # on the other rows in the batch.
        if self._scores.size:
            scores = np.where(costs > 0, scores, self._scores[:, :1])
        self._changes = np.hstack([self._changes, changes])
        self._costs = np.hstack([self._costs, costs])
        self._scores = np.hstack([self._scores, scores])
        self._is_feasible = np.hstack([self._is_feasible, is_feasible])

    def _sort_nondominated_first(self) -> tuple[Indexes, Indexes]:
        """Return each row's action indices with the nondominated ones first, and their count."""
        order, is_nondominated = find_nondominated(
            self._costs, np.where(self._is_feasible, self._scores, DECLINED_GAIN)
        )
        return np.take_along_axis(
            order, np.argsort(~is_nondominated, kind="stable"), 1
        ), is_nondominated.sum(axis=1)

    def _build_frontiers(self) -> ParetoFrontiers:
        """Return the nondominated actions as frontiers, with gains in sd."""
        order, lengths = self._sort_nondominated_first()
        rows, ranks = np.nonzero(np.arange(order.shape[1]) < lengths[:, None])
        selected = rows, order[rows, ranks]
        gains = (self._scores[selected] - self._scores[rows, 0]) / self._solver.sd
        gains[~self._is_feasible[selected]] = DECLINED_GAIN
        actions = np.c_[self._costs[selected], gains, self._changes[selected]]
        return ParetoFrontiers.from_lengths(actions, lengths, np.zeros(len(lengths), bool))
