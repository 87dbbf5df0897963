"""Pruning of frontiers to the actions that some belief could make optimal in one round.

An action is pruned if another has at least its utility under every candidate, at every cost weight.
The acceptance probability of each remaining action under each candidate is precomputed, and is
shared by all agents in the feature state and by all rounds with the same parameters.
"""

from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.actions.constrained.best_response import (
    ACTION_FIELDS,
    ACTION_INDEX,
    COST,
    FRONTIER_FIELDS,
    GAIN,
    IS_DECLINED,
    MONOTONE_COUNT,
    PROBABILITIES,
    START,
    find_first_reaching,
)
from fairveil.agents.engine.cpu import linker
from fairveil.agents.engine.cpu_intrinsics import at
from fairveil.agents.engine.dtypes import Column, f32
from fairveil.agents.engine.odds import compute_probability
from fairveil.agents.recourse.batching import jit_entry_point, jit_inline, jit_internal
from fairveil.mechanisms.runtime.threads import get_thread_count, run_on_threads
from fairveil.mechanisms.typing import Bools, Floats, Indexes

Floats32 = NDArray[np.float32]
# Utility differences below this are left to the kernel, so that pruning changes no choice.
TIE_TOLERANCE = 1e-6
SATURATION_LOGIT = 17  # beyond this, the compute_probability function is 0 or 1 in float32
MIN_STATES_PER_THREAD = 4000  # with fewer, waking a thread costs more than it saves

_search_gain = jit_inline(find_first_reaching)
_compute_logistic = jit_inline(linker.link_function(compute_probability))


class PruningParameters(NamedTuple):
    """All that pruning depends on besides the frontiers. Arrays are indexed by group."""

    thresholds: Floats32  # (groups, candidates)
    inverse_temperature: float
    min_cost_weights: Floats  # relative to the utility of acceptance
    max_cost_weights: Floats

    @property
    def cache_key(self) -> bytes:
        """The bytes of all fields."""
        return np.concatenate([np.ravel(field) for field in self]).tobytes()


class PrunedFrontiers(NamedTuple):
    """The pruned frontiers of all feature states, in compressed sparse row layout.

    State `s` has `rows[starts[s]:starts[s + 1]]`, of which the first is the null action.
    """

    starts: NDArray[np.int64]
    rows: Floats32  # cost, gain, index in the frontier, then a probability per candidate

    @classmethod
    def from_tables(
        cls,
        tables: dict[str, NDArray],
        scores: Floats32,
        groups: Indexes,
        parameters: PruningParameters,
    ) -> PrunedFrontiers:
        """Prune the frontiers in the kernel's `tables`, in parallel.

        `scores` and `groups` have shape (feature states,).
        """

        part_count = max(1, min(get_thread_count(), len(scores) // MIN_STATES_PER_THREAD))

        def prune_part(part: int) -> PrunedFrontiers:
            """Prune the slice of feature states with index `part`."""
            states = slice(len(scores) * part // part_count, len(scores) * (part + 1) // part_count)
            frontiers = tables["frontiers"][FRONTIER_FIELDS * states.start :]
            return cls(
                *_prune_frontiers(
                    frontiers, tables["actions"], scores[states], groups[states], *parameters
                )
            )

        return cls.append_states(*run_on_threads(prune_part, part_count))

    def append_states(self, *suffixes: Self) -> Self:
        """Return these feature states followed by those of each of `suffixes`."""
        if not suffixes:
            return self
        parts = self, *suffixes
        offsets = accumulate((len(part.rows) for part in parts), initial=0)
        ends = [part.starts[1:] + offset for part, offset in zip(parts, offsets, strict=False)]
        rows = np.concatenate([part.rows for part in parts])
        return type(self)(np.concatenate([[0], *ends]), rows)

    def select_states(self, mask: Bools) -> Self:
        """Return the feature states where `mask` is true."""
        lengths = np.diff(self.starts)
        return type(self)(np.append(0, lengths[mask].cumsum()), self.rows[mask.repeat(lengths)])


@jit_entry_point
def _prune_frontiers(
    frontiers: NDArray[np.int32],
    actions: Floats32,
    scores: Floats32,
    groups: Indexes,
    thresholds: Floats32,
    inverse_temperature: float,
    min_cost_weights: Floats,
    max_cost_weights: Floats,
) -> tuple[NDArray[np.int64], Floats32]:
    """Return the `starts` and `rows` of a `PrunedFrontiers`, growing `rows` as needed."""
    starts = np.zeros(len(scores) + 1, np.int64)
    rows = np.empty((2 * len(scores), PROBABILITIES + thresholds.shape[1]), np.float32)
    # Both are cached per frontier, at the index of its first action.
    lengths = np.zeros(len(actions) // ACTION_FIELDS, np.int32)
    margins = np.zeros(len(lengths), np.float32)
    parameters = thresholds, f32(inverse_temperature), min_cost_weights, max_cost_weights
    arguments = (
        lengths,
        margins,
        min_cost_weights.min(),
        frontiers,
        actions,
        scores,
        groups,
        *parameters,
    )
    done_count = _prune_until_full(0, starts, rows, *arguments)
    while done_count < len(scores):
        extra_rows = len(rows) + frontiers[FRONTIER_FIELDS * done_count + MONOTONE_COUNT]
        rows = np.concatenate((rows, np.empty((extra_rows, rows.shape[1]), np.float32)))
        done_count = _prune_until_full(done_count, starts, rows, *arguments)
    return starts, rows[: starts[-1]]


@jit_internal
def _prune_until_full(
    done_count: int,
    starts: NDArray[np.int64],
    rows: Floats32,
    lengths: NDArray[np.int32],
    margins: Floats32,
    lowest_cost_weight: float,
    frontiers: NDArray[np.int32],
    actions: Floats32,
    scores: Floats32,
    groups: Indexes,
    thresholds: Floats32,
    inverse_temperature: float,
    min_cost_weights: Floats,
    max_cost_weights: Floats,
) -> int:
    """Prune from state `done_count` until `rows` might overflow, and return the new `done_count`.

    A state with no threshold within the margin of its reachable scores keeps only the null action,
    unless it is declined.
    """
    candidate_count = thresholds.shape[1]
    for state_index in range(done_count, len(scores)):
        first_row = starts[state_index]
        start = frontiers[FRONTIER_FIELDS * state_index + START]
        group = groups[state_index]
        frontier = at(actions, ACTION_FIELDS * start)
        is_declined = frontiers[FRONTIER_FIELDS * state_index + IS_DECLINED] > 0
        if not lengths[start]:
            lengths[start] = _compute_useful_length(
                frontier,
                frontiers[FRONTIER_FIELDS * state_index + MONOTONE_COUNT],
                is_declined,
                inverse_temperature,
                lowest_cost_weight,
            )
            margins[start] = _compute_margin(
                frontier, lengths[start], inverse_temperature, lowest_cost_weight
            )
        if first_row + lengths[start] > len(rows):
            return state_index
        group_thresholds = at(thresholds, group * candidate_count)
        output = at(rows, first_row * (PROBABILITIES + candidate_count))
        low = scores[state_index] - margins[start]
        high = (
            scores[state_index]
            + frontier[ACTION_FIELDS * (lengths[start] - 1) + GAIN]
            + margins[start]
        )
        is_near = is_declined
        for candidate in range(candidate_count):
            is_near |= (low <= group_thresholds[candidate]) & (group_thresholds[candidate] <= high)
        starts[state_index + 1] = first_row + _prune_frontier(
            frontier,
            lengths[start] if is_near else 1,
            is_declined,
            scores[state_index],
            group_thresholds,
            candidate_count,
            inverse_temperature,
            min_cost_weights[group],
            max_cost_weights[group],
            output,
        )
    return len(scores)


@jit_inline
def _compute_useful_length(
    frontier: Column, length: int, is_declined: bool, inverse_temperature: float, cost_weight: float
) -> int:
    """Return the length of the prefix of `frontier` that can hold an optimal action.

    Later actions are suboptimal at `cost_weight` even where the logistic curve is steepest. With
    `is_declined`, the null action is not on that curve, so it bounds no other.
    """
    if not inverse_temperature:
        return length
    max_slope, useful_length = inverse_temperature / 4, 1
    best_utility = -np.inf if is_declined else 0.0
    max_benefit = max_slope * frontier[ACTION_FIELDS * (length - 1) + GAIN]
    for index in range(1, length):
        weighted_cost = cost_weight * frontier[ACTION_FIELDS * index + COST]
        if max_benefit - weighted_cost < best_utility - TIE_TOLERANCE:
            break
        utility = max_slope * frontier[ACTION_FIELDS * index + GAIN] - weighted_cost
        if utility >= best_utility - TIE_TOLERANCE:
            best_utility, useful_length = max(best_utility, utility), index + 1
    return useful_length


@jit_inline
def _compute_margin(
    frontier: Column, length: int, inverse_temperature: float, cost_weight: float
) -> float:
    """Return how near to a threshold, in sd, an action must come to have positive net utility.

    At a logit of `±z`, the acceptance probability has a slope below `exp(-z)` per unit of logit.
    """
    max_ratio = 1.0
    for index in range(1, length):
        weighted_cost = cost_weight * frontier[ACTION_FIELDS * index + COST] - 2 * TIE_TOLERANCE
        if weighted_cost <= 0:
            return np.inf
        max_ratio = max(
            max_ratio, inverse_temperature * frontier[ACTION_FIELDS * index + GAIN] / weighted_cost
        )
    return np.log(max_ratio) / inverse_temperature if inverse_temperature else 0.0


@jit_inline
def _prune_frontier(
    frontier: Column,
    length: int,
    is_declined: bool,
    score: float,
    thresholds: Column,
    candidate_count: int,
    inverse_temperature: float,
    min_cost_weight: float,
    max_cost_weight: float,
    rows: Column,
) -> int:
    """Write the pruned `frontier` to the flat table `rows`, and return its number of rows.

    `rows` acts as a stack. An action is pushed if, at `min_cost_weight`, some candidate prefers it
    to both the top row and the null action. It replaces the rows that it dominates at
    `max_cost_weight`. After an action is rejected, binary search skips those that gain too little.
    """
    width, row_count, index, is_improving = PROBABILITIES + candidate_count, 1, 1, False
    _write_row(rows, frontier, 0, score, thresholds, candidate_count, inverse_temperature)
    if is_declined:
        for field in range(PROBABILITIES, width):
            rows[field] = 0
    while index < length:
        last_row, new_row = at(rows, (row_count - 1) * width), at(rows, row_count * width)
        extra_cost = min_cost_weight * (frontier[ACTION_FIELDS * index + COST] - last_row[COST])
        if not is_improving:
            target_score = _compute_target_score(
                last_row,
                extra_cost - 2 * TIE_TOLERANCE,
                thresholds,
                candidate_count,
                inverse_temperature,
            )
            if score + frontier[ACTION_FIELDS * (length - 1) + GAIN] < target_score:
                break
            if score + frontier[ACTION_FIELDS * index + GAIN] < target_score:
                index = _search_gain(frontier, index + 1, length, score, target_score)
                continue
        _write_row(
            new_row, frontier, index, score, thresholds, candidate_count, inverse_temperature
        )
        is_improving = _compute_max_advantage(
            new_row, last_row, width
        ) > extra_cost - TIE_TOLERANCE and (
            _compute_max_advantage(new_row, rows, width)
            > min_cost_weight * new_row[COST] - TIE_TOLERANCE
        )
        if is_improving:
            while row_count > 1 and _compute_max_advantage(
                last_row, new_row, width
            ) + TIE_TOLERANCE < max_cost_weight * (last_row[COST] - new_row[COST]):
                for field in range(width):
                    last_row[field] = new_row[field]
                row_count, last_row, new_row = row_count - 1, at(last_row, -width), last_row
            row_count += 1
        index += 1
    return row_count


@jit_inline
def _write_row(
    row: Column,
    frontier: Column,
    index: int,
    score: float,
    thresholds: Column,
    candidate_count: int,
    inverse_temperature: float,
) -> None:
    """Write action `index` of `frontier` to `row`, with its acceptance probabilities."""
    gain = frontier[ACTION_FIELDS * index + GAIN]
    row[COST], row[GAIN], row[ACTION_INDEX] = frontier[ACTION_FIELDS * index + COST], gain, index
    for candidate in range(candidate_count):
        margin = (score + gain) - thresholds[candidate]
        logit = margin * inverse_temperature
        is_saturated = not inverse_temperature or abs(logit) > SATURATION_LOGIT
        row[PROBABILITIES + candidate] = (
            f32(margin >= 0) if is_saturated else _compute_logistic(logit)
        )


@jit_inline
def _compute_max_advantage(row: Column, other_row: Column, width: int) -> float:
    """Return the maximum over candidates of the probability in `row` minus that in `other_row`."""
    advantage = row[PROBABILITIES] - other_row[PROBABILITIES]
    for field in range(PROBABILITIES + 1, width):
        advantage = max(advantage, row[field] - other_row[field])
    return advantage


@jit_inline
def _compute_target_score(
    row: Column,
    advantage: float,
    thresholds: Column,
    candidate_count: int,
    inverse_temperature: float,
) -> float:
    """Return the lowest score whose probability exceeds `row`'s by `advantage` for a candidate."""
    if advantage <= 0:
        return -np.inf
    target_score = np.inf
    for candidate in range(candidate_count):
        probability = row[PROBABILITIES + candidate] + advantage
        if probability < 1:
            margin = (
                np.log(probability / (1 - probability)) / inverse_temperature
                if inverse_temperature
                else 0.0
            )
            target_score = min(target_score, thresholds[candidate] + margin)
    return target_score
