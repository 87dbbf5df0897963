"""The constrained action space, in which each row has a frontier of actions (PFA Eq. 8)."""

from copy import copy
from typing import Any

import numpy as np
import pandas as pd

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.constrained.effects import ActionEffects
from fairveil.agents.actions.constrained.frontier import (
    CHANGES,
    DECLINED_GAIN,
    GAIN,
    ParetoFrontiers,
    SearchBounds,
)
from fairveil.agents.actions.cost_coefficients import CostCoefficients, CostShape
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.batching import check_action_count
from fairveil.agents.recourse.black_box import BlackBoxRecourseSolver
from fairveil.agents.recourse.intervals.leaf_masks import can_build_masks
from fairveil.agents.recourse.intervals.solver import IntervalRecourseSolver
from fairveil.agents.recourse.linear import LinearRecourseSolver
from fairveil.agents.recourse.multi_scorer import MultiScorerSolver, StandardisedScorer
from fairveil.agents.recourse.trees.solver import TreeRecourseSolver
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.mechanisms.scorers.base import SCORER_TYPE_NAMES, Scorer
from fairveil.mechanisms.scorers.trees import TreeScorer
from fairveil.mechanisms.typing import Floats, Indexes

SOLVER_CLASSES: dict[str, Any] = {
    "linear": LinearRecourseSolver,
    "trees": TreeRecourseSolver,
    "opaque": BlackBoxRecourseSolver,
}


class ConstrainedActionSpace:
    """The feasible actions of `action_set` on one scorer, with costs from `cost_function`.

    `state_cache` holds up to `state_cache_size` sets of feature states. It is shared with every
    space that is derived from this one.
    """

    effects: ActionEffects | None = None  # set by `add_effects`

    def __init__(
        self,
        scorer: Scorer,
        sd: float,
        action_set: ActionSet,
        cost_function: CostFunction,
        state_cache_size: int,
    ) -> None:
        self.action_set, self.cost_function = action_set, cost_function
        self.state_cache = LruCache(state_cache_size)
        self._solver_cache, self._frontier_cache = LruCache(64), LruCache(2)
        self._multi_scorer_cache = LruCache(3)
        self.solver = self._get_solver(scorer, sd)

    def add_effects(self, effects: ActionEffects) -> ConstrainedActionSpace:
        """Return a copy in which actions change qualification and exposure as `effects` says."""
        space = copy(self)
        space.effects, space._multi_scorer_cache = effects, LruCache(3)
        return space

    def round_search_bounds(self, search_bounds: SearchBounds) -> SearchBounds:
        """Round `search_bounds` outward for trees, so that similar weights share a slow search."""
        return (
            search_bounds.round_outward()
            if isinstance(self.solver, TreeRecourseSolver)
            else search_bounds
        )

    def get_shared_frontiers(
        self, key: Any, features: pd.DataFrame, groups: Indexes, search_bounds: SearchBounds
    ) -> ParetoFrontiers:
        """Return `build_frontiers` of `features`, cached under `key` if the scorer is trees.

        Frontiers on trees are valid at any noise, so the noise is not part of the cache key.
        """
        if not isinstance(self.solver, TreeRecourseSolver):
            return self.build_frontiers(features, groups, search_bounds)
        return self._frontier_cache.get_or_compute(
            (key, search_bounds._replace(noise=0)),
            lambda: self.build_frontiers(features, groups, search_bounds),
        )

    def add_candidates(
        self, true: StandardisedScorer, candidates: tuple[StandardisedScorer, ...]
    ) -> ConstrainedActionSpace:
        """Return the space of agents who believe that any of the `candidates` scorers may apply.

        Gains are measured on the `true` scorer. If no candidate differs, this returns `self`.
        """

        def build_space() -> ConstrainedActionSpace:
            space = copy(self)
            space.solver = MultiScorerSolver(true, candidates, self._get_solver)
            return space

        return (
            self
            if set(candidates) == {true}
            else self._multi_scorer_cache.get_or_compute((true, candidates), build_space)
        )

    @property
    def has_multiple_scorers(self) -> bool:
        """Whether any candidate's scorer differs from the true one."""
        return isinstance(self.solver, MultiScorerSolver)

    @property
    def uses_thresholds(self) -> bool:
        """Whether the solver saves work if `SearchBounds.thresholds` is given."""
        return self.action_set.has_formulas and not self.has_multiple_scorers

    def compute_score_offsets(self, features: pd.DataFrame) -> Floats:
        """Return each candidate's score minus the true score, with shape (rows, candidates).

        The result has no columns unless `has_multiple_scorers`.
        """
        return (
            self.solver.compute_score_offsets(features)
            if self.has_multiple_scorers
            else np.empty((len(features), 0))
        )

    def build_frontiers(
        self,
        features: pd.DataFrame,
        groups: Indexes,
        search_bounds: SearchBounds,
        search_budget: int = 1,
    ) -> ParetoFrontiers:
        """Return the frontier of each row of `features`. `search_budget` scales the work limits."""
        self.check_row_count(len(features))
        if (thresholds := search_bounds.thresholds) and len(groups):
            parts = [
                self.solver.build_frontiers(
                    features[groups == group],
                    search_bounds._replace(thresholds=(thresholds[group],)),
                    search_budget,
                )
                for group in np.unique(groups)
            ]
            return ParetoFrontiers.from_partition(parts, groups)
        frontiers = self.solver.build_frontiers(features, search_bounds, search_budget)
        if self.action_set.has_formulas or not self.action_set.decline_rules:
            return frontiers
        # No action changes a rule's result, so a declined row has only the null action.
        is_declined = self.action_set.decline_rules.find_declined(features)
        ones = np.ones(is_declined.sum(), np.intp)
        actions = np.zeros((len(ones), frontiers.actions.shape[1]))
        actions[:, GAIN] = actions[:, CHANGES + len(self.action_set.names) :] = DECLINED_GAIN
        parts = [
            frontiers.extract_rows(np.flatnonzero(~is_declined)),
            ParetoFrontiers.from_lengths(actions, ones, ones > 0),
        ]
        return ParetoFrontiers.from_partition(parts, is_declined)

    def copy_shared_frontiers(self, frontiers: ParetoFrontiers) -> ParetoFrontiers:
        """Return `frontiers` without shared slices, if an action's effects depend on its row."""
        starts, lengths = frontiers.starts, frontiers.lengths
        depends_on_row = self.effects and self.effects.depends_on_row
        if not depends_on_row or len(np.unique(starts)) == len(starts):
            return frontiers
        check_action_count(int(lengths.sum()), frontiers.actions.shape[1])
        return ParetoFrontiers.from_lengths(
            frontiers.flatten_actions()[1], lengths, frontiers.is_exact, frontiers.monotone_lengths
        )

    def check_row_count(self, row_count: int) -> None:
        """Raise `InputError` if `row_count` exceeds the solver's `max_rows`."""
        if row_count > self.solver.max_rows:
            raise InputError(
                f"menus are needed for {row_count:,} different rows, and with this kind of "
                f"scorer the limit is {self.solver.max_rows:,}.",
                key="population",
                hint="Use a sample of the rows, with population.size for more agents.",
            )

    def compute_cost_coefficients(
        self, shape: CostShape, weights: Floats, sd: float
    ) -> CostCoefficients:
        """Return each group's weight on an action's cost, which already reflects `shape`."""
        return CostCoefficients.from_cost_weights(weights)

    def get_improvement_rate(self) -> float:
        """Return 0, since each action carries its own change in qualification."""
        return 0

    def describe_actions(self, sd: float, max_gains: dict[str, float]) -> dict[str, Any]:
        """Return this space's entries in a run's record."""
        return {"moves": "feasible"}

    def get_state(self) -> dict[str, Any] | None:
        """Return None, since a saved model builds this space again from its scenario."""
        return None

    def _get_solver(self, scorer: Scorer, sd: float) -> Any:
        """Return the cached recourse solver for `scorer`, whose gains are divided by `sd`."""
        solver_class = SOLVER_CLASSES[SCORER_TYPE_NAMES[type(scorer)]]
        if self.action_set.has_formulas and solver_class is not BlackBoxRecourseSolver:
            is_too_large = isinstance(scorer, TreeScorer) and not can_build_masks(scorer)
            solver_class = BlackBoxRecourseSolver if is_too_large else IntervalRecourseSolver
        return self._solver_cache.get_or_compute(
            (scorer, sd), lambda: solver_class(scorer, sd, self.action_set, self.cost_function)
        )
