"""Frontiers of linear and tree scorers whose actions pass through formulas and decline rules."""

import numpy as np
import pandas as pd

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.constrained.frontier import (
    CHANGES,
    DECLINED_GAIN,
    GAIN,
    ParetoFrontiers,
    SearchBounds,
)
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.base import FullFrontierSolver, compute_affordable_bounds
from fairveil.agents.recourse.batching import (
    append_rows,
    copy_row,
    jit_entry_point,
    solve_in_batches,
)
from fairveil.agents.recourse.enumeration import MAX_EXACT_ACTIONS, count_feature_values
from fairveil.agents.recourse.intervals.archive import ActionArchive
from fairveil.agents.recourse.intervals.problem import RowProblem
from fairveil.agents.recourse.intervals.program import HIGH, LOW, ProgramCompiler
from fairveil.agents.recourse.intervals.score_bounds import ScoreBounder, load_fixed_inputs
from fairveil.agents.recourse.intervals.search import BoxQueue, search_row
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.scorers.trees import TreeScorer, encode_features
from fairveil.mechanisms.typing import Bools, Floats, Indexes

ROWS_PER_BATCH = 256
# The work limit of a row whose lattice is too large to be searched to the end.
SPLITS_PER_FEATURE, MIN_FEATURE_COUNT = 50, 3
ALL_GAINS_FACTOR = 4  # without thresholds, the whole frontier has to be refined


class IntervalRecourseSolver(FullFrontierSolver):
    """A frontier solver for one linear or tree `scorer`, whose gains are divided by `sd`."""

    max_rows = 2_000_000

    def __init__(
        self,
        scorer: LinearScorer | TreeScorer,
        sd: float,
        action_set: ActionSet,
        cost_function: CostFunction,
    ) -> None:
        super().__init__(action_set, cost_function)
        self._scorer, self._sd, self._compiler = scorer, sd, ProgramCompiler(action_set)
        self._limits = np.zeros((5, len(action_set.names)))
        self._limits.T[:] = -np.inf, np.inf, 1, 0, 1e-3  # so that categories are split first
        self._limits[:, : len(cost_function.scales)] = np.broadcast_arrays(
            action_set.lower_bounds,
            action_set.upper_bounds,
            action_set.steps,
            action_set.min_changes * isinstance(scorer, TreeScorer),
            cost_function.scales,
        )

    def build_frontiers(
        self, features: pd.DataFrame, search_bounds: SearchBounds, search_budget: int = 1
    ) -> ParetoFrontiers:
        """Return the frontier of each row of `features`. `search_budget` scales the work limits."""
        scorer, action_set = self._scorer, self.action_set
        values, scores = action_set.encode_features(features), scorer.score(features)
        low, high = compute_affordable_bounds(action_set, self.cost_function, values, search_bounds)
        split_limit = SPLITS_PER_FEATURE * max(values.shape[1], MIN_FEATURE_COUNT) * search_budget
        split_limit *= 1 if search_bounds.thresholds else ALL_GAINS_FACTOR
        # A lattice of n actions has at most n - 1 splits.
        action_counts = count_feature_values(action_set, low, high).prod(axis=1)
        max_splits = np.where(
            action_counts <= MAX_EXACT_ACTIONS, action_counts, split_limit
        ).astype(np.intp)
        roots = self._build_root_boxes(values, low, high)
        registers = self._compiler.compute_initial_registers(features)
        inputs = np.empty((len(features), 0))
        if isinstance(scorer, TreeScorer):
            inputs = encode_features(features, scorer.inputs, scorer.categories)

        def solve_batch(rows: slice) -> ParetoFrontiers:
            """Solve `rows`, with scratch arrays of their own."""
            problem = self._allocate_problem(search_bounds)
            queue = BoxQueue.from_sizes(int(max_splits[rows].max(initial=0)), values.shape[1])
            arrays = values, scores, roots, registers, inputs, max_splits
            return ParetoFrontiers.from_lengths(
                *_build_frontier_table(problem, queue, *(array[rows] for array in arrays))
            )

        batch_size = max(1, min(ROWS_PER_BATCH // search_budget, len(values) // 4 + 8))
        frontiers = solve_in_batches(solve_batch, len(values), batch_size, use_threads=True)
        gains = frontiers.actions[:, GAIN]
        is_declined = frontiers.is_declined
        gains[:] = (gains - np.repeat(scores, frontiers.lengths)) / self._sd
        gains[frontiers.starts[is_declined]] = DECLINED_GAIN
        return frontiers

    def _build_root_boxes(self, values: Floats, low: Floats, high: Floats) -> Floats:
        """Return each row's box of all actions, given the bounds on its numeric changes."""
        codes = values[:, low.shape[1] :]
        last_codes = [len(levels) - 1 for levels in self.action_set.categories.values()]
        roots = np.stack([np.c_[low, -codes], np.c_[high, last_codes - codes]], axis=1)
        is_tree = isinstance(self._scorer, TreeScorer)
        return self.action_set.drop_small_changes(roots) if is_tree else roots

    def _allocate_problem(self, search_bounds: SearchBounds) -> RowProblem:
        """Return the problem with arrays for one thread."""
        compiler, feature_count = self._compiler, len(self.action_set.names)
        return RowProblem(
            compiler.program,
            ScoreBounder.from_scorer(self._scorer, self.action_set, compiler),
            self.cost_function,
            ActionArchive.from_bounds(search_bounds, self._sd, feature_count),
            self._limits,
            values=np.zeros(feature_count),
            registers=np.zeros((len(compiler.dependencies), 2)),
            root=np.zeros((2, feature_count)),
            changes=np.zeros(feature_count),
            rng_state=np.zeros(1, np.uint64),
        )


@jit_entry_point
def _build_frontier_table(
    problem: RowProblem,
    queue: BoxQueue,
    values: Floats,
    scores: Floats,
    roots: Floats,
    registers: Floats,
    inputs: Floats,
    max_splits: Indexes,
) -> tuple[Floats, Indexes, Bools]:
    """Return the rows' concatenated frontiers, their lengths, and whether each is exact.

    The GAIN column holds each action's score.
    """
    table, used_count = np.empty((0, CHANGES + values.shape[1])), 0
    lengths, is_exact = np.zeros(len(values), np.intp), np.zeros(len(values), np.bool_)
    for row in range(len(values)):
        copy_row(values[row], problem.values)
        for end in (LOW, HIGH):
            copy_row(roots[row, end], problem.root[end])
            for register in range(registers.shape[1]):
                problem.registers[register, end] = registers[row, register]
        load_fixed_inputs(problem.bounder, inputs[row])
        is_exact[row] = search_row(problem, queue, scores[row], max_splits[row])
        lengths[row] = problem.archive.length[0]
        table = append_rows(table, used_count, problem.archive.actions, lengths[row])
        used_count += lengths[row]
    return table[:used_count], lengths, is_exact
