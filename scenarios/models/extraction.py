"""Conversion of a fitted model to a scorer, as weights or trees where that is exact.

An extracted scorer is checked against the model on every row, and on rows that moves could produce.
If it fails, the model is queried as a black box.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.special import expit

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.black_box import BlackBoxScorer
from fairveil.mechanisms.scorers.linear import LinearScorer, is_categorical
from fairveil.mechanisms.scorers.treelite_import import ModelColumn, convert_treelite_model
from fairveil.mechanisms.scorers.trees import MIN_PROBABILITY, TreeScorer
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.models.base import ModelAdapter, TreeliteModel, score_inputs
from fairveil.scenarios.models.input_adapter import InputAdapter
from fairveil.scenarios.schema.decision_maker import SCORER_KEY

SYNTHETIC_ROW_COUNT = 2000
PROBE_COUNT = 9  # values of each numeric feature
SCORE_TOLERANCE, PROBABILITY_TOLERANCE = 1e-4, 1.1 * MIN_PROBABILITY

type Probes = dict[str, np.ndarray]


@dataclass(frozen=True)
class _PredictFunction:
    """A picklable function from features to `sign` times the scores of `model`."""

    model: ModelAdapter
    adapter: InputAdapter
    sign: int

    def __call__(self, features: pd.DataFrame) -> Floats:
        return self.sign * score_inputs(self.model, self.adapter(features))


def wrap_model(model: ModelAdapter, adapter: InputAdapter, sign: int = 1) -> BlackBoxScorer:
    """Return the scorer that queries `model` for every row."""
    return BlackBoxScorer(adapter.features, _PredictFunction(model, adapter, sign))


def is_tree_ensemble(scorer: Scorer) -> bool:
    """Return whether `scorer` is trees, or queries a boosted model whose trees cannot be read."""
    function = getattr(scorer, "score_function", None)
    return isinstance(scorer, TreeScorer) or (
        isinstance(function, _PredictFunction) and function.model.is_boosted
    )


def extract_scorer(
    model: ModelAdapter,
    adapter: InputAdapter,
    features: pd.DataFrame,
    expected: Floats,
    sign: int = 1,
    bounds: Mapping[str, list[float]] | None = None,
) -> Scorer:
    """Return the model as trees or as a linear scorer if it is one, and otherwise as a black box.

    `expected` is `sign` times the model's own score for each row of `features`. `bounds` has, by
    feature, any limits that let moves leave the table's range.
    """
    black_box = wrap_model(model, adapter, sign)
    features = features[black_box.inputs]

    def is_close(actual: Floats, target: Floats) -> np.ndarray:
        """Return where `actual` matches `target`, as a score or else as a probability."""
        is_near = np.abs(actual - target) <= SCORE_TOLERANCE * min(1, expected.std())
        is_saturated = np.abs(expit(actual) - expit(target)) <= PROBABILITY_TOLERANCE
        return is_near | (is_saturated & model.has_probabilities)

    with suppress(InputError):  # the model may reject a value that no row holds
        if adapter.is_separable:
            synthetic_rows = _draw_rows(features, bounds or {}, model.get_missing_markers())
            synthetic_scores, probes = (
                black_box.score(synthetic_rows),
                _list_probes(features, adapter),
            )

            def is_exact(scorer: Scorer) -> bool:
                """Return whether `scorer` reproduces the model on synthetic and real rows."""
                return bool(
                    is_close(scorer.score(synthetic_rows), synthetic_scores).all()
                    and is_close(scorer.score(features), expected).all()
                )

            trees = _extract_trees(model, adapter, features, probes, sign)
            if trees and is_exact(trees):
                return trees
            if is_exact(linear_scorer := _extract_linear(black_box, features, probes, expected)):
                return linear_scorer
    if (is_different := ~is_close(black_box.score(features), expected)).any():
        raise InputError(
            f"its scores cannot be reproduced for {is_different.sum():,} rows, such as data row "
            f"{features.index[is_different.argmax()]}. A row's score has to depend on that row's "
            "cells alone, and on no random draw.",
            key=SCORER_KEY,
        )
    return black_box


def _draw_rows(
    features: pd.DataFrame, bounds: Mapping[str, list[float]], missing_markers: list[float]
) -> pd.DataFrame:
    """Draw rows that moves could produce: new combinations of `features`, and intermediate numbers.

    Each numeric column also includes its extremes, its `bounds`, and any `missing_markers` in
    range.
    """
    rng, columns = np.random.default_rng(0), {}
    for name, column in features.items():
        values = column.array.take(rng.integers(len(column), size=SYNTHETIC_ROW_COUNT))
        if not is_categorical(column) and column.count():
            values, observed = np.array(values, "f8"), column.dropna().to_numpy()
            limits = [observed.min(), observed.max(), *bounds.get(name, ())]
            markers = [marker for marker in missing_markers if min(limits) <= marker <= max(limits)]
            uniform_values = rng.uniform(min(limits), max(limits), SYNTHETIC_ROW_COUNT // 4)
            is_integer = not (observed % 1).any() and name not in bounds
            new_values = [
                *(uniform_values.round() if is_integer else uniform_values),
                *[*limits, *markers] * 20,
            ]
            values[rng.choice(len(values), len(new_values), replace=False)] = new_values
        columns[name] = values
    return pd.DataFrame(columns)


def _build_probe_rows(features: pd.DataFrame, values: Probes) -> pd.DataFrame:
    """Return copies of one complete row, with each feature in turn set to each of its `values`."""
    base_row = features.head(SYNTHETIC_ROW_COUNT).notna().sum(axis=1).to_numpy().argmax()
    offsets = np.cumsum([0, *map(len, values.values())])
    frame = features.iloc[np.full(offsets[-1], base_row)].reset_index(drop=True)
    for (name, probes), (start, stop) in zip(values.items(), pairwise(offsets), strict=True):
        frame.loc[start : stop - 1, name] = probes
    return frame


def _list_probes(features: pd.DataFrame, adapter: InputAdapter) -> Probes:
    """Return each feature's categories, or numbers across its range and then any missing value."""
    return {
        name: np.asarray(adapter.get_categories(name), object)
        if is_categorical(column)
        else np.append(
            np.linspace(column.min(), column.max(), PROBE_COUNT), [np.nan] * column.hasnans
        )
        for name, column in features.items()
    }


def _split_by_feature(outputs: Floats, probes: Probes) -> dict[str, Floats]:
    """Split `outputs`, which has a row for each of the `probes`, by the feature that was varied."""
    parts = np.split(outputs, np.cumsum(list(map(len, probes.values())))[:-1])
    return dict(zip(probes, parts, strict=True))


def _extract_linear(
    black_box: BlackBoxScorer, features: pd.DataFrame, probes: Probes, expected: Floats
) -> LinearScorer:
    """Return the linear scorer that matches `black_box` at the `probes`, centred on `expected`."""
    weights, by_category, medians = {}, {}, {}
    probe_scores = black_box.score(_build_probe_rows(features, probes))
    for name, scores in _split_by_feature(probe_scores, probes).items():
        values, gains = probes[name], scores - scores[0]
        if is_categorical(features[name]):
            by_category[name] = dict(sorted(zip(values, gains.tolist(), strict=True)))
            continue
        width = values[PROBE_COUNT - 1] - values[0]
        weights[name] = float(gains[PROBE_COUNT - 1] / width) if width > 0 else 0.0
        medians[name] = float(np.nan_to_num(features[name].median()))
        if len(values) > PROBE_COUNT and weights[name]:  # the value that the model imputes
            medians[name] = float(values[0] + gains[PROBE_COUNT] / weights[name])
    scorer = LinearScorer(0.0, weights, by_category, medians)
    return replace(scorer, intercept=float(np.median(expected - scorer.score(features))))


def _extract_trees(
    model: ModelAdapter, adapter: InputAdapter, features: pd.DataFrame, probes: Probes, sign: int
) -> TreeScorer | None:
    """Return the trees of `model` with scores multiplied by `sign`, or None if unreadable."""
    try:
        trees = model.export_trees()
        scorer = trees and _convert_trees(trees, adapter, features, probes)
    except Exception:  # a model that Treelite cannot import can still be queried
        return None
    if not scorer or sign > 0:
        return scorer or None
    values = np.where(scorer.nodes[:, 0] < 0, -scorer.values, scorer.values)
    return replace(scorer, values=values, base=scorer.sums_to_chance - scorer.base)


def _convert_trees(
    trees: TreeliteModel, adapter: InputAdapter, features: pd.DataFrame, probes: Probes
) -> TreeScorer:
    """Return `trees` as a scorer on `features`.

    Each feature is varied in turn, to find which of the trees' columns depend on it, and how.
    """

    def encode_probes(values: Probes) -> Floats:
        return trees.encode(adapter(_build_probe_rows(features, values))).astype("f8")

    inputs, encoded = list(features), _split_by_feature(encode_probes(probes), probes)
    is_varying = [
        ~((matrix == matrix[0]) | (np.isnan(matrix) & np.isnan(matrix[0]))).all(axis=0)
        for matrix in encoded.values()
    ]
    categories = {
        feature_name: list(column.cat.categories)
        for feature_name, column in features.items()
        if is_categorical(column)
    }
    columns = []
    for index, feature in enumerate(np.argmax(is_varying, axis=0).tolist()):
        name = inputs[feature]
        values, outputs = probes[name], encoded[name][:, index]
        if name in categories:
            by_category = pd.Series(outputs, values).reindex(categories[name]).to_numpy()
            columns.append(ModelColumn(feature, by_category))
            continue
        width = values[PROBE_COUNT - 1] - values[0]
        slope = (outputs[PROBE_COUNT - 1] - outputs[0]) / width if width > 0 else 0.0
        missing_value = outputs[-1] if len(outputs) > PROBE_COUNT else np.nan
        columns.append(
            ModelColumn(feature, None, slope, outputs[0] - slope * values[0], missing_value)
        )

    def encode_column(values: Floats, index: int) -> Floats:
        return encode_probes({inputs[columns[index].feature]: values})[:, index]

    return convert_treelite_model(
        trees.model, columns, inputs, categories, trees.single_precision, encode_column
    )
