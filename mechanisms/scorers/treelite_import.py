"""Conversion of a Treelite model to a `TreeScorer` over the table's own features."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairveil.mechanisms.scorers.trees import (
    IF_MISSING,
    INPUT,
    LEAF,
    LEFT,
    MASK_OFFSET,
    NUMERIC,
    RIGHT,
    TreeScorer,
)
from fairveil.mechanisms.typing import Bools, Floats, Indexes

MAX_SEARCH_POINTS = 10_000  # the maximum number of rows to encode in one call
LESS_THAN, CATEGORY_TEST = 2, 2  # Treelite's codes for the operator `<` and for a node type


class ModelColumn(NamedTuple):
    """The mapping from one feature to one input column of a tree model."""

    feature: int
    # the column's value for each category, if categorical
    by_category: Floats | None = None
    slope: float = 1.0  # otherwise the column is affine in a feature that is not missing
    intercept: float = 0.0
    if_missing: float = np.nan


# Maps a feature's values and a column index to that column's exact values.
ColumnEncoder = Callable[[Floats, int], Floats]


def convert_treelite_model(
    model: Any,
    columns: list[ModelColumn],
    inputs: list[str],
    categories: dict[str, list[str]],
    single_precision: bool = False,
    encode: ColumnEncoder | None = None,
) -> TreeScorer:
    """Return the scorer of a Treelite `model`, whose score rises with its second class.

    `single_precision` says that the model rounds its inputs to float32. With `encode`, the split
    values are exact and not just estimated from `columns`.
    """
    header, splits = model.get_header_accessor(), _FlatNodes(model, single_precision)
    nodes = np.full((len(splits.left), 5), LEAF, np.int32)
    nodes[:, LEFT], nodes[:, RIGHT] = splits.left, splits.right
    # The initial mask makes index 0 readable, which `select_child` needs for numeric splits.
    values, category_masks = splits.leaf_values.copy(), [np.zeros(1, bool)]
    for index, column in enumerate(columns):
        node_indexes = np.flatnonzero((splits.column == index) & (splits.left >= 0))
        nodes[node_indexes, INPUT] = column.feature
        missing_left = splits.evaluate_splits(node_indexes, np.array([column.if_missing]))[:, 0]
        nodes[node_indexes, IF_MISSING] = np.where(
            missing_left, splits.left[node_indexes], splits.right[node_indexes]
        )
        if column.by_category is not None:
            mask_offset = sum(map(len, category_masks))
            nodes[node_indexes, MASK_OFFSET] = mask_offset + len(column.by_category) * np.arange(
                len(node_indexes)
            )
            category_masks.append(splits.evaluate_splits(node_indexes, column.by_category).ravel())
        elif not column.slope:  # a constant, or a missing-value indicator
            left = splits.evaluate_splits(node_indexes, np.array([column.intercept]))[:, 0]
            nodes[node_indexes, MASK_OFFSET], values[node_indexes] = (
                NUMERIC,
                np.where(left, np.inf, -np.inf),
            )
        else:
            nodes[node_indexes, MASK_OFFSET] = NUMERIC
            values[node_indexes] = _convert_split_values(
                splits.max_left_values[node_indexes], column, index, encode
            )
            if column.slope < 0:
                nodes[node_indexes, LEFT], nodes[node_indexes, RIGHT] = (
                    splits.right[node_indexes],
                    splits.left[node_indexes],
                )
    is_averaged = bool(header.get_field("average_tree_output")[0])
    sigmoid_slope = float(header.get_field("sigmoid_alpha")[0])
    values[splits.left < 0] *= sigmoid_slope / (model.num_tree if is_averaged else 1)
    base = sigmoid_slope * float(header.get_field("base_scores")[-1])
    sums_to_probability = header.get_field("postprocessor") == "identity_multiclass"
    return TreeScorer(
        inputs,
        categories,
        splits.roots,
        nodes,
        values,
        np.concatenate(category_masks),
        base,
        sums_to_probability,
    )


def _convert_split_values(
    split_values: Floats, column: ModelColumn, index: int, encode: ColumnEncoder | None
) -> Floats:
    """Return, for each split value of a model's column, the highest feature value below the split.

    An optimal move ends directly beside a split, so the boundary is searched for to the last bit.
    """
    if not (encode and len(split_values)):
        return (split_values - column.intercept) / column.slope
    distinct, inverse = np.unique(split_values, return_inverse=True)
    estimates = (distinct - column.intercept) / column.slope
    pending = np.flatnonzero(np.abs(estimates) < 1e30)
    if (column.slope, column.intercept) == (1, 0) and len(pending):
        # The column is the feature itself, unless it is rounded to single precision on the way.
        neighbours = np.nextafter(estimates[pending], np.inf)
        if np.array_equal(encode(neighbours, index), neighbours):
            return split_values

    def is_lower(values: Floats, rows: Indexes) -> Bools:
        """Return whether each feature value lies on the lower side of its row's split."""
        encoded = encode(values.ravel(), index).reshape(values.shape)
        return (encoded <= distinct[rows, None]) == (column.slope > 0)

    for relative_error in (1e-14, 1e-10, 1e-5):  # the last is for single-precision arithmetic
        if not len(pending):
            break
        radius = relative_error * (
            np.abs(estimates[pending]) + abs(column.intercept / column.slope)
        )
        brackets = estimates[pending, None] + np.outer(radius + 1e-300, [-1, 1])
        is_valid = (is_lower(brackets, pending) == [True, False]).all(axis=1)
        rows, (low, high) = pending[is_valid], _flip_negatives(brackets[is_valid].view("i8")).T
        pending = pending[~is_valid]
        while len(active := np.flatnonzero(low + 1 < high)):
            count = int(np.clip(MAX_SEARCH_POINTS // len(active), 2, 256))
            step = np.maximum(high[active] // count - low[active] // count, 1)
            points = low[active, None] + step[:, None] * np.arange(1, count)
            points = np.minimum(points, high[active, None] - 1)
            lower = is_lower(_flip_negatives(points).view("f8"), rows[active])
            low[active] = np.where(lower, points, low[active, None]).max(axis=1)
            high[active] = np.where(lower, high[active, None], points).min(axis=1)
        estimates[rows] = _flip_negatives(low).view("f8")
    return estimates[inverse]


def _flip_negatives(bits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Convert between the bits of doubles and integers that sort as those doubles do."""
    return bits ^ ((bits >> 63) & np.iinfo("i8").max)


class _FlatNodes:
    """The nodes of all trees in flat arrays, in the units of the model's own columns."""

    def __init__(self, model: Any, single_precision: bool) -> None:
        trees = [model.get_tree_accessor(index) for index in range(model.num_tree)]
        sizes = [len(tree.get_field("cleft")) for tree in trees]

        def concatenate_field(name: str) -> NDArray[Any]:
            return np.concatenate([tree.get_field(name) for tree in trees])

        def compute_offsets(name: str) -> Indexes:
            """Return, for each node, where its tree starts in the concatenated field `name`."""
            lengths = [len(tree.get_field(name)) for tree in trees]
            return np.repeat(np.cumsum(lengths) - lengths, sizes)

        node_offsets = compute_offsets("cleft")
        self.roots = np.unique(node_offsets).astype(np.int32)
        self.left, self.right = (
            np.where(children < 0, LEAF, children + node_offsets)
            for children in map(concatenate_field, ("cleft", "cright"))
        )
        self.column, self._missing_left = (
            concatenate_field("split_index"),
            concatenate_field("default_left") > 0,
        )
        self.leaf_values = concatenate_field("leaf_value").astype("f8")
        if len(vectors := concatenate_field("leaf_vector")):  # a probability for each class
            last = (
                concatenate_field("leaf_vector_end").astype(np.intp)
                - 1
                + compute_offsets("leaf_vector")
            )
            self.leaf_values = vectors[last].astype("f8")
        self.max_left_values = _compute_max_left_values(
            concatenate_field("threshold").astype("f8"),
            concatenate_field("cmp") == LESS_THAN,
            single_precision,
        )
        self._is_categorical = concatenate_field("node_type") == CATEGORY_TEST
        self._category_lists = concatenate_field("category_list")
        self._list_goes_right = concatenate_field("category_list_right_child")
        self._list_starts, self._list_stops = (
            concatenate_field(f"category_list_{end}").astype(np.intp)
            + compute_offsets("category_list")
            for end in ("begin", "end")
        )

    def evaluate_splits(self, nodes: Indexes, values: Floats) -> Bools:
        """Return a mask of shape (`nodes`, `values`) that is true where the value goes left."""
        left = values <= self.max_left_values[nodes, None]
        for row in np.flatnonzero(self._is_categorical[nodes]):
            node = nodes[row]
            categories = self._category_lists[self._list_starts[node] : self._list_stops[node]]
            left[row] = (values[:, None] == categories).any(axis=1) != self._list_goes_right[node]
        return np.where(np.isnan(values), self._missing_left[nodes, None], left)


def _compute_max_left_values(
    split_values: Floats, is_strict: Bools, single_precision: bool
) -> Floats:
    """Return the highest double that goes left, allowing for a model that rounds it to float32."""
    split_values = np.where(is_strict, np.nextafter(split_values, -np.inf), split_values)
    if not single_precision:
        return split_values
    with np.errstate(over="ignore", invalid="ignore"):
        below = split_values.astype("f4")
        below = np.where(below > split_values, np.nextafter(below, np.float32(-np.inf)), below)
        midpoint = (below.astype("f8") + np.nextafter(below, np.float32(np.inf))) / 2
        return np.where(midpoint.astype("f4") == below, midpoint, np.nextafter(midpoint, -np.inf))
