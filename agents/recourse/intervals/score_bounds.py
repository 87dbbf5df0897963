"""Upper bounds on a linear or tree scorer over intervals of its inputs, exact on points."""

from typing import NamedTuple, Self

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.recourse.batching import INTERNAL_JIT_OPTIONS, jit_inline, jit_internal
from fairveil.agents.recourse.intervals.leaf_masks import LeafMasks, build_leaf_masks
from fairveil.agents.recourse.intervals.program import HIGH, LOW, ProgramCompiler
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.scorers.trees import MIN_PROBABILITY, TreeScorer
from fairveil.mechanisms.typing import Floats, Indexes

# The columns of `inputs`. A fixed input has no REGISTER. LEVEL_START is -1 for a number.
REGISTER, DEPENDENCIES, LEVEL_START = range(3)
FIXED = NUMERIC = -1
WEIGHT, MEDIAN = range(2)  # the columns of `weights`
NO_MASKS = LeafMasks(
    starts=np.zeros(1, np.intp),
    edges=np.zeros((0, 0)),
    at_or_above=np.zeros((0, 0), np.uint32),
    at_or_below=np.zeros((0, 0), np.uint32),
    leaf_values=np.zeros((0, 0)),
    tree_count=0,
)


class ScoreBounder(NamedTuple):
    """A scorer in the form that the bounds read, with one thread's scratch arrays."""

    inputs: NDArray[np.int64]
    varying: Indexes  # the inputs that have a register
    # By category of each mutable input: its weight, or else its code in the trees.
    levels: Floats
    weights: Floats  # (inputs, 2), for a linear scorer
    masks: LeafMasks
    tree_count: int  # 0 for a linear scorer
    base: Floats  # one element: the trees' base, or the current row's fixed terms
    sums_to_chance: bool
    row_mask: NDArray[np.uint32]  # the leaves that the row's fixed inputs allow
    box_mask: NDArray[np.uint32]  # those that the latest intervals allow too
    mask_rows: Indexes  # (inputs, 2): the rows of the latest intervals' ends, or -1 if unbounded
    best_values: Floats  # by tree

    @classmethod
    def from_scorer(
        cls, scorer: LinearScorer | TreeScorer, action_set: ActionSet, compiler: ProgramCompiler
    ) -> Self:
        """Return the bounder of `scorer`, which reads the registers of `compiler`."""
        inputs, weights = np.full((len(scorer.inputs), 3), FIXED), np.zeros((len(scorer.inputs), 2))
        levels: list[float] = []
        for index, name in enumerate(scorer.inputs):
            if (register := compiler.registers.get(name)) is None:
                continue
            categories = action_set.categories.get(name, ())
            start = len(levels) if categories else NUMERIC
            inputs[index] = register, compiler.dependencies[register], start
            if isinstance(scorer, TreeScorer):
                codes = {level: code for code, level in enumerate(scorer.categories.get(name, ()))}
                levels += [codes.get(category, np.nan) for category in categories]
            else:
                levels += [scorer.category_weights[name].get(level, 0.0) for level in categories]
                weights[index] = scorer.weights.get(name, 0.0), scorer.medians.get(name, 0.0)
        masks, base, sums_to_chance = NO_MASKS, 0.0, False
        if isinstance(scorer, TreeScorer):
            masks, base = build_leaf_masks(scorer), scorer.base
            sums_to_chance = bool(scorer.sums_to_chance)
        return cls(
            inputs,
            np.flatnonzero(inputs[:, REGISTER] != FIXED),
            np.array(levels, "f8"),
            weights,
            masks,
            masks.tree_count,
            np.full(1, base, "f8"),
            sums_to_chance,
            row_mask=np.zeros(len(masks.leaf_values), np.uint32),
            box_mask=np.zeros(len(masks.leaf_values), np.uint32),
            mask_rows=np.zeros((len(inputs), 2), np.intp),
            best_values=np.zeros(masks.tree_count),
        )


@jit_internal
def load_fixed_inputs(bounder: ScoreBounder, row: Floats) -> None:
    """Fill `row_mask` from the fixed inputs in `row`, which holds all the trees' inputs."""
    mask = bounder.row_mask
    for word in range(len(mask)):
        mask[word] = 0xFFFFFFFF
    for index in range(len(bounder.inputs) if bounder.tree_count else 0):
        if bounder.inputs[index, REGISTER] == FIXED:
            mask_row = _find_mask_row(bounder.masks, index, row[index])
            _intersect_masks(bounder.masks, mask_row, mask_row, mask)


@jit_inline
def set_linear_base(bounder: ScoreBounder, registers: Floats, score: float) -> None:
    """Set `base` so that a linear scorer gives `score` to the unchanged row in `registers`."""
    if not bounder.tree_count:
        bounder.base[0] = 0
        bounder.base[0] = score - compute_score_bound(bounder, registers)


@jit_internal
def compute_score_bound(bounder: ScoreBounder, registers: Floats) -> float:
    """Return an upper bound on the score, for the inputs' intervals in `registers`."""
    if not bounder.tree_count:
        total = bounder.base[0]
        for index in bounder.varying:
            total += _bound_linear_term(bounder, registers, index)[HIGH]
        return total
    mask, row_mask = bounder.box_mask, bounder.row_mask
    for word in range(len(mask)):
        mask[word] = row_mask[word]
    for index in bounder.varying:
        register, start = bounder.inputs[index, REGISTER], bounder.inputs[index, LEVEL_START]
        low, high = registers[register, LOW], registers[register, HIGH]
        if low < high and (start != NUMERIC or (low == -np.inf and high == np.inf)):
            bounder.mask_rows[index, LOW] = -1
            continue
        if start != NUMERIC:
            low = high = bounder.levels[start + int(low)]
        first = _find_mask_row(bounder.masks, index, low)
        last = _find_mask_row(bounder.masks, index, high) if low < high else first
        bounder.mask_rows[index, LOW], bounder.mask_rows[index, HIGH] = first, last
        _intersect_masks(bounder.masks, first, last, mask)
    total = bounder.base[0] + _sum_best_leaves(mask, bounder.masks.leaf_values, bounder.best_values)
    if not bounder.sums_to_chance:
        return total
    chance = min(max(np.rint(total * 1e13) / 1e13, MIN_PROBABILITY), 1 - MIN_PROBABILITY)
    return np.log(chance / (1 - chance))


@jit_inline
def measure_looseness(bounder: ScoreBounder, registers: Floats, index: int) -> float:
    """Return how much of the latest bound's slack is due to the width of input `index`.

    For trees, that is the number whose best leaf covers only a part of the input's interval.
    """
    if not bounder.tree_count:
        low, high = _bound_linear_term(bounder, registers, index)
        return min(high - low, 1e6)
    first, last = bounder.mask_rows[index, LOW], bounder.mask_rows[index, HIGH]
    if first < 0:
        return bounder.tree_count
    mask, count = bounder.box_mask, np.uint32(0)
    above, below = bounder.masks.at_or_above[last], bounder.masks.at_or_below[first]
    for word in range(len(mask) if first < last else 0):
        best_leaf = np.uint32(mask[word] & -mask[word])
        count = np.uint32(count + (np.uint32(best_leaf & ~(above[word] & below[word])) != 0))
    return float(count)


@jit_inline
def _bound_linear_term(bounder: ScoreBounder, registers: Floats, index: int) -> tuple[float, float]:
    """Return the interval of the term of input `index` in a linear scorer."""
    register, start = bounder.inputs[index, REGISTER], bounder.inputs[index, LEVEL_START]
    low, high = registers[register, LOW], registers[register, HIGH]
    if start != NUMERIC:
        smallest, largest = np.inf, -np.inf
        for level in range(start + int(low), start + int(high) + 1):
            smallest = min(smallest, bounder.levels[level])
            largest = max(largest, bounder.levels[level])
        return smallest, largest
    weight = bounder.weights[index, WEIGHT]
    if low != low or not weight:
        low = high = bounder.weights[index, MEDIAN]
    return min(weight * low, weight * high), max(weight * low, weight * high)


@jit_inline
def _find_mask_row(masks: LeafMasks, index: int, value: float) -> int:
    """Return the row of the masks for `value` of input `index`.

    The search has four ways, since the compiler gives a binary one unpredictable branches.
    """
    if value != value:
        return masks.starts[index + 1] - 1
    edges, start, stride = masks.edges[index], 0, masks.edges.shape[1] >> 2
    while stride:
        count = 0
        for part in range(1, 4):
            count += edges[np.uintp(start + part * stride - 1)] < value
        start, stride = start + count * stride, stride >> 2
    return masks.starts[index] + start


@jit_inline
def _intersect_masks(masks: LeafMasks, first: int, last: int, mask: NDArray[np.uint32]) -> None:
    """Clear the leaves of `mask` that no value in the rows from `first` to `last` reaches."""
    above, below = masks.at_or_above[first], masks.at_or_below[last]
    for word in range(len(mask)):
        mask[word] &= above[word] & below[word]


@numba.njit(**INTERNAL_JIT_OPTIONS, fastmath={"reassoc"})
def _sum_best_leaves(mask: NDArray[np.uint32], leaf_values: Floats, best_values: Floats) -> float:
    """Return the sum over the trees of the largest leaf in `mask`."""
    tree_count, total = len(best_values), 0.0
    if len(mask) == tree_count:
        for tree in range(tree_count):
            total += leaf_values[tree, trailing_zeros(mask[tree])]
        return total
    for start in range(0, len(mask), tree_count):
        words, values = mask[start:], leaf_values[start:]
        for tree in range(tree_count):
            value = values[tree, trailing_zeros(words[tree])]
            best_values[tree] = max(best_values[tree], value) if start else value
    for tree in range(tree_count):
        total += best_values[tree]
    return total
