"""The scorer for tree ensembles, which sums one leaf of each tree."""

from dataclasses import dataclass

import numba
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import logit

from fairveil.mechanisms.runtime.jit import jit_with_cache
from fairveil.mechanisms.runtime.threads import get_thread_pool
from fairveil.mechanisms.typing import Bools, Floats, Indexes

# The columns of `nodes`. INPUT is LEAF for a leaf, and MASK_OFFSET is NUMERIC for a numeric split.
INPUT, LEFT, RIGHT, IF_MISSING, MASK_OFFSET = range(5)
LEAF = NUMERIC = -1
MIN_PROBABILITY = 1e-6  # probabilities are clipped to this distance from 0 and 1
BATCH_SIZE = 1024


@dataclass(frozen=True, eq=False)
class TreeScorer:
    """A tree ensemble over the table's own features. The field names are keys in stored files.

    A number goes to the left child if it is at most the node's entry in `values`. Category `k` goes
    left if `goes_left[nodes[node, MASK_OFFSET] + k]` is true. A leaf's value is added to `base`.
    """

    inputs: list[str]
    categories: dict[str, list[str]]
    roots: NDArray[np.int32]
    nodes: NDArray[np.int32]
    values: Floats
    goes_left: Bools
    base: float
    # The leaves sum to a probability, as a forest's do, and not to log-odds.
    sums_to_chance: bool

    def score(self, features: pd.DataFrame, groups: Indexes | None = None) -> Floats:
        """Return the log-odds of each row of `features`."""
        return self.to_scores(
            self.sum_leaves(encode_features(features, self.inputs, self.categories))
        )

    def sum_leaves(self, matrix: Floats) -> Floats:
        """Return `base` plus the leaf values of each row of `matrix`, from `encode_features`."""
        sums = np.full(len(matrix), self.base)
        trees = self.roots, self.nodes, self.values, self.goes_left

        def add_batch(start: int) -> None:
            """Add the leaves of the batch of rows that begins at `start`."""
            rows = slice(start, start + BATCH_SIZE)
            _add_leaves(matrix[rows], *trees, sums[rows], np.empty((BATCH_SIZE, 2), np.uint32))

        list(get_thread_pool().map(add_batch, range(0, len(matrix), BATCH_SIZE)))
        return sums

    def to_scores(self, sums: Floats) -> Floats:
        """Convert the output of `sum_leaves` to log-odds."""
        return to_log_odds(sums) if self.sums_to_chance else sums


def to_log_odds(probabilities: Floats) -> Floats:
    """Return finite log-odds, rounded so that equal vote counts tie in any summation order."""
    return logit(np.round(probabilities, 13).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))


def encode_features(
    features: pd.DataFrame, inputs: list[str], categories: dict[str, list[str]]
) -> Floats:
    """Return `inputs` as a float matrix. A category is its index in `categories`, or else NaN."""
    matrix = np.empty((len(features), len(inputs)))
    for index, name in enumerate(inputs):
        if name in categories:
            column = features[name].astype("category").array
            codes = np.append(pd.Index(categories[name]).get_indexer(column.categories), -1)
            matrix[:, index] = np.where(codes < 0, np.nan, codes)[column.codes]
        else:
            matrix[:, index] = features[name].to_numpy("f8")
    return matrix


@numba.njit(_nrt=False, forceinline=True)
def select_child(node: int, row: Floats, nodes: NDArray, values: Floats, goes_left: NDArray) -> int:
    """Return the child of `node` for `row`. It is branchless, because splits are unpredictable."""
    value, mask_offset = row[nodes[node, INPUT]], nodes[node, MASK_OFFSET]
    is_present = value == value
    is_categorical = is_present & (mask_offset != NUMERIC)
    is_left_category = goes_left[
        is_categorical * (mask_offset + int(value if is_categorical else 0.0))
    ]
    goes_right = (is_categorical & (not is_left_category)) | (
        (not is_categorical) & (value > values[node])
    )
    return nodes[node, LEFT + goes_right + (IF_MISSING - LEFT) * (not is_present)]


@jit_with_cache(nogil=True, _nrt=False)
def _add_leaves(
    matrix: Floats,
    roots: NDArray,
    nodes: NDArray,
    values: Floats,
    goes_left: NDArray,
    sums: Floats,
    pending: NDArray,
) -> None:
    """Add each row's leaf values to `sums`. `pending` is a buffer of (row, node) pairs.

    All rows descend one level at a time, so that consecutive loads are independent.
    """
    for root in roots:
        pending_count = len(matrix)
        for row in range(pending_count):
            pending[row, 0], pending[row, 1] = row, root
        while pending_count and nodes[root, INPUT] != LEAF:
            remaining_count = 0
            for index in range(pending_count):
                row = pending[index, 0]
                node = select_child(pending[index, 1], matrix[row], nodes, values, goes_left)
                is_leaf = nodes[node, INPUT] == LEAF
                sums[row] += values[node] if is_leaf else 0.0
                pending[remaining_count, 0], pending[remaining_count, 1] = row, node
                remaining_count += not is_leaf
            pending_count = remaining_count
        for row in range(pending_count):  # only if the root is a leaf
            sums[row] += values[root]
