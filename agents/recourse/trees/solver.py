"""Frontiers for tree ensembles: exact for rows with few cells, and by local search otherwise."""

import numpy as np
import pandas as pd

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.constrained.frontier import (
    CHANGES,
    COST,
    GAIN,
    ParetoFrontiers,
    SearchBounds,
)
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.base import FullFrontierSolver, compute_affordable_bounds
from fairveil.agents.recourse.batching import (
    append_rows,
    jit_entry_point,
    jit_internal,
    solve_in_batches,
)
from fairveil.agents.recourse.branch_and_bound import TRUNCATION_COUNT, SolverWorkspace
from fairveil.agents.recourse.trees.exhaustive import search_exhaustively
from fairveil.agents.recourse.trees.leaf_boxes import (
    OVERFLOW,
    BinnedEnsemble,
    LeafBoxes,
    build_boxes,
)
from fairveil.agents.recourse.trees.local_search import search_locally
from fairveil.agents.recourse.trees.pareto_archive import (
    LENGTH,
    MAX_ARCHIVE_LENGTH,
    MAX_PLANE_SIZE,
    RNG_STATE,
    WORK,
    ParetoArchive,
)
from fairveil.mechanisms.scorers.trees import TreeScorer, encode_features
from fairveil.mechanisms.typing import Bools, Floats, Indexes

ROWS_PER_BATCH = 256
MAX_EXHAUSTIVE_CELLS = 6_000_000  # per row
MAX_LOCAL_SEARCH_WORK = 800_000  # per row, in box visits or equivalent operations


class TreeRecourseSolver(FullFrontierSolver):
    """A frontier solver for one tree `scorer`, whose gains are divided by `sd`."""

    max_rows = 2_000_000

    def __init__(
        self, scorer: TreeScorer, sd: float, action_set: ActionSet, cost_function: CostFunction
    ) -> None:
        super().__init__(action_set, cost_function)
        self._scorer, self._sd, self._ensemble = (
            scorer,
            sd,
            BinnedEnsemble.from_scorer(scorer, action_set),
        )

    def build_frontiers(
        self, features: pd.DataFrame, search_bounds: SearchBounds, search_budget: int = 1
    ) -> ParetoFrontiers:
        """Return the frontier of each row of `features`. `search_budget` scales the work limits."""
        scorer, numeric_count = self._scorer, len(self.action_set.numeric_features)
        inputs = encode_features(features, scorer.inputs, scorer.categories)
        values = self.action_set.encode_features(features)
        work_limits = MAX_EXHAUSTIVE_CELLS * search_budget, MAX_LOCAL_SEARCH_WORK * search_budget
        low, high = compute_affordable_bounds(
            self.action_set, self.cost_function, values, search_bounds
        )
        change_bounds = np.hstack(
            [low, high, np.broadcast_to(self.action_set.min_changes, low.shape)]
        )

        def solve_batch(
            rows: slice, max_boxes: int = 4096 + 8 * len(scorer.roots)
        ) -> ParetoFrontiers:
            """Solve `rows`, and retry with more space if a row needs over `max_boxes` boxes."""
            boxes = LeafBoxes.from_ensemble(self._ensemble, max_boxes)
            archive = ParetoArchive.from_boxes(
                boxes, numeric_count, search_bounds.max_cost, search_bounds.max_cost_weight
            )
            actions, lengths, is_exact = _build_frontier_table(
                self._ensemble,
                self.cost_function,
                inputs[rows],
                values[rows],
                change_bounds[rows],
                work_limits,
                boxes,
                archive,
                SolverWorkspace.from_feature_count(numeric_count),
            )
            has_overflow = (lengths == OVERFLOW).any()
            return (
                solve_batch(rows, 8 * max_boxes)
                if has_overflow
                else ParetoFrontiers.from_lengths(actions, lengths, is_exact)
            )

        batch_size = max(1, min(ROWS_PER_BATCH // search_budget, len(values) // 4 + 8))
        frontiers = solve_in_batches(solve_batch, len(values), batch_size, use_threads=True)
        actions = frontiers.actions
        if scorer.sums_to_chance:
            initial_sums = np.repeat(scorer.sum_leaves(inputs), frontiers.lengths)
            actions[:, GAIN] = scorer.to_scores(initial_sums + actions[:, GAIN]) - scorer.to_scores(
                initial_sums
            )
        actions[:, GAIN] /= self._sd
        return self._drop_small_changes(frontiers, values, search_bounds)

    def _drop_small_changes(
        self, frontiers: ParetoFrontiers, values: Floats, search_bounds: SearchBounds
    ) -> ParetoFrontiers:
        """Zero the changes below `min_changes`, recompute their costs, and drop dominated actions.

        Such a change crosses no split. It only lowers the cost of a correlated feature's change.
        """
        changes = self.action_set.drop_small_changes(frontiers.actions[:, CHANGES:])
        if not (is_changed := (changes != frontiers.actions[:, CHANGES:]).any(axis=1)).any():
            return frontiers
        rows, actions = np.repeat(np.arange(len(values)), frontiers.lengths), frontiers.actions
        actions[:, CHANGES:] = changes
        actions[is_changed, COST] = self.cost_function.compute_costs(
            values[rows[is_changed]], changes[is_changed]
        )
        # Gains increase along a frontier, so any cheaper later action dominates.
        suffix_min = pd.Series(actions[::-1, COST]).groupby(rows[::-1]).cummin().to_numpy()[::-1]
        is_retained = actions[:, COST] <= np.where(
            is_changed, np.minimum(suffix_min, search_bounds.max_cost), suffix_min
        )
        return ParetoFrontiers.from_lengths(
            actions[is_retained], np.bincount(rows[is_retained]), frontiers.is_exact
        )


@jit_entry_point
def _build_frontier_table(
    ensemble: BinnedEnsemble,
    cost_function: CostFunction,
    inputs: Floats,
    values: Floats,
    change_bounds: Floats,
    work_limits: tuple[int, int],
    boxes: LeafBoxes,
    archive: ParetoArchive,
    workspace: SolverWorkspace,
) -> tuple[Floats, Indexes, Bools]:
    """Return the rows' concatenated frontiers, their lengths, and whether each is exact.

    Gains are differences of leaf sums. From the first row whose boxes do not fit, the lengths are
    OVERFLOW.
    """
    table, used_count = np.empty((0, CHANGES + values.shape[1])), 0
    lengths, is_exact = np.full(len(values), OVERFLOW), np.zeros(len(values), np.bool_)
    for row in range(len(values)):
        box_count = build_boxes(
            ensemble,
            cost_function,
            inputs[row],
            values[row],
            change_bounds[row],
            archive.max_cost,
            boxes,
        )
        if box_count == OVERFLOW:
            break
        is_exact[row] = _search_cells(
            cost_function, boxes, box_count, work_limits, archive, workspace
        )
        lengths[row] = archive.counters[LENGTH]
        table = append_rows(table, used_count, archive.actions, lengths[row])
        used_count += lengths[row]
    return table[:used_count], lengths, is_exact


@jit_internal
def _search_cells(
    cost_function: CostFunction,
    boxes: LeafBoxes,
    box_count: int,
    work_limits: tuple[int, int],
    archive: ParetoArchive,
    workspace: SolverWorkspace,
) -> bool:
    """Fill `archive` with one row's frontier, and return whether it is provably complete.

    Local search runs first, since its results let the exhaustive search prune more branches.
    """
    max_cells, max_local_work = work_limits
    feature_count, cell_count, null_action = len(boxes.current_cell), 1.0, archive.actions[0]
    archive.counters[LENGTH], archive.counters[WORK], archive.counters[RNG_STATE] = 1, 0, 1
    workspace.counters[TRUNCATION_COUNT] = 0
    for index in range(len(null_action)):
        null_action[index] = 0
    for feature in range(feature_count):
        null_action[CHANGES + feature_count + feature] = boxes.current_cell[feature]
        cell_count *= boxes.interval_counts[feature]
        index = feature
        while (
            index
            and boxes.interval_counts[archive.feature_order[index - 1]]
            > boxes.interval_counts[feature]
        ):
            archive.feature_order[index], index = archive.feature_order[index - 1], index - 1
        archive.feature_order[index] = feature
    if not box_count:
        return True
    plane_size = boxes.interval_counts[archive.feature_order[-1]] + 1
    plane_size *= boxes.interval_counts[archive.feature_order[-2]] + 1 if feature_count > 1 else 1
    is_exhaustive = cell_count <= max_cells and plane_size <= MAX_PLANE_SIZE
    search_locally(
        cost_function, boxes, box_count, max_local_work, not is_exhaustive, archive, workspace
    )
    if is_exhaustive and feature_count > 1:
        is_exhaustive = search_exhaustively(
            cost_function, boxes, box_count, max_cells, archive, workspace
        )
    return (
        is_exhaustive
        and not workspace.counters[TRUNCATION_COUNT]
        and archive.counters[LENGTH] < MAX_ARCHIVE_LENGTH
    )
