"""Feature states: the distinct current features of rows, each shared by any number of agents."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.agents.actions.constrained.action_space import ConstrainedActionSpace
from fairveil.agents.actions.constrained.effects import ActionBatch, ActionEffects
from fairveil.agents.actions.constrained.frontier import (
    CHANGES,
    COST,
    DECLINED_GAIN,
    GAIN,
    ParetoFrontiers,
    SearchBounds,
)
from fairveil.agents.actions.constrained.pruning import PrunedFrontiers, PruningParameters
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.mechanisms.typing import Bools, Floats, Indexes

# In sd. Keeps an action that ends exactly on a threshold from missing it by float32 rounding.
GAIN_EPSILON = 2e-6
# Saved in checkpoints under these names.
STORED_FIELDS = ("rows", "groups", "values", "offsets", "scores")
ARRAY_FIELDS = (*STORED_FIELDS, "score_offsets")


@dataclass(frozen=True, eq=False)
class FeatureStates:
    """The distinct feature states of a set of agents, each with its Pareto frontier.

    The first axis of every array field is the state, and `states` arguments index that axis. An
    `action_indices` argument is relative to the start of each state's frontier.
    """

    action_space: ConstrainedActionSpace
    search_bounds: SearchBounds
    base_features: pd.DataFrame
    rows: Indexes  # indices into `base_features`
    groups: Indexes
    values: Floats  # of the mutable features, which override those in `base_features`
    offsets: Floats  # the score minus the score of the features, in sd
    scores: NDArray[np.float32]
    frontiers: ParetoFrontiers
    score_offsets: Floats  # see `ConstrainedActionSpace.compute_score_offsets`
    # Shared by all instances that have the same `frontiers.actions`.
    table_cache: LruCache = field(default_factory=lambda: LruCache(1))
    cache: LruCache = field(default_factory=lambda: LruCache(12), init=False)

    def get_features(self, states: Indexes, values: Floats | None = None) -> pd.DataFrame:
        """Return all features of `states`, with the mutable ones set to `values` if given."""
        base_rows = self.base_features.iloc[self.rows[states]]
        return self.action_space.action_set.assign_values(
            base_rows, self.values[states] if values is None else values
        )

    def get_changes(self, states: Indexes, action_indices: Indexes) -> Floats:
        """Return the change to the mutable features of each state's selected action."""
        return self.frontiers.actions[
            self.frontiers.starts[states] + action_indices, CHANGES : self._changes_end
        ]

    @property
    def is_declined(self) -> Bools:
        """The mask of the states that a decline rule rejects unless they take an action."""
        return self.frontiers.is_declined

    def get_gains(self, indices: Indexes) -> Floats:
        """Return the gain in true score of `frontiers.actions[indices]`, declined or not."""
        gains = self.frontiers.actions[indices, GAIN]
        return np.where(gains == DECLINED_GAIN, 0, gains)

    def get_gain_offsets(self, indices: Any) -> Floats:
        """Return each candidate's gain minus the true gain, for `frontiers.actions[indices]`.

        The result has no columns unless the candidates have different scorers.
        """
        actions = self.frontiers.actions[indices]
        return actions[:, self._changes_end :] - actions[:, GAIN, None]

    def get_values_after(self, states: Indexes, action_indices: Indexes) -> Floats:
        """Return the values of the mutable features after each state's selected action."""
        return self.action_space.action_set.apply_action(
            self.values[states], self.get_changes(states, action_indices)
        )

    def compute_improvement(self, states: Indexes, changes: Floats) -> Floats:
        """Return the qualification that each row of `changes` adds in its entry of `states`."""
        return self._effects.compute_improvement(self._build_batch(states, changes))

    def search_frontiers(
        self,
        action_space: ConstrainedActionSpace,
        search_bounds: SearchBounds,
        features: pd.DataFrame | None = None,
    ) -> Self:
        """Return these states with new frontiers from `action_space`.

        A caller that already has the states' `features` can pass them to avoid rebuilding them.
        """
        features = self.get_features(np.arange(len(self.rows))) if features is None else features
        return replace(
            self,
            action_space=action_space,
            search_bounds=search_bounds,
            frontiers=action_space.copy_shared_frontiers(
                action_space.build_frontiers(features, self.groups, search_bounds)
            ),
            score_offsets=action_space.compute_score_offsets(features),
        )

    def select_states(self, states: Indexes) -> Self:
        """Return a subset that shares `frontiers.actions` and the tables built from all states."""
        subset = self._select_fields(states, self.frontiers.select_rows(states))
        return subset._replace_tables(self._action_tables[0])

    def extract_states(self, states: Indexes) -> Self:
        """Return a subset without the actions that only other states use."""
        subset = self._select_fields(states, self.frontiers.extract_rows(states))
        shifts = (self.frontiers.starts[states] - subset.frontiers.starts)[subset._find_owners()]
        indices = np.arange(len(shifts)) + shifts
        tables = self._action_tables[0]
        return subset._replace_tables({name: table[indices] for name, table in tables.items()})

    def concatenate_states(self, other: Self) -> Self:
        """Return these states followed by `other`, whose action space and bounds are retained."""
        arrays: Any = {
            name: np.concatenate([getattr(self, name), getattr(other, name)])
            for name in ARRAY_FIELDS
        }
        frontiers = ParetoFrontiers.from_parts([self.frontiers, other.frontiers])
        tables = self._action_tables[0]
        if frontiers.actions is not self.frontiers.actions:
            other_tables = other._action_tables[0]
            tables = {name: np.concatenate([tables[name], other_tables[name]]) for name in tables}
        return replace(other, frontiers=frontiers, **arrays)._replace_tables(tables)

    @property
    def exposures(self) -> NDArray[np.float32]:
        """Each state's exposure before any action."""
        features = self.get_features(np.arange(len(self.rows)))
        return features[self._effects.exposure].to_numpy("f4")

    @property
    def exposure_changes(self) -> NDArray[np.float32]:
        """The exposure that each of `frontiers.actions` adds."""
        return self._action_tables[0]["exposure_changes"]

    @cached_property
    def kernel_tables(self) -> dict[str, NDArray[Any]]:
        """The flattened tables that the kernel's action selection reads, by argument name."""
        frontiers, tables = self.frontiers, dict[str, NDArray[Any]](self._action_tables[0])
        tables.pop("exposure_changes", None)  # `ExposureTables` registers it
        if self.action_space.has_multiple_scorers:
            tables["score_offsets"] = self.score_offsets.astype("f4")
        extents = np.c_[
            frontiers.starts, frontiers.monotone_lengths, frontiers.lengths, self.is_declined
        ]
        tables["frontiers"] = extents.astype("i4")
        return {name: table.ravel() for name, table in tables.items()}

    def get_pruned_frontiers(self, parameters: PruningParameters) -> PrunedFrontiers:
        """Return the cached frontiers without the actions that `parameters` rule out."""
        return self.cache.get_or_compute(
            parameters.cache_key,
            lambda: PrunedFrontiers.from_tables(
                self.kernel_tables, self.scores, self.groups, parameters
            ),
        )

    def get_recourse_cost_bounds(self, thresholds: Floats) -> Floats:
        """Return bounds on each state's minimum cost of reaching its group's threshold.

        The result has shape (states, 2). The bounds differ where the frontier does not determine
        the cost, and `refine_recourse_costs` then computes it on demand.
        """

        def compute_bounds() -> Floats:
            gains = self._compute_shortfalls(thresholds)
            lower_bounds = self.action_space.solver.compute_cost_lower_bounds(
                self.frontiers, gains, self.search_bounds
            )
            upper_bounds = self.frontiers.lookup_costs(gains)
            return np.c_[np.where(self.is_declined, upper_bounds, lower_bounds), upper_bounds]

        return self.cache.get_or_compute(thresholds.tobytes(), compute_bounds)

    def refine_recourse_costs(
        self, cost_bounds: Floats, states: Indexes, thresholds: Floats
    ) -> None:
        """Set both `cost_bounds` of `states`, in place, to the solver's minimum cost."""
        gains = self._compute_shortfalls(thresholds)[states]
        costs = self.action_space.solver.compute_min_costs(
            self.get_features(states), gains, self.search_bounds
        )
        cost_bounds[states] = costs.clip(*cost_bounds[states].T)[:, None]

    def _select_fields(self, states: Indexes, frontiers: ParetoFrontiers) -> Self:
        """Return a copy with `frontiers`, and with each array field indexed by `states`."""
        return replace(
            self,
            frontiers=frontiers,
            **{name: getattr(self, name)[states] for name in ARRAY_FIELDS},
        )

    @property
    def _effects(self) -> ActionEffects:
        assert self.action_space.effects
        return self.action_space.effects

    def _build_batch(self, states: Indexes, changes: Floats) -> ActionBatch:
        """Return the actions `changes`, each of which starts from its entry of `states`."""
        return ActionBatch(self.base_features, self.rows, self.values, states, changes)

    def _find_owners(self) -> Indexes:
        """Return the first state that has each action. Every action must belong to some state."""
        first_states = np.unique(self.frontiers.starts, return_index=True)[1]
        return np.repeat(first_states, self.frontiers.lengths[first_states])

    def _replace_tables(self, tables: dict[str, NDArray[np.float32]]) -> Self:
        """Return these states with `tables` as the tables of `frontiers.actions`."""
        table_cache, actions = LruCache(1), self.frontiers.actions
        table_cache.get_or_compute(id(actions), lambda: (tables, actions))
        return replace(self, table_cache=table_cache)

    @cached_property
    def _action_tables(self) -> tuple[dict[str, NDArray[np.float32]], Floats]:
        """The action tables, and `frontiers.actions`, held so that its id is not reused."""
        actions = self.frontiers.actions
        return self.table_cache.get_or_compute(
            id(actions), lambda: (self._build_action_tables(), actions)
        )

    def _build_action_tables(self) -> dict[str, NDArray[np.float32]]:
        """Build the float32 table `actions`: each action's cost, gain and improvement.

        With multiple scorers, `gain_offsets` holds each action's gain offset for each candidate,
        followed by the running maximum of that candidate's gain. With an exposure,
        `exposure_changes` holds each action's change in it.
        """
        frontiers, actions = self.frontiers, self.frontiers.actions
        batch = self._build_batch(self._find_owners(), actions[:, CHANGES : self._changes_end])
        table = np.empty((len(actions), 3), "f4")
        table[:, COST], table[:, GAIN] = actions[:, COST], actions[:, GAIN] + GAIN_EPSILON
        table[:, CHANGES] = self._effects.compute_improvement(batch, actions[:, GAIN])
        table[frontiers.starts, GAIN] = 0
        tables = {"actions": table}
        if self._effects.exposure:
            tables["exposure_changes"] = self._effects.compute_exposure_changes(batch).astype("f4")
        if not self.action_space.has_multiple_scorers:
            return tables
        max_gains = (
            _compute_running_maxima(actions[:, self._changes_end :], frontiers) + 2 * GAIN_EPSILON
        )
        return tables | {
            "gain_offsets": np.hstack([self.get_gain_offsets(slice(None)), max_gains], dtype="f4"),
        }

    def _compute_shortfalls(self, thresholds: Floats) -> Floats:
        """Return the gain that each state needs to reach its group's threshold, or else 0.

        A declined state needs an action in any case, so its value can be negative.
        """
        shortfalls = thresholds.astype("f4")[self.groups].astype("f8") - self.scores
        min_gains = np.where(self.is_declined, DECLINED_GAIN / 2, (shortfalls > 0) * 1e-12)
        return np.maximum(shortfalls - GAIN_EPSILON, min_gains)

    @property
    def _changes_end(self) -> int:
        """The index after the last column of `frontiers.actions` that holds a feature change."""
        return CHANGES + self.values.shape[1]


def _compute_running_maxima(gains: Floats, frontiers: ParetoFrontiers) -> Floats:
    """Return the running maxima of `gains`, restarting at each end of a monotone prefix."""
    is_start = np.zeros(len(gains) + 1, bool)
    is_start[frontiers.starts] = is_start[frontiers.starts + frontiers.monotone_lengths] = True
    return pd.DataFrame(gains).groupby(is_start[:-1].cumsum()).cummax().to_numpy()
