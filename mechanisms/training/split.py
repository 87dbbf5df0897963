"""Splits that are stratified by group and label, and keep each person's rows together."""

from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.metrics.confusion import Labels
from fairveil.mechanisms.typing import Bools, Indexes

HELD_OUT_FRACTION = 0.3
ROTATION_COUNT = 10  # of evenly spaced offsets, which together hold out each person three times


def split_rows_by_group(groups: Indexes) -> list[Indexes]:
    """Return the ascending row indexes of each group."""
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")
    return np.split(order, np.cumsum(np.bincount(groups))[:-1])


def select_held_out(
    groups: Indexes,
    labels: Labels,
    rng: np.random.Generator,
    person_ids: Indexes | None = None,
    offset: float = 0,
) -> Bools:
    """Return the mask that holds out 30% of the people in each stratum of group and label, rounded.

    A stratum of one person stays in training, unless its group consists of two or three such
    strata. `offset` rotates the shuffled order by that fraction, so that one seed can give
    complementary splits.
    """
    rank, size, stratum_offsets = _rank_within_strata(groups, labels, rng, person_ids)
    held_out = (rank - np.floor(offset * size)) % size < np.floor(HELD_OUT_FRACTION * size + 0.5)
    for group in np.flatnonzero(np.bincount(groups, held_out) == 0):
        strata = np.unique(stratum_offsets[groups == group])
        if len(strata) > 1:
            held_out |= stratum_offsets == rng.choice(strata)
    return held_out


def sample_stratified(
    groups: Indexes, labels: Labels, count: int, rng: np.random.Generator
) -> Bools:
    """Return a mask of about `count` rows: an equal fraction of each stratum, rounded up."""
    rank, size, _ = _rank_within_strata(groups, labels, rng)
    return rank < size * (count / len(rank))


def assign_folds(
    groups: Indexes,
    labels: Labels,
    fold_count: int,
    rng: np.random.Generator,
    person_ids: Indexes | None = None,
) -> Indexes:
    """Return each row's fold, assigned round-robin across the strata of group and label."""
    rank, _, stratum_offsets = _rank_within_strata(groups, labels, rng, person_ids)
    return (rank + stratum_offsets) % fold_count


def factorise_people(groups: Indexes, person_ids: Indexes) -> tuple[Indexes, Indexes]:
    """Number the distinct (person, group) pairs. Return each row's pair, and each pair's group."""
    group_count = groups.max() + 1
    unit_ids, keys = pd.factorize(person_ids.astype(np.int64) * group_count + groups)
    return unit_ids, keys % group_count


def count_people(groups: Indexes, person_ids: Indexes | None, group_count: int) -> Indexes:
    """Return the number of distinct people in each group."""
    person_groups = (
        groups if person_ids is None or not len(groups) else factorise_people(groups, person_ids)[1]
    )
    return np.bincount(person_groups, minlength=group_count)


def _rank_within_strata(
    groups: Indexes, labels: Labels, rng: np.random.Generator, person_ids: Indexes | None = None
) -> tuple[Indexes, Indexes, Indexes]:
    """Return each row's random rank in its stratum, and that stratum's size and offset.

    All three count people, and a person belongs to the stratum of their first row.
    """
    strata = (3 * groups + labels).astype(np.min_scalar_type(3 * groups.max() + 2))
    rows: Any = slice(None)
    if person_ids is not None:
        _, first_rows, rows = np.unique(person_ids, return_index=True, return_inverse=True)
        strata = strata[first_rows]
    shuffled = rng.permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    sizes = np.bincount(strata)
    offsets = np.cumsum(sizes) - sizes
    rank = np.empty(len(order), np.intp)
    rank[order] = np.arange(len(order)) - np.repeat(offsets, sizes)
    return rank[rows], sizes[strata[rows]], offsets[strata[rows]]
