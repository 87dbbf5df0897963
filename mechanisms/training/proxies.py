"""Proxy strength: the mutual information between a feature and the group (Rawls Eq. 11)."""

import numpy as np
import pandas as pd
from scipy.special import gammaln, xlogy

from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.mechanisms.typing import Floats, Indexes

BIN_COUNT = 10


def compute_proxy_strengths(features: pd.DataFrame, groups: Indexes) -> dict[str, float]:
    """Return each feature's mutual information with the group, over the group's entropy.

    The expected value for a shuffled column is subtracted, so an identifier scores 0 and not 1.
    """
    entropy_nats = compute_entropy_bits(groups) * np.log(2)
    return {
        name: _compute_adjusted_information(_discretise_column(features[name]), groups)
        / entropy_nats
        for name in features
    }


def compute_entropy_bits(groups: Indexes) -> float:
    """Return the entropy of the group indexes `groups`, in bits."""
    proportions = np.bincount(groups) / len(groups)
    return float(-xlogy(proportions, proportions).sum() / np.log(2))


def compute_bin_edges(values: Floats, bin_count: int) -> Floats:
    """Return the lowest value of each of up to `bin_count` quantile bins. Ties share a bin."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) <= bin_count:
        return distinct
    middle_ranks = np.cumsum(counts) - counts / 2
    return distinct[np.unique((bin_count * middle_ranks / counts.sum()).astype(int), True)[1]]


def _discretise_column(column: pd.Series) -> Indexes:
    """Return each row's category code or quantile bin. Missing numbers have their own bin."""
    if is_categorical(column):
        return column.cat.codes.to_numpy(np.intp)
    values = column.to_numpy("f8")
    bins = np.zeros(len(values), np.uint8)
    # With so few bins, this is faster than a binary search for each value.
    for edge in compute_bin_edges(values, BIN_COUNT):
        bins += values >= edge
    return bins.astype(np.intp)


def _compute_adjusted_information(bins: Indexes, groups: Indexes) -> float:
    """Return the mutual information of `bins` and `groups` in nats, minus its expected value."""
    row_count, group_count = len(groups), groups.max() + 1
    flat_counts = np.bincount(bins * group_count + groups, minlength=(bins.max() + 1) * group_count)
    table = flat_counts.reshape(-1, group_count)
    # Shuffling preserves the marginal totals, so only the Σ n log n term changes.
    expected = _compute_expected_n_log_n(table.sum(axis=1), table.sum(axis=0), row_count)
    return max(float(xlogy(table, table).sum() - expected) / row_count, 0.0)


def _compute_expected_n_log_n(bin_sizes: Indexes, group_sizes: Indexes, row_count: int) -> float:
    """Return the expected Σ n log n of a shuffled contingency table, with hypergeometric counts."""
    total = 0.0
    b, b_repeats = (column[:, None] for column in np.unique(group_sizes, return_counts=True))
    for a, a_repeats in zip(*np.unique(bin_sizes, return_counts=True), strict=True):
        half_width = int(8 * np.sqrt(a * b.max() / row_count)) + 12
        n = a * b // row_count + np.arange(-half_width, half_width + 1)
        # An impossible count puts a pole of gamma in the denominator, so its probability is 0.
        log_probability = (
            _compute_log_binomial(a, n)
            + _compute_log_binomial(row_count - a, b - n)
            - _compute_log_binomial(row_count, b)
        )
        n = np.maximum(n, 0)
        total += a_repeats * (b_repeats * np.exp(log_probability) * xlogy(n, n)).sum()
    return total


def _compute_log_binomial(n: int, k: Indexes) -> Floats:
    """Return the logarithm of the binomial coefficient of `n` and `k`."""
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
