"""Shapley values that split a gap between two groups among a model's inputs or a policy's rules.

A gap is the protected group's weighted mean minus the reference group's.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairveil.mechanisms.metrics.intervals import Z_CRITICAL
from fairveil.mechanisms.typing import Bools, Floats, Indexes

CONTROL_BIN_COUNT = 20


class GroupRows(NamedTuple):
    """The positional indexes of a group's rows, and their weights, which sum to 1."""

    indexes: Indexes
    weights: Floats

    @classmethod
    def from_indexes(cls, indexes: Indexes, weights: Floats | None) -> GroupRows:
        """Return the rows `indexes` of a table whose rows have `weights`."""
        selected = np.ones(len(indexes)) if weights is None else weights[indexes]
        return cls(indexes, selected / selected.sum())

    def compute_mean(self, values: Floats | Bools) -> Floats:
        """Return the weighted mean of `values`, whose first axis has all rows of the table."""
        return self.weights @ values[self.indexes]


class GroupPair(NamedTuple):
    """The rows of a protected group and of its reference group."""

    protected: GroupRows
    reference: GroupRows

    def compute_gap(self, values: Floats | Bools) -> Floats:
        """Return the gap in `values`, whose first axis has all rows of the table."""
        return self.protected.compute_mean(values) - self.reference.compute_mean(values)


class Attribution(NamedTuple):
    """The terms of one gap, and the 95% margin of each term's Monte Carlo error."""

    terms: Floats
    margins: Floats

    @classmethod
    def from_estimates(cls, terms: Floats, variances: Floats, gap: float) -> Attribution:
        """Return `terms`, adjusted in proportion to their `variances` so that they sum to `gap`.

        If all `variances` are 0, the remainder is rounding error, and is split by magnitude.
        """
        shares = variances if variances.any() else np.abs(terms)
        remainder = (gap - terms.sum()) / (shares.sum() or 1)
        return cls(terms + shares * remainder, Z_CRITICAL * np.sqrt(variances))


def split_rejections(masks: Sequence[Bools]) -> Floats:
    """Return each row's Shapley values for its acceptance, as (row, mask).

    A row is rejected if any of `masks` is true. The masks that are true for a row are symmetric
    players and the others are null players, so each of the former gets an equal share of -1.
    """
    matrix = np.column_stack(masks)
    return -1.0 * matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)


def attribute_by_permutation(
    score_rows: Callable[[pd.DataFrame], Floats],
    inputs: pd.DataFrame,
    scores: Floats,
    pair: GroupPair,
    sample_size: int,
    rng: np.random.Generator,
) -> Attribution:
    """Estimate the Shapley value of each column of `inputs` for the gap in `scores`.

    A coalition's value is the mean score of a row that takes those inputs from a protected row,
    and the others from an independent reference row. Each of `sample_size` pairs of rows is
    evaluated along one random order of the inputs, and along its reverse.
    """
    targets, sources = (
        np.tile(_sample_systematically(rows, scores, sample_size, rng), 2) for rows in pair
    )
    input_count = inputs.shape[1]
    ranks = rng.random((sample_size, input_count)).argsort(axis=1)
    ranks = np.concatenate([ranks, input_count - 1 - ranks])
    path = [scores[sources]]
    for step in range(1, input_count):
        columns = {
            name: column.array.take(np.where(ranks[:, index] < step, targets, sources))
            for index, (name, column) in enumerate(inputs.items())
        }
        path.append(score_rows(pd.DataFrame(columns)))
    increments = np.diff([*path, scores[targets]], axis=0).T
    samples = np.take_along_axis(increments, ranks, 1).reshape(2, sample_size, -1).mean(axis=0)
    return Attribution.from_estimates(
        samples.mean(axis=0), samples.var(axis=0) / sample_size, float(pair.compute_gap(scores))
    )


def _sample_systematically(
    rows: GroupRows, scores: Floats, sample_size: int, rng: np.random.Generator
) -> Indexes:
    """Return shuffled row indexes at equally spaced weighted quantiles of `scores`."""
    order = np.lexsort((rng.random(len(rows.indexes)), scores[rows.indexes]))
    quantiles = (np.arange(sample_size) + rng.random()) / sample_size
    positions = rows.weights[order].cumsum().searchsorted(quantiles).clip(max=len(order) - 1)
    return rng.permutation(rows.indexes[order[positions]])


def sample_groups(
    groups: Sequence[GroupRows],
    row_count: int,
    max_row_count: int,
    min_size: int,
    rng: np.random.Generator,
) -> list[Indexes]:
    """Return a uniform sample of positions in each of `groups`, which may overlap.

    The samples have the largest common size limit, of at least `min_size`, at which their union has
    at most `max_row_count` of the table's `row_count` rows.
    """
    priorities, ranks = rng.random(row_count), np.full(row_count, row_count)
    orders = [priorities[rows.indexes].argsort() for rows in groups]
    for rows, order in zip(groups, orders, strict=True):
        np.minimum.at(ranks, rows.indexes[order], np.arange(len(order)))
    size = np.sort(ranks)[max_row_count] if max_row_count < row_count else row_count
    return [order[: max(size, min_size)] for order in orders]


def predict_contributions(inputs: pd.DataFrame, contributions: Floats, sampled: Indexes) -> Floats:
    """Return a control variate for all rows: the mean contribution in a bin of the input's values.

    `contributions` has shape (row, input), and is known only in the rows `sampled`.
    """
    predictions = np.empty(contributions.shape)
    for index, (_, column) in enumerate(inputs.items()):
        values = np.asarray(getattr(column.array, "codes", column), "f8")
        sorted_values = np.sort(values[sampled])  # NaN sorts last, and gets the last bin
        edges = np.unique([*sorted_values[:: -(-len(sampled) // CONTROL_BIN_COUNT)], np.nan])
        bins, bin_count = edges.searchsorted(values, "right"), len(edges) + 1
        totals = np.bincount(bins[sampled], contributions[sampled, index], bin_count)
        counts = np.bincount(bins[sampled], minlength=bin_count)
        predictions[:, index] = (totals / np.maximum(counts, 1))[bins]
    return predictions


def estimate_mean_contributions(
    rows: GroupRows, positions: Indexes, contributions: Floats, predictions: Floats
) -> tuple[Floats, Floats]:
    """Return the difference estimate of the mean `contributions` of `rows`, and its variance.

    `positions` index the sampled `rows`. If all are sampled, the mean is exact and its variance 0.
    """
    indexes, weights = rows.indexes[positions], rows.weights[positions]
    weights = weights / weights.sum()
    residuals = contributions[indexes] - predictions[indexes]
    mean_residual = weights @ residuals
    unsampled_share = 1 - len(positions) / len(rows.indexes)
    variances = unsampled_share * (weights**2 @ (residuals - mean_residual) ** 2)
    return rows.compute_mean(predictions) + mean_residual, variances
