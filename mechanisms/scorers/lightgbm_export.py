"""Conversion of a `TreeScorer` to LightGBM's text format."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.scorers.serialization import RARE_CATEGORY
from fairveil.mechanisms.scorers.trees import INPUT, LEAF, MASK_OFFSET, TreeScorer, encode_features
from fairveil.mechanisms.training.monotone import Directions
from fairveil.mechanisms.typing import Bools, Floats, Indexes

# The bits of LightGBM's `decision_type`.
CATEGORICAL_SPLIT, MISSING_GOES_LEFT, MISSING_IS_NAN = 1, 2, 8
MAX_SPLIT_VALUE = 1e300  # LightGBM's substitute for infinity
# A file lists neither a missing value nor a rare category, so LightGBM reads both as NaN.
UNLISTED_CATEGORIES = ("", RARE_CATEGORY)

# By categorical feature: each value that a DataFrame may hold, and its category in the scorer.
type CategoryValues = Mapping[str, Sequence[tuple[Any, str]]]


def merge_unlisted_categories(scorer: TreeScorer, features: pd.DataFrame) -> TreeScorer:
    """Return `scorer` with one branch for all `UNLISTED_CATEGORIES` of a feature at every split.

    That is the branch of the one that is more frequent in `features`.
    """
    goes_left = scorer.goes_left.copy()
    for name, categories in scorer.categories.items():
        if set(UNLISTED_CATEGORIES) <= set(categories):
            by_count = sorted(UNLISTED_CATEGORIES, key=lambda key: (features[name] == key).sum())
            minor, major = map(categories.index, by_count)
            offsets = scorer.nodes[scorer.nodes[:, INPUT] == scorer.inputs.index(name), MASK_OFFSET]
            goes_left[offsets + minor] = goes_left[offsets + major]
    return replace(scorer, goes_left=goes_left)


def encode_lightgbm_file(
    scorer: TreeScorer,
    training_features: pd.DataFrame,
    category_values: CategoryValues,
    directions: Directions,
) -> str:
    """Return a LightGBM model whose raw score is that of `scorer`.

    `scorer` must be a result of `merge_unlisted_categories`. `training_features` gives the row
    counts of the nodes, which LightGBM's Shapley values need.
    """
    matrix = encode_features(training_features, scorer.inputs, scorer.categories)
    trees = [
        _TreeWriter(scorer, matrix, category_values).format_tree(index)
        for index in range(len(scorer.roots))
    ]
    header = {
        "version": "v4",
        "num_class": 1,
        "num_tree_per_iteration": 1,
        "label_index": 0,
        "max_feature_idx": len(scorer.inputs) - 1,
        "objective": "binary sigmoid:1",
        # The names are separated by spaces, and LightGBM copies them into JSON without escaping.
        "feature_names": [
            re.sub(r"\W" if re.search(r'["\\]', name) else r"\s", "_", name)
            for name in scorer.inputs
        ],
        "monotone_constraints": [directions.get(name, 0) for name in scorer.inputs],
        "feature_infos": [_describe_input(scorer, name, category_values) for name in scorer.inputs],
        "tree_sizes": map(len, trees),
    }
    value_lists = [
        [value for value, _ in category_values[name]]
        for name in scorer.inputs
        if name in scorer.categories
    ]
    return (
        f"tree\n{_format_fields(header)}\n{''.join(trees)}end of trees\n\n"
        f"pandas_categorical:{json.dumps(value_lists)}\n"
    )


def _describe_input(scorer: TreeScorer, name: str, category_values: CategoryValues) -> str:
    """Return the codes of the input `name`, or the range of its splits.

    LightGBM would store the extremes of the training rows, each of which is one person's value.
    """
    if name in scorer.categories:
        return ":".join(map(str, range(-1, len(category_values[name]))))
    values = scorer.values[scorer.nodes[:, INPUT] == scorer.inputs.index(name)]
    values = values[np.abs(values) < MAX_SPLIT_VALUE]
    return f"[{values.min()}:{values.max()}]" if len(values) else "none"


def _format_fields(fields: Mapping[str, Any]) -> str:
    """Return a `key=value` line for each of `fields`, with spaces between the items of a list."""

    def format_value(value: Any) -> str:
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        return " ".join(map(str, value)) if is_list else str(value)

    return "".join(f"{key}={format_value(value)}\n" for key, value in fields.items())


class _TreeWriter:
    """A builder of one tree's arrays. A child is a split's index, or `~index` for a leaf."""

    SPLIT_FIELDS = (
        "split_feature", "split_gain", "threshold", "decision_type", "left_child", "right_child",
        "internal_value", "internal_weight", "internal_count",
    )  # fmt: skip

    def __init__(self, scorer: TreeScorer, matrix: Floats, category_values: CategoryValues) -> None:
        self._scorer, self._matrix, self._category_values = scorer, matrix, category_values
        self._splits: list[dict[str, Any]] = []
        self._leaf_values, self._leaf_counts = list[float](), list[int]()
        self._bitset_words, self._bitset_boundaries = list[int](), [0]

    def format_tree(self, index: int) -> str:
        """Return the section of the tree `index`. The first one includes the base score."""
        offset = 0.0 if index else self._scorer.base
        self._add_node(self._scorer.roots[index], np.arange(len(self._matrix)), offset)
        fields = {
            "Tree": index,
            "num_leaves": len(self._leaf_values),
            "num_cat": len(self._bitset_boundaries) - 1,
            **{key: [split[key] for split in self._splits] for key in self.SPLIT_FIELDS},
            "leaf_value": self._leaf_values,
            "leaf_weight": self._leaf_counts,
            "leaf_count": self._leaf_counts,
        }
        if self._bitset_words:
            fields |= {
                "cat_boundaries": self._bitset_boundaries,
                "cat_threshold": self._bitset_words,
            }
        return _format_fields(fields | {"is_linear": 0, "shrinkage": 1}) + "\n\n"

    def _add_node(self, node: int, rows: Indexes, offset: float) -> tuple[int, int, float]:
        """Add the subtree of `node`, which `rows` reach. Return its index, count and mean value."""
        scorer = self._scorer
        feature, left, right, missing_child, mask_offset = scorer.nodes[node].tolist()
        if feature == LEAF:
            self._leaf_values.append(float(scorer.values[node] + offset))
            self._leaf_counts.append(max(len(rows), 1))
            return -len(self._leaf_values), self._leaf_counts[-1], self._leaf_values[-1]
        index, name, values = len(self._splits), scorer.inputs[feature], self._matrix[rows, feature]
        self._splits.append(split := {"split_feature": feature})
        if categories := scorer.categories.get(name):
            mask = scorer.goes_left[mask_offset : mask_offset + len(categories)]
            unlisted = [categories.index(key) for key in UNLISTED_CATEGORIES if key in categories]
            # LightGBM sends NaN to the right at every categorical split.
            if mask[unlisted[0]] if unlisted else missing_child == left:
                left, right, mask = right, left, ~mask
            is_left = np.isin(values, np.flatnonzero(mask))
            split |= {"threshold": self._add_bitset(name, mask), "decision_type": CATEGORICAL_SPLIT}
        else:
            threshold = scorer.values[node].clip(-MAX_SPLIT_VALUE, MAX_SPLIT_VALUE)
            is_left = np.where(np.isnan(values), missing_child == left, values <= threshold)
            decision_type = MISSING_IS_NAN + MISSING_GOES_LEFT * (missing_child == left)
            split |= {"threshold": threshold, "decision_type": decision_type}
        split["left_child"], left_count, left_mean = self._add_node(left, rows[is_left], offset)
        split["right_child"], right_count, right_mean = self._add_node(
            right, rows[~is_left], offset
        )
        count = left_count + right_count
        mean = (left_count * left_mean + right_count * right_mean) / count
        gain = left_count * right_count / count * (left_mean - right_mean) ** 2
        split |= {"internal_value": mean, "internal_weight": count, "internal_count": count}
        split["split_gain"] = gain
        return index, count, mean

    def _add_bitset(self, name: str, goes_left: Bools) -> int:
        """Add the bitset of the values of `name` whose category `goes_left`. Return its index."""
        by_category = dict(zip(self._scorer.categories[name], goes_left, strict=True))
        bits = [by_category[category] for _, category in self._category_values[name]]
        padded = np.pad(np.array(bits, bool), (0, 32 - len(bits) % 32))
        self._bitset_words += np.packbits(padded, bitorder="little").view("<u4").tolist()
        self._bitset_boundaries.append(len(self._bitset_words))
        return len(self._bitset_boundaries) - 2
