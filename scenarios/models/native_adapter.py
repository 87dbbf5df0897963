"""The adapter for a scorer that fairveil fitted in another run or audit."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.scorers.serialization import NativeScorer, convert_features, get_categories
from fairveil.mechanisms.scorers.trees import LEAF, TreeScorer, encode_features
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.models.base import NUMBER, ColumnSpec, ModelAdapter, TreeliteModel


class NativeScorerAdapter(ModelAdapter):
    """The scorer of a `FairClassifier` or of an audit's alternative. Its threshold is 0."""

    def __init__(self, scorer: NativeScorer, classes: list[Any] | None) -> None:
        self._scorer, self.names, self.classes = scorer, scorer.inputs, classes
        self._categories = get_categories(scorer)
        # true of an audit's alternative
        self.was_fitted_on_cleaned_values = classes is None

    def get_column_specs(self, cells: Sequence[pd.Series | None]) -> list[ColumnSpec]:
        """Return the spec of each input. The category "" denotes a missing value."""
        return [
            ColumnSpec("category", [value or np.nan for value in self._categories[name]])
            if name in self._categories
            else NUMBER
            for name in self._scorer.inputs
        ]

    def compute_scores(self, frame: pd.DataFrame) -> Floats:
        """Return the scorer's score for each row of `frame`."""
        return self._scorer.score(convert_features(frame, self._categories))

    def export_trees(self) -> TreeliteModel | None:
        """Return the scorer as a Treelite model, or None if it is not a `TreeScorer`."""
        if not isinstance(scorer := self._scorer, TreeScorer):
            return None

        def encode_frame(frame: pd.DataFrame) -> Floats:
            return encode_features(
                convert_features(frame, scorer.categories), scorer.inputs, scorer.categories
            )

        return TreeliteModel(_build_treelite_model(scorer), encode_frame, False)


def _build_treelite_model(scorer: TreeScorer) -> Any:
    """Return a Treelite model with the trees of `scorer`."""
    from treelite import model_builder as treelite

    tree_count, nodes, values = len(scorer.roots), scorer.nodes.tolist(), scorer.values.tolist()
    builder = treelite.ModelBuilder(
        threshold_type="float64",
        leaf_output_type="float64",
        metadata=treelite.Metadata(len(scorer.inputs), "kBinaryClf", False, 1, [1], (1, 1)),
        tree_annotation=treelite.TreeAnnotation(tree_count, [0] * tree_count, [0] * tree_count),
        postprocessor=treelite.PostProcessorFunc("sigmoid"),
        base_scores=[scorer.base],
    )
    for root, end in pairwise([*scorer.roots.tolist(), len(nodes)]):
        builder.start_tree()
        for node in range(root, end):
            builder.start_node(node)
            feature_index, left, right, missing_child, mask_offset = nodes[node]
            if feature_index == LEAF:
                builder.leaf(values[node])
            else:
                categories = scorer.categories.get(scorer.inputs[feature_index], ())
                children = {"left_child_key": left, "right_child_key": right}
                children["default_left"] = missing_child == left
                if categories:
                    left_codes = np.flatnonzero(
                        scorer.goes_left[mask_offset : mask_offset + len(categories)]
                    ).tolist()
                    builder.categorical_test(
                        feature_index,
                        category_list=left_codes,
                        category_list_right_child=False,
                        **children,
                    )
                else:
                    builder.numerical_test(feature_index, values[node], opname="<=", **children)
            builder.end_node()
        builder.end_tree()
    return builder.commit()
