"""The best actions found for one row, and how much utility another action could add to them.

Actions are compared on cost and *value*. The value of a score rises at least as fast as the
probability of acceptance under any belief, so an action is within `2 * TOLERANCE` of utility of
another if it loses at most `TOLERANCE` in weighted cost and at most that in value.
"""

from typing import NamedTuple, Self

import numpy as np

from fairveil.agents.actions.constrained.frontier import CHANGES, COST, GAIN, SearchBounds
from fairveil.agents.recourse.batching import copy_row, jit_inline, jit_internal
from fairveil.mechanisms.typing import Floats, Indexes

TOLERANCE = 4.4e-4
MAX_ARCHIVE_LENGTH = 4096
# Added at each threshold, so that the cheapest action that reaches it is kept at any noise.
THRESHOLD_VALUE = 2.0
MIN_NOISE = 1e-7  # in sd: substitutes for zero noise where the thresholds are unknown
MIN_GAIN = 0.01  # in sd: between the actions that are kept only to guide the local search
VALUE = -1  # the column after an action's changes


class ActionArchive(NamedTuple):
    """One row's nondominated actions in order of cost. Their GAIN column holds the score."""

    actions: Floats
    length: Indexes  # one element
    max_useful_cost: Floats  # one element: no agent gains from a costlier action
    thresholds: Floats  # increasing, and empty if any score may be one
    noise: float  # in the scorer's units, as are `thresholds` and `min_gain`
    min_gain: float
    max_cost: float
    max_cost_weight: float

    @classmethod
    def from_bounds(cls, search_bounds: SearchBounds, sd: float, feature_count: int) -> Self:
        """Allocate an archive for a scorer with this `sd`."""
        thresholds = search_bounds.get_sorted_thresholds()
        return cls(
            np.zeros((MAX_ARCHIVE_LENGTH, CHANGES + feature_count + 1)),
            np.zeros(1, np.intp),
            np.zeros(1),
            thresholds,
            sd * max(search_bounds.noise, 0.0 if len(thresholds) else MIN_NOISE),
            sd * MIN_GAIN,
            search_bounds.max_cost,
            float(search_bounds.max_cost_weight),  # an int would compile the solver again
        )


@jit_inline
def compute_value(archive: ActionArchive, score: float) -> float:
    """Return the sum of the acceptance curves at `score`, or else their steepest tangent."""
    if not len(archive.thresholds):
        return score / (4 * archive.noise)
    value = 0.0
    for threshold in archive.thresholds:
        value += THRESHOLD_VALUE * (score >= threshold)
        if archive.noise:
            value += 1 / (1 + np.exp((threshold - score) / archive.noise))
    return value


@jit_inline
def get_cost_weight(archive: ActionArchive, cost: float) -> float:
    """Return the largest cost weight at which an action of this `cost` can be worth taking."""
    return min(archive.max_cost_weight, 1 / cost)


@jit_inline
def compute_regret(archive: ActionArchive, cost: float, value: float) -> float:
    """Return the least by which any archived action is worse in weighted cost or in value."""
    actions, weight = archive.actions, get_cost_weight(archive, cost)
    low, high = 0, archive.length[0]
    while low < high:  # finds the first action that loses more in cost than in value
        middle = (low + high) >> 1
        if weight * (actions[middle, COST] - cost) < value - actions[middle, VALUE]:
            low = middle + 1
        else:
            high = middle
    regret = weight * (archive.max_useful_cost[0] - cost)
    if low < archive.length[0]:
        regret = min(regret, weight * (actions[low, COST] - cost))
    return min(regret, value - actions[low - 1, VALUE]) if low else regret


@jit_inline
def find_first_reaching(archive: ActionArchive, column: int, value: float) -> int:
    """Return the index of the first action whose `column` is at least `value`, or the length."""
    low, high = 0, archive.length[0]
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if archive.actions[middle, column] < value else (low, middle)
    return low


@jit_inline
def is_improvement(archive: ActionArchive, cost: float, score: float) -> bool:
    """Return whether an action adds enough utility, or enough score to guide the local search."""
    cheaper_score = archive.actions[find_first_reaching(archive, COST, cost) - 1, GAIN]
    if score <= cheaper_score or archive.length[0] == MAX_ARCHIVE_LENGTH:
        return False
    if score > cheaper_score + archive.min_gain and archive.length[0] < MAX_ARCHIVE_LENGTH // 2:
        return True
    return compute_regret(archive, cost, compute_value(archive, score)) > TOLERANCE / 8


@jit_inline
def drop_useless_actions(archive: ActionArchive) -> None:
    """Remove the actions that have almost no more value than a cheaper one, or cost too much."""
    actions, length = archive.actions, 1
    for index in range(1, archive.length[0]):
        adds_value = actions[index, VALUE] > actions[length - 1, VALUE] + TOLERANCE / 8
        if adds_value and actions[index, COST] <= archive.max_useful_cost[0]:
            copy_row(actions[index], actions[length])
            length += 1
    archive.length[0] = length


@jit_internal
def insert_action(archive: ActionArchive, cost: float, score: float, changes: Floats) -> None:
    """Insert an action that no cheaper one dominates, and remove those that it dominates."""
    actions, length, value = archive.actions, archive.length[0], compute_value(archive, score)
    start = stop = find_first_reaching(archive, COST, cost)
    if start < length and actions[start, COST] == cost and actions[start, GAIN] >= score:
        return
    while stop < length and actions[stop, GAIN] <= score:
        stop += 1
    shift = start + 1 - stop
    for offset in range(length - stop if shift else 0):
        index = length - 1 - offset if shift > 0 else stop + offset
        copy_row(actions[index], actions[index + shift])
    archive.length[0] = length + shift
    actions[start, COST], actions[start, GAIN], actions[start, VALUE] = cost, score, value
    for feature in range(len(changes)):
        actions[start, CHANGES + feature] = changes[feature]
    if len(archive.thresholds) and score >= archive.thresholds[-1]:
        margin = score - archive.thresholds[-1]
        rejection = 1 / (1 + np.exp(margin / archive.noise)) if archive.noise else 0.0
        useful_cost = cost + rejection * archive.max_cost
        archive.max_useful_cost[0] = min(archive.max_useful_cost[0], useful_cost)
