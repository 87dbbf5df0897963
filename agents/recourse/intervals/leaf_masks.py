"""Bit masks of the leaves of a tree ensemble that each range of an input can reach.

This is the representation of QuickScorer (Lucchese et al. 2015), extended to intervals. The leaves
of a tree are sorted by decreasing value, so the lowest set bit of a mask is its best leaf.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairveil.mechanisms.scorers.trees import (
    IF_MISSING,
    INPUT,
    LEAF,
    LEFT,
    MASK_OFFSET,
    RIGHT,
    TreeScorer,
)
from fairveil.mechanisms.typing import Bools, Floats, Indexes

WORD_BITS = 32
TREE_COUNT_MULTIPLE = 32  # so that no loop over a mask ends in scalar instructions
MAX_MASK_WORDS = 2**25  # in each of the two tables

type Masks = NDArray[np.uint32]


class LeafMasks(NamedTuple):
    """The masks of an ensemble. Word `w` of tree `t` is at `w * tree count + t` in a mask.

    Input `i` has the rows from `starts[i]` to `starts[i + 1]`: one for each bin or category, and a
    last one for a missing value. A category's leaves are in both tables.
    """

    starts: Indexes
    edges: Floats  # (inputs, a power of 4): each bin's inclusive upper edge, padded with inf
    at_or_above: Masks  # (rows, words): the leaves with values in or above the bin
    at_or_below: Masks
    leaf_values: Floats  # (words, WORD_BITS + 1), padded with -inf
    tree_count: int  # with trees of value 0 as padding


class _Paths(NamedTuple):
    """Paths from a root, with the values of each input that follow them."""

    trees: Indexes
    nodes: Indexes
    first_bins: NDArray[np.int32]  # (paths, inputs)
    last_bins: NDArray[np.int32]
    allows_missing: Bools  # (paths, inputs)
    allows_category: Bools  # (paths, the categories of all inputs)

    def select_paths(self, selection: Bools | Indexes) -> _Paths:
        """Return a copy of the paths that `selection` indexes."""
        return _Paths._make(array[selection] for array in self)


def can_build_masks(scorer: TreeScorer) -> bool:
    """Return whether the masks of `scorer` are small enough, which a deep forest's are not."""
    is_leaf = scorer.nodes[:, INPUT] == LEAF
    word_count = len(scorer.roots) + 2 * is_leaf.sum() // WORD_BITS
    return bool(word_count * len(np.unique(scorer.values[~is_leaf])) <= MAX_MASK_WORDS)


@lru_cache(maxsize=2)
def build_leaf_masks(scorer: TreeScorer) -> LeafMasks:
    """Return the masks of `scorer`."""
    edges = [
        np.arange(len(scorer.categories[name]), dtype="f8")
        if name in scorer.categories
        else np.unique(np.append(scorer.values[scorer.nodes[:, INPUT] == index], np.inf))
        for index, name in enumerate(scorer.inputs)
    ]
    level_counts = [len(scorer.categories.get(name, ())) for name in scorer.inputs]
    level_starts = np.cumsum([0, *level_counts])
    paths = _list_leaf_paths(scorer, edges, level_starts)
    paths = paths.select_paths(np.lexsort((-scorer.values[paths.nodes], paths.trees)))
    ranks = np.arange(len(paths.trees)) - paths.trees.searchsorted(paths.trees)
    tree_count = len(scorer.roots) + -len(scorer.roots) % TREE_COUNT_MULTIPLE
    words, bits = ranks // WORD_BITS * tree_count + paths.trees, ranks % WORD_BITS
    word_count = (ranks.max() // WORD_BITS + 1) * tree_count
    leaf_values = np.full((word_count, WORD_BITS + 1), -np.inf)
    leaf_values[len(scorer.roots) : tree_count] = 0
    leaf_values[words, bits] = scorer.values[paths.nodes]

    def pack_leaves(rows: NDArray[np.integer], leaves: Indexes, row_count: int) -> Masks:
        """Return `row_count` masks, in which each of `leaves` is set in its entry of `rows`."""
        table = np.zeros((row_count, word_count), np.uint32)
        np.add.at(table, (rows, words[leaves]), (1 << bits[leaves]).astype(np.uint32))
        return table

    above, below = [], []
    for index, bin_count in enumerate(map(len, edges)):
        if level_counts[index]:
            levels = paths.allows_category[:, level_starts[index] : level_starts[index + 1]]
            codes, leaves = levels.T.nonzero()
            above.append(pack_leaves(codes, leaves, bin_count))
            below.append(above[-1])
        else:
            first, last = paths.first_bins[:, index], paths.last_bins[:, index]
            leaves = np.flatnonzero(first <= last)
            ending = pack_leaves(last[leaves], leaves, bin_count)
            above.append(np.bitwise_or.accumulate(ending[::-1])[::-1])
            below.append(np.bitwise_or.accumulate(pack_leaves(first[leaves], leaves, bin_count)))
        leaves = np.flatnonzero(paths.allows_missing[:, index])
        above.append(pack_leaves(0 * leaves, leaves, 1))
        below.append(above[-1])
    width = 4 ** int(np.ceil(np.log2(max(map(len, edges))) / 2))
    return LeafMasks(
        np.cumsum([0, *(len(values) + 1 for values in edges)]),
        np.array(
            [np.pad(values, (0, width - len(values)), constant_values=np.inf) for values in edges]
        ),
        np.vstack(above),
        np.vstack(below),
        leaf_values,
        tree_count,
    )


def _list_leaf_paths(scorer: TreeScorer, edges: list[Floats], level_starts: Indexes) -> _Paths:
    """Return every path to a leaf, extending all paths by one level at a time."""
    tree_count, nodes = len(scorer.roots), scorer.nodes
    split_bins = np.zeros(len(nodes), np.intp)
    for index, values in enumerate(edges):
        is_split = nodes[:, INPUT] == index
        split_bins[is_split] = values.searchsorted(scorer.values[is_split])
    last_bins = np.tile(np.array([len(values) - 1 for values in edges], np.int32), (tree_count, 1))
    paths = _Paths(
        np.arange(tree_count),
        scorer.roots.astype(np.intp),
        0 * last_bins,
        last_bins,
        np.ones(last_bins.shape, bool),
        np.ones((tree_count, level_starts[-1]), bool),
    )
    finished = []
    while len(paths.nodes):
        is_leaf = nodes[paths.nodes, INPUT] == LEAF
        finished.append(paths.select_paths(is_leaf))
        parents = paths.select_paths(~is_leaf)
        children = [
            _extend_paths(scorer, parents, side, split_bins, level_starts)
            for side in (LEFT, RIGHT, IF_MISSING)
        ]
        paths = _Paths(*map(np.concatenate, zip(*children, strict=True)))
    return _Paths(*map(np.concatenate, zip(*finished, strict=True)))


def _extend_paths(
    scorer: TreeScorer, paths: _Paths, side: int, split_bins: Indexes, level_starts: Indexes
) -> _Paths:
    """Return the paths to the child on `side`. For IF_MISSING, that is only a third child."""
    splits = scorer.nodes[paths.nodes]
    is_third_child = (splits[:, [LEFT, RIGHT]] != splits[:, [IF_MISSING]]).all(axis=1)
    paths = paths.select_paths(is_third_child | (side != IF_MISSING))
    splits = scorer.nodes[paths.nodes]
    inputs, bins = splits[:, INPUT], split_bins[paths.nodes]
    cells = np.arange(len(splits)), inputs
    paths.allows_missing[cells] &= splits[:, side] == splits[:, IF_MISSING]
    if side == RIGHT:
        paths.first_bins[cells] = np.maximum(paths.first_bins[cells], bins + 1)
    else:
        paths.last_bins[cells] = np.minimum(paths.last_bins[cells], bins if side == LEFT else -1)
    for index in np.unique(inputs[splits[:, MASK_OFFSET] >= 0]):
        start, stop = level_starts[index : index + 2]
        offsets = splits[inputs == index, MASK_OFFSET]
        goes_left = scorer.goes_left[offsets[:, None] + np.arange(stop - start)]
        is_followed = (goes_left == (side == LEFT)) & (side != IF_MISSING)
        paths.allows_category[inputs == index, start:stop] &= is_followed
    return paths._replace(nodes=splits[:, side].astype(np.intp))
