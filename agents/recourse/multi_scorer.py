"""Recourse solver for agents who do not know which of several scorers applies.

A row with few feasible actions is solved by enumeration. For any other row, the solver pools the
frontiers of each scorer and of *blends*, which are weighted sums of the scorers: under any belief,
the optimal action is on the frontier of some blend. An action is dropped if another costs no more
and gains at least as much on every scorer.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairveil.agents.actions.constrained.frontier import (
    CHANGES,
    COST,
    DECLINED_GAIN,
    GAIN,
    MAX_FRONTIER_LENGTH,
    ParetoFrontiers,
    SearchBounds,
)
from fairveil.agents.recourse.base import FullFrontierSolver, compute_affordable_bounds
from fairveil.agents.recourse.batching import find_unique_rows, jit_entry_point, solve_in_batches
from fairveil.agents.recourse.enumeration import (
    MAX_ENUMERATED_ACTIONS,
    count_feature_values,
    enumerate_changes,
)
from fairveil.agents.recourse.linear import LinearRecourseSolver
from fairveil.agents.recourse.trees.pareto_archive import GAIN_TOLERANCE
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.scorers.weighted_sum import combine_scorers
from fairveil.mechanisms.typing import Bools, Floats, Indexes

MAX_BLENDS, MAX_LINEAR_BLENDS = 11, 48
MIN_BLEND_ANGLE = 0.01  # in radians, between the directions of two linear blends
MAX_ACTIONS_PER_BLEND = 256  # exceeded only when the noise is near zero
DOMINANCE_WINDOW = 64  # the number of costliest retained actions that are tested for dominance
ROWS_PER_BATCH = 1024

type SingleScorerSolver = LinearRecourseSolver | FullFrontierSolver


class StandardisedScorer(NamedTuple):
    """A scorer, with the mean and the standard deviation of its training scores."""

    scorer: Scorer
    mean: float
    sd: float

    def compute_z_scores(self, features: pd.DataFrame) -> Floats:
        """Return the standardised score of each row of `features`."""
        return (self.scorer.score(features) - self.mean) / self.sd


class MultiScorerSolver:
    """A solver that extends the `true` scorer's frontiers with actions for the `candidates`.

    After its changes, each action has one column per candidate, with its gain on that scorer.
    `get_solver(scorer, sd)` must return the cached solver for a single scorer.
    """

    def __init__(
        self,
        true: StandardisedScorer,
        candidates: Sequence[StandardisedScorer],
        get_solver: Callable[[Scorer, float], SingleScorerSolver],
    ) -> None:
        self._true, self._candidates, self._get_solver = true, candidates, get_solver
        self._unique_candidates = list(dict.fromkeys(candidates))
        self._true_solver = true_solver = get_solver(true.scorer, true.sd)
        self.action_set, self.cost_function = true_solver.action_set, true_solver.cost_function
        self.compute_cost_lower_bounds = true_solver.compute_cost_lower_bounds
        self.compute_min_costs = true_solver.compute_min_costs
        self._is_linear = all(isinstance(item.scorer, LinearScorer) for item in (true, *candidates))
        self._solvers = [get_solver(item.scorer, item.sd) for item in self._unique_candidates]
        self._solvers += self._build_blend_solvers(self._select_blend_weights())
        self.max_rows = min(solver.max_rows for solver in (true_solver, *self._solvers))

    def compute_score_offsets(self, features: pd.DataFrame) -> Floats:
        """Return each candidate's z-score minus the true one, with shape (rows, candidates)."""
        scores = {
            scorer: scorer.compute_z_scores(features)
            for scorer in {self._true, *self._unique_candidates}
        }
        return np.transpose([scores[scorer] - scores[self._true] for scorer in self._candidates])

    def build_frontiers(
        self, features: pd.DataFrame, search_bounds: SearchBounds, search_budget: int = 1
    ) -> ParetoFrontiers:
        """Return the frontier of each row of `features`.

        A `search_budget` above 1 scales each solver's work limits, and adds random blends.
        """
        true_frontiers = self._true_solver.build_frontiers(features, search_bounds, search_budget)
        values = self.action_set.encode_features(features)
        low, high = compute_affordable_bounds(
            self.action_set, self.cost_function, values, search_bounds
        )
        unique_rows = inverse = np.arange(len(values))
        if (
            self._is_linear and not self.action_set.has_formulas
        ):  # a frontier then depends only on the bounds and categories
            unique_rows, inverse = find_unique_rows(
                np.c_[true_frontiers.starts, low, high, values[:, low.shape[1] :]]
            )
        is_enumerable = (
            count_feature_values(self.action_set, low, high).prod(axis=1)
            <= MAX_ENUMERATED_ACTIONS * search_budget
        )
        scorer_count = len(self._unique_candidates)
        blend_weights = np.random.default_rng(1).dirichlet(
            np.full(scorer_count, 0.6), (2 + 4 * self._is_linear) * (search_budget - 1)
        )
        solvers = self._solvers + self._build_blend_solvers(
            blend_weights if scorer_count > 1 else []
        )

        def solve_batch(batch: slice) -> ParetoFrontiers:
            """Collect the actions of `batch` by enumeration or search, and merge them."""
            rows = unique_rows[batch]
            enumerated = np.flatnonzero(is_enumerable[rows])
            searched = np.flatnonzero(~is_enumerable[rows])
            row_indices, changes = enumerate_changes(
                self.action_set, *(array[rows[enumerated]] for array in (values, low, high))
            )
            proposals, is_exact = (
                [(enumerated[row_indices], changes)],
                true_frontiers.is_exact[rows],
            )
            for index, solver in enumerate(solvers) if len(searched) else ():
                # The random blends add diversity, so they keep the default budget.
                solver_budget = search_budget if index < len(self._solvers) else 1
                frontiers = (
                    true_frontiers.extract_rows(rows[searched])
                    if solver is self._true_solver
                    else solver.build_frontiers(
                        features.iloc[rows[searched]], search_bounds, solver_budget
                    )
                )
                max_per_row = (
                    MAX_FRONTIER_LENGTH
                    if index < scorer_count
                    else MAX_ACTIONS_PER_BLEND * min(search_budget, 2)
                )
                row_indices, actions = frontiers.flatten_actions(max_per_row)
                proposals.append((searched[row_indices], actions[:, CHANGES:]))
                is_exact[searched] &= frontiers.is_exact & (scorer_count == 1)
            row_indices, changes = map(np.concatenate, zip(*proposals, strict=True))
            return self._merge_frontiers(
                features.iloc[rows],
                true_frontiers.extract_rows(rows),
                row_indices,
                changes,
                search_bounds,
                is_exact,
            )

        batch_size = max(1, ROWS_PER_BATCH // search_budget)
        return solve_in_batches(
            solve_batch, len(unique_rows), batch_size, use_threads=False
        ).extract_rows(inverse)

    def _select_blend_weights(self) -> list[Floats]:
        """Return the scorer weights of diverse blends, chosen by farthest-point sampling."""
        scorer_count = len(self._unique_candidates)
        weight_vectors = np.eye(scorer_count)
        max_blends = min(MAX_BLENDS, 3 * (scorer_count - 1) + 2)
        if self._is_linear:
            weight_vectors = np.array(
                list(map(self._compute_whitened_weights, self._unique_candidates))
            )
            max_blends = MAX_LINEAR_BLENDS
        samples = np.random.default_rng(0).dirichlet(np.full(scorer_count, 0.5), 2000)
        blend_weights = np.vstack([np.eye(scorer_count), samples * (samples > 0.1 / scorer_count)])
        directions = blend_weights @ weight_vectors
        directions /= np.linalg.norm(directions, axis=1)[:, None] + 1e-300
        distances = np.min(
            [
                np.linalg.norm(directions - direction, axis=1)
                for direction in directions[:scorer_count]
            ],
            axis=0,
        )
        selected: list[Floats] = []
        while len(selected) < max_blends and distances.max() > MIN_BLEND_ANGLE:
            selected.append(blend_weights[farthest := distances.argmax()])
            distances = np.minimum(
                distances, np.linalg.norm(directions - directions[farthest], axis=1)
            )
        return selected

    def _compute_whitened_weights(self, standardised: StandardisedScorer) -> Floats:
        """Return a linear scorer's weights, in coordinates where the cost is isotropic."""
        assert isinstance(standardised.scorer, LinearScorer)
        numeric_weights, *category_weights = standardised.scorer.get_weight_arrays(
            self.action_set.numeric_features, self.action_set.categories
        )
        whitened = numeric_weights @ np.linalg.cholesky(self.cost_function.inverse_hessian)
        return (
            np.concatenate([whitened, *(weights - weights.mean() for weights in category_weights)])
            / standardised.sd
        )

    def _build_blend_solvers(self, blend_weights: Iterable[Floats]) -> list[SingleScorerSolver]:
        """Return a solver for the blend with each vector in `blend_weights`."""
        solvers = []
        for weights in blend_weights:
            parts = [
                (candidate, weight)
                for candidate, weight in zip(self._unique_candidates, weights, strict=True)
                if weight
            ]
            blended = combine_scorers(
                [candidate.scorer for candidate, _ in parts],
                [weight / candidate.sd for candidate, weight in parts],
            )
            solvers.append(self._get_solver(blended, 1.0))
        return solvers

    def _merge_frontiers(
        self,
        features: pd.DataFrame,
        true_frontiers: ParetoFrontiers,
        row_indices: Indexes,
        changes: Floats,
        search_bounds: SearchBounds,
        is_exact: Bools,
    ) -> ParetoFrontiers:
        """Return each row's frontier in `true_frontiers`, followed by its nondominated `changes`.

        `row_indices` gives the row of `features` for each of `changes`.
        """
        values = self.action_set.encode_features(features)
        primary_rows, primary_actions = true_frontiers.flatten_actions()
        if not self._is_linear:
            changes = self.action_set.drop_small_changes(changes)
        costs = self.cost_function.compute_costs(values[row_indices], changes)
        viable = np.flatnonzero((costs <= search_bounds.max_cost) & changes.any(axis=1))
        viable = viable[find_unique_rows(np.c_[row_indices[viable], changes[viable]])[0]]
        if self.action_set.has_formulas:
            before = features.iloc[row_indices[viable]]
            after = self.action_set.move_features(before, changes[viable])
            viable = viable[~self.action_set.find_infeasible(before, after)]
        row_indices = np.append(primary_rows, row_indices[viable])
        changes = np.vstack([primary_actions[:, CHANGES:], changes[viable]])
        costs = np.append(primary_actions[:, COST], costs[viable])
        gains = {
            scorer: self._compute_gains(scorer, features, row_indices, changes)
            for scorer in {self._true, *self._unique_candidates}
        }
        for scorer_gains in gains.values():
            scorer_gains[np.flatnonzero(primary_actions[:, GAIN] == DECLINED_GAIN)] = DECLINED_GAIN
        candidate_gains = np.transpose([gains[scorer] for scorer in self._unique_candidates])
        is_primary = np.arange(len(row_indices)) < len(primary_actions)
        order = np.lexsort(
            (
                -candidate_gains.sum(axis=1) * ~is_primary,
                costs * ~is_primary,
                ~is_primary,
                row_indices,
            )
        )
        retained = order[
            _mark_nondominated(row_indices[order], is_primary[order], candidate_gains[order])
        ]
        columns = [gains[scorer] for scorer in self._candidates]
        actions = np.column_stack([costs, gains[self._true], changes, *columns])
        actions[: len(primary_actions), :CHANGES] = primary_actions[:, :CHANGES]
        lengths = np.bincount(row_indices[retained], minlength=len(values))
        return ParetoFrontiers.from_lengths(
            actions[retained],
            lengths,
            is_exact & (lengths < MAX_FRONTIER_LENGTH),
            true_frontiers.lengths,
        )

    def _compute_gains(
        self,
        standardised: StandardisedScorer,
        features: pd.DataFrame,
        row_indices: Indexes,
        changes: Floats,
    ) -> Floats:
        """Return the gain in sd on `standardised` of each of `changes` to its row of `features`."""
        scorer, action_set = standardised.scorer, self.action_set
        values = action_set.encode_features(features)[row_indices]
        if isinstance(scorer, LinearScorer) and not action_set.derived:
            weights = scorer.get_weight_arrays(action_set.numeric_features, action_set.categories)
            return action_set.compute_linear_gains(weights, values, changes) / standardised.sd
        new_features = action_set.move_features(features.iloc[row_indices], changes)
        gains = scorer.score(new_features) - scorer.score(features)[row_indices]
        return gains * changes.any(axis=1) / standardised.sd


@jit_entry_point
def _mark_nondominated(row_indices: Indexes, is_primary: Bools, gains: Floats) -> Bools:
    """Return a mask of the actions to retain, given `gains` with shape (actions, scorers).

    Each row's primary actions, from the true scorer's frontier, come first and are all retained.
    The others follow in order of cost, and are tested against the last `DOMINANCE_WINDOW` of the
    null action and those retained among them.
    """
    is_retained, dominators = is_primary.copy(), np.empty(MAX_FRONTIER_LENGTH, np.intp)
    dominator_count = length = 0
    for action in range(len(row_indices)):
        if not action or row_indices[action] != row_indices[action - 1]:
            dominators[0], dominator_count, length = action, 1, 0
        if not is_primary[action] and length < MAX_FRONTIER_LENGTH:
            is_dominated, index = False, dominator_count
            while index > max(dominator_count - DOMINANCE_WINDOW, 0) and not is_dominated:
                index, is_dominated = index - 1, True
                for scorer in range(gains.shape[1]):
                    is_dominated &= (
                        gains[dominators[index], scorer] >= gains[action, scorer] - GAIN_TOLERANCE
                    )
            if not is_dominated:
                is_retained[action] = True
                dominators[dominator_count] = action
                dominator_count += 1
        length += is_retained[action]
    return is_retained
