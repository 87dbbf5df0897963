"""Exhaustive enumeration of actions, for rows that have few."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.special import expit

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.constrained.frontier import (
    COST,
    DECLINED_GAIN,
    GAIN,
    ParetoFrontiers,
    SearchBounds,
)
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.base import compute_affordable_bounds
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.typing import Floats, Indexes

MAX_ENUMERATED_ACTIONS = 1024  # per row
MAX_EXACT_ACTIONS = 100_000  # per row: through formulas, up to this many are searched completely
ACTIONS_PER_BATCH = 500_000
# Actions are scored in order of these shares of the largest cost, until no costlier one is useful.
COST_SHELLS = np.append(0, np.geomspace(1 / 256, 1, 9))


def count_feature_values(action_set: ActionSet, low: Floats, high: Floats) -> Floats:
    """Return how many values each feature can take, with shape (rows, mutable features).

    `low` and `high` bound the numeric changes. A continuous feature that can change counts as inf.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        counts = np.where(high > low, np.rint((high - low) / action_set.steps) + 1, 1)
    level_counts = list(map(len, action_set.categories.values()))
    return np.hstack([counts, np.tile(level_counts, (len(low), 1))])


def enumerate_changes(
    action_set: ActionSet, values: Floats, low: Floats, high: Floats
) -> tuple[Indexes, Floats]:
    """Return `(row_indices, changes)` for every change of `values` between `low` and `high`.

    A change's rank within its row is decoded as a mixed-radix number, with a digit per feature.
    """
    radices = count_feature_values(action_set, low, high).astype(int)
    action_counts = radices.prod(axis=1)
    row_indices = np.repeat(np.arange(len(values)), action_counts)
    ranks = np.arange(len(row_indices)) - (action_counts.cumsum() - action_counts)[row_indices]
    digits = (
        ranks[:, None] // (radices.cumprod(axis=1) // radices)[row_indices] % radices[row_indices]
    )
    steps = np.append(action_set.steps, np.ones(len(action_set.categories)))
    min_step_counts = np.rint(low / np.where(action_set.steps, action_set.steps, 1))
    return row_indices, (
        np.hstack([min_step_counts, -values[:, low.shape[1] :]])[row_indices] + digits
    ) * steps


@dataclass(frozen=True)
class ActionEnumerator:
    """A solver that calls `scorer` on every feasible action, so its frontiers are exact."""

    scorer: Scorer
    action_set: ActionSet
    cost_function: CostFunction

    def build_frontiers(
        self, features: pd.DataFrame, search_bounds: SearchBounds, sd: float
    ) -> ParetoFrontiers:
        """Return the frontier of each row of `features`, with gains divided by `sd`."""
        action_set, scores = self.action_set, self.scorer.score(features)
        null_scores = scores
        if action_set.has_formulas:
            null_scores = np.where(
                action_set.decline_rules.find_declined(features), DECLINED_GAIN, scores
            )
        max_costs = _compute_useful_costs(0.0, null_scores, search_bounds, sd)
        values = action_set.encode_features(features)
        rows = np.arange(len(values))
        row_parts, action_parts = [rows], [np.c_[0 * scores, null_scores, np.zeros_like(values)]]
        shells = COST_SHELLS if search_bounds.thresholds else COST_SHELLS[[0, -1]]
        for shell_min_cost, shell_max_cost in pairwise(search_bounds.max_cost * shells):
            bounds = search_bounds._replace(min_cost_weight=1 / shell_max_cost)
            low, high = compute_affordable_bounds(action_set, self.cost_function, values, bounds)
            rows = rows[max_costs[rows] > shell_min_cost]
            batches = count_feature_values(action_set, low[rows], high[rows]).prod(axis=1).cumsum()
            batches //= ACTIONS_PER_BATCH
            for batch in (rows[batches == index] for index in np.unique(batches)):
                indices, changes = enumerate_changes(
                    action_set, values[batch], low[batch], high[batch]
                )
                row_indices, changes = batch[indices], action_set.drop_small_changes(changes)
                costs = self.cost_function.compute_costs(values[row_indices], changes)
                in_shell = (costs > shell_min_cost) & (
                    costs <= np.minimum(shell_max_cost, max_costs[row_indices])
                )
                row_indices, actions = self._score_actions(
                    features, row_indices[in_shell], costs[in_shell], changes[in_shell]
                )
                useful_costs = _compute_useful_costs(
                    actions[:, COST], actions[:, GAIN], search_bounds, sd
                )
                np.minimum.at(max_costs, row_indices, useful_costs)
                row_parts.append(row_indices)
                action_parts.append(actions)
        rows, actions = _drop_dominated(np.concatenate(row_parts), np.vstack(action_parts))
        gains = actions[:, GAIN]
        gains[:] = np.where(gains == DECLINED_GAIN, gains, (gains - scores[rows]) / sd)
        return ParetoFrontiers.from_lengths(actions, np.bincount(rows), np.ones(len(values), bool))

    def _score_actions(
        self, features: pd.DataFrame, rows: Indexes, costs: Floats, changes: Floats
    ) -> tuple[Indexes, Floats]:
        """Return the rows and the nondominated feasible actions, with their scores as GAIN."""
        before = features.iloc[rows]
        after = self.action_set.move_features(before, changes)
        if self.action_set.has_formulas:
            mask = ~self.action_set.find_infeasible(before, after)
            rows, costs, changes, after = rows[mask], costs[mask], changes[mask], after[mask]
        return _drop_dominated(rows, np.c_[costs, self.scorer.score(after), changes])


def _drop_dominated(rows: Indexes, actions: Floats) -> tuple[Indexes, Floats]:
    """Sort `actions` by their `rows` and cost, and keep those that beat all cheaper ones."""
    order = np.lexsort((-actions[:, GAIN], actions[:, COST], rows))
    running_max = pd.Series(actions[order, GAIN]).groupby(rows[order]).cummax().to_numpy()
    is_first = np.diff(rows[order], prepend=-1) > 0
    order = order[is_first | (np.diff(running_max, prepend=-np.inf) > 1e-9)]
    return rows[order], actions[order]


def _compute_useful_costs(
    costs: Floats | float, scores: Floats, search_bounds: SearchBounds, sd: float
) -> Floats:
    """Return the cost above which no action is better than one with these `costs` and `scores`."""
    if not len(thresholds := search_bounds.get_sorted_thresholds()):
        return np.full(len(scores), search_bounds.max_cost)
    margins, noise = scores - thresholds[-1], search_bounds.noise * sd
    rejection = np.where(margins < 0, 1, expit(-margins / noise) if noise else 0)
    return costs + rejection * search_bounds.max_cost
