"""The bootstrap and permutation tests, which sample counts because that is faster than rows."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import gammaln, softmax

from fairveil.mechanisms.metrics.confusion import Counts, Labels, count_label_values, safe_divide
from fairveil.mechanisms.metrics.intervals import Interval, compute_bca_interval
from fairveil.mechanisms.training.split import factorise_people
from fairveil.mechanisms.typing import Bools, Floats, Indexes

# A function of counts with shape (..., rule, group, label, decision).
Statistic = Callable[[Counts], Floats]
GroupSets = Sequence[list[int]]  # each a list of group indexes to pool

MAX_BATCH_DRAWS = 4_000_000
FINITE_DIFFERENCE_STEP = 1e-8


class Bootstrap:
    """A bootstrap of people, stratified by group, for several rules at once.

    People whose rows agree in label, weight and every decision share a *pattern*, and sampling each
    pattern's frequency is equivalent to sampling people. By default, each row is one person.
    With `exposures`, an accepted row counts its weight times its exposure.
    """

    def __init__(
        self,
        groups: Indexes,
        labels: Labels,
        decisions: Sequence[Bools],
        weights: Floats | None,
        person_ids: Indexes | None,
        resample_count: int,
        rng: np.random.Generator,
        exposures: Floats | None = None,
    ) -> None:
        self.resample_count, self.rng = resample_count, rng
        self.is_same_as_first = np.array([np.array_equal(rule, decisions[0]) for rule in decisions])
        self._shape = len(decisions), count_label_values(labels), 2
        key = 3 * groups.astype(np.int64) + labels
        for accepted in decisions:
            key = 2 * key + accepted
        if weights is not None:
            key = key * len(key) + pd.factorize(weights)[0]
        if exposures is not None:
            key = np.unique(key, return_inverse=True)[1] * len(key) + pd.factorize(exposures)[0]
        _, first_rows, frequencies = np.unique(key, return_index=True, return_counts=True)

        # The contribution of one row of each pattern to its group's counts.
        tables = np.zeros((len(first_rows), *self._shape))
        weight = 1 if weights is None else weights[first_rows] / weights.mean()
        for rule, accepted in enumerate(decisions):
            tables[
                np.arange(len(first_rows)), rule, 1 * labels[first_rows], 1 * accepted[first_rows]
            ] = weight
        if exposures is not None:
            tables[..., 1] *= exposures[first_rows, None, None]
        contributions, pattern_groups = tables.reshape(len(first_rows), -1), groups[first_rows]
        if person_ids is not None:
            contributions, pattern_groups, frequencies = _aggregate_by_person(
                contributions, key[first_rows].searchsorted(key), groups, person_ids
            )
        bounds = np.flatnonzero(np.diff(pattern_groups)) + 1
        self._patterns = list(
            zip(np.split(frequencies, bounds), np.split(contributions, bounds), strict=True)
        )
        self.person_counts = np.array([frequencies.sum() for frequencies, _ in self._patterns])
        self.counts = self._stack_groups(
            [frequencies @ contributions for frequencies, contributions in self._patterns]
        )
        by_rule = (
            (n, contributions.reshape(len(n), len(decisions), -1))
            for n, contributions in self._patterns
        )
        self.products = np.stack(
            [(n * values.transpose(1, 2, 0)) @ values.swapaxes(0, 1) for n, values in by_rule],
            axis=1,
        )

    @cached_property
    def resampled(self) -> Counts:
        """The resampled counts, with shape (resample, rule, group, label, decision)."""
        by_group = []
        for frequencies, contributions in self._patterns:
            batch_size = max(1, MAX_BATCH_DRAWS // len(frequencies))
            batches = np.diff([*range(0, self.resample_count, batch_size), self.resample_count])
            by_group.append(
                np.concatenate(
                    [self._sample_frequencies(frequencies, n) @ contributions for n in batches]
                )
            )
        return self._stack_groups(by_group)

    def _stack_groups(self, by_group: Sequence[Floats]) -> Counts:
        """Stack each group's flat counts into the shape (..., rule, group, label, decision)."""
        return np.stack([flat.reshape(*flat.shape[:-1], *self._shape) for flat in by_group], -3)

    def compute_interval(self, statistic: Statistic, group_sets: GroupSets) -> Interval:
        """Return the BCa interval of `statistic`, with each of `group_sets` pooled."""
        observed = statistic(pool_groups(self.counts, group_sets))
        resampled = statistic(pool_groups(self.resampled, group_sets))
        return compute_bca_interval(
            observed, resampled, self._compute_acceleration(statistic, group_sets)
        )

    def _sample_frequencies(
        self, frequencies: NDArray[np.int64], resample_count: int
    ) -> NDArray[np.int64]:
        """Return resampled `frequencies`, with shape (resample, pattern)."""
        size = int(frequencies.sum())
        if 10 * len(frequencies) < size or size < 1000:
            return self.rng.multinomial(size, frequencies / size, resample_count)
        # Most patterns are rare, so sampling people is faster.
        patterns = np.arange(len(frequencies)).repeat(frequencies)
        samples = (patterns[self.rng.integers(size, size=size)] for _ in range(resample_count))
        return np.array([np.bincount(sample, minlength=len(frequencies)) for sample in samples])

    def _compute_acceleration(self, statistic: Statistic, group_sets: GroupSets) -> Floats:
        """Return the BCa acceleration from the influence function, the limit of the jackknife."""
        counts = pool_groups(self.counts, group_sets)
        observed, epsilon = statistic(counts), FINITE_DIFFERENCE_STEP * counts[0].sum()
        perturbed = statistic(counts + epsilon * np.eye(counts.size).reshape(-1, *counts.shape))
        derivatives = np.nan_to_num(perturbed - observed).reshape(*counts.shape, -1)
        third_moment = second_moment = np.zeros(observed.size)
        for set_index, members in enumerate(group_sets):
            for frequencies, contributions in (self._patterns[group] for group in members):
                influence = contributions @ derivatives[:, set_index].reshape(-1, observed.size)
                influence -= frequencies @ influence / frequencies.sum()
                square = influence**2
                third_moment, second_moment = (
                    third_moment + frequencies @ (square * influence),
                    second_moment + frequencies @ square,
                )
        return np.nan_to_num(safe_divide(third_moment, 6 * second_moment**1.5)).reshape(
            observed.shape
        )


def _aggregate_by_person(
    contributions: Floats,
    row_patterns: Indexes,
    groups: Indexes,
    person_ids: Indexes,
) -> tuple[Floats, Indexes, Indexes]:
    """Return the contributions, groups and frequencies of the person-level patterns."""
    unit_ids, unit_groups = factorise_people(groups, person_ids)
    incidence = sparse.csr_array((np.ones(len(unit_ids), np.uint64), (unit_ids, row_patterns)))
    # A sum of random 64-bit integers hashes each person's multiset of row patterns.
    hashes = incidence @ np.random.default_rng(0).integers(
        2**64, size=len(contributions), dtype=np.uint64
    )
    _, first_units, frequencies = np.unique(hashes, return_index=True, return_counts=True)
    order = np.argsort(unit_groups[first_units], kind="stable")
    return (
        incidence[first_units[order]].astype("f8") @ contributions,
        unit_groups[first_units[order]],
        frequencies[order],
    )


def pool_groups(counts: Counts, group_sets: GroupSets) -> Counts:
    """Return `counts` with each of `group_sets` summed into one group."""
    return np.stack([counts[..., members, :, :].sum(axis=-3) for members in group_sets], axis=-3)


def sample_permutation_gaps(
    rate: Floats,
    size: Floats,
    permutation_count: int,
    rng: np.random.Generator,
    noise: Floats | None = None,
) -> Floats:
    """Return the gap in `rate` after each random permutation of the groups' `size` people.

    A permutation distributes the hits among the groups, which is one hypergeometric draw. `noise`
    is the standard deviation of any other random variation in each group's rate.
    """
    if np.isnan(rate).any():
        return np.full(permutation_count, np.nan)
    sizes = np.maximum(np.rint(size), 1).astype(np.int64)
    hits = rng.multivariate_hypergeometric(sizes, round(float(rate @ sizes)), permutation_count)
    return np.ptp(hits / sizes + (0 if noise is None else rng.normal(0, noise, hits.shape)), axis=1)


def compute_exact_p_value(rate: Floats, size: Floats) -> float:
    """Return the p-value of `sample_permutation_gaps` for two groups, over all permutations."""
    first_size, second_size = np.maximum(np.rint(size), 1)
    hit_count = round(float(rate @ (first_size, second_size)))
    first = np.arange(max(0, hit_count - second_size), min(first_size, hit_count) + 1)
    second = hit_count - first
    log_mass = -gammaln(np.add([first, first_size - first, second, second_size - second], 1)).sum(0)
    gaps = np.abs(first / first_size - second / second_size)
    # With weights, rounding can put the observed gap above that of every permutation.
    is_extreme = gaps >= min(np.ptp(rate), gaps.max()) - 1e-12
    return min(1.0, float(softmax(log_mass)[is_extreme].sum()))


def compute_p_value(observed: float, permuted: Floats) -> float:
    """Return the one-sided permutation p-value of `observed` (Rawls Eq. 17)."""
    extreme_count = np.count_nonzero(permuted >= observed - 1e-12)
    return np.nan if np.isnan(observed) else (1 + extreme_count) / (1 + len(permuted))
