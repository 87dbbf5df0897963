"""The `.scorer` JSON format, and the conversion of any DataFrame to a scorer's features."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.scorers.trees import LEAF, NUMERIC, TreeScorer

SCORER_SUFFIX, FORMAT_VERSION = ".scorer", 1
RARE_CATEGORY = "(rare)"  # the category into which infrequent ones are pooled
ARRAY_DTYPES = {"roots": "i4", "nodes": "i4", "values": "f8", "goes_left": "?"}

NativeScorer = LinearScorer | TreeScorer


def get_categories(scorer: NativeScorer) -> dict[str, list[str]]:
    """Return the categories that `scorer` was fitted on, by feature."""
    by_feature = scorer.categories if isinstance(scorer, TreeScorer) else scorer.category_weights
    return {name: list(categories) for name, categories in by_feature.items()}


def convert_features(
    frame: pd.DataFrame, categories: Mapping[str, Any] | None = None
) -> pd.DataFrame:
    """Return `frame` with float and categorical columns only.

    The keys of `categories` name the categorical columns. If it is None, the dtypes decide.
    """
    features = {}
    for name, column in frame.items():
        column = column / pd.Timedelta(days=1) if column.dtype.kind == "m" else column
        is_number = pd.api.types.is_numeric_dtype(column)
        if name in categories if categories is not None else not is_number:
            features[name] = _convert_to_categorical(column, (categories or {}).get(name, ()))
            continue
        try:
            features[name] = column.to_numpy("f8", na_value=np.nan)
        except ValueError, TypeError:
            raise InputError(
                f"{name!r} held numbers in fitting, and now has text.", key="X"
            ) from None
        if np.isinf(features[name]).any():
            raise InputError(f"{name!r} contains infinity.", key="X")
    return pd.DataFrame(features)


def _convert_to_categorical(column: pd.Series, categories: Collection[str]) -> pd.Categorical:
    """Return `column` as a categorical, matched to `categories` regardless of case.

    A missing value becomes "", and 1.0 becomes "1". An unseen value becomes `RARE_CATEGORY` if
    that is among `categories`.
    """
    if column.dtype.kind == "M":
        raise InputError(
            f"{column.name!r} holds dates.", key="X", hint="Give them as numbers, such as an age."
        )
    codes, values = pd.factorize(column)
    names = [
        str(int(value) if isinstance(value, float) and value.is_integer() else value)
        for value in values
    ]
    names += [""] * bool((codes < 0).any())
    canonical_names = {_normalise_category(name): name for name in (categories or names)}
    return pd.Categorical(
        [
            canonical_names.get(_normalise_category(name), canonical_names.get(RARE_CATEGORY, name))
            for name in names
        ]
    )[codes]


def _normalise_category(name: str) -> str:
    """Return `name` casefolded, with whitespace collapsed and without trailing full stops."""
    return " ".join(name.split()).casefold().rstrip(".")


def centre_on_threshold(scorer: NativeScorer, threshold: float) -> NativeScorer:
    """Return `scorer` shifted so that `threshold` becomes 0, which is a probability of 0.5."""
    if isinstance(scorer, TreeScorer):
        return replace(scorer, base=float(scorer.base - threshold))
    return replace(scorer, intercept=float(scorer.intercept - threshold))


def encode_scorer_file(scorer: NativeScorer, classes: list[Any] | None) -> str:
    """Return the JSON of a `.scorer` file. `classes` are the labels for rejected and accepted."""
    document = {"format_version": FORMAT_VERSION, "classes": classes, "scorer": asdict(scorer)}
    return json.dumps(document, default=np.ndarray.tolist) + "\n"


def decode_scorer_file(content: bytes) -> tuple[NativeScorer, list[Any] | None]:
    """Return the scorer and classes in a `.scorer` file, after validating its weights or trees."""
    document = json.loads(content)
    if document["format_version"] > FORMAT_VERSION:
        raise ValueError("a later version of fairveil wrote it")
    state, classes = document["scorer"], document["classes"]
    if "roots" not in state:
        linear = LinearScorer(**state)
        mappings = linear.weights, linear.medians, *linear.category_weights.values()
        if not np.isfinite(
            [linear.intercept, *(value for mapping in mappings for value in mapping.values())]
        ).all():
            raise ValueError("a weight is not a number")
        return linear, classes
    arrays = {name: np.array(state[name], dtype) for name, dtype in ARRAY_DTYPES.items()}
    if not _has_valid_trees(scorer := TreeScorer(**state | arrays)):
        raise ValueError("its trees are damaged")
    return scorer, classes


def _has_valid_trees(scorer: TreeScorer) -> bool:
    """Return whether every index is in bounds and every child follows its parent.

    Compiled code traverses the trees without bounds checks.
    """
    node_count, splits = len(scorer.nodes), np.flatnonzero(scorer.nodes[:, 0] != LEAF)
    input_indexes, *children, mask_offsets = scorer.nodes[splits].T
    category_counts = np.array([len(scorer.categories.get(name, ())) for name in scorer.inputs])[
        input_indexes
    ]
    conditions: list[Any] = [
        scorer.values.shape == (node_count,) and len(children) == 3 and len(scorer.goes_left) > 0,
        ~np.isnan(scorer.values),
        (scorer.roots >= 0) & (scorer.roots < node_count),
        (np.array(children) > splits) & (np.array(children) < node_count) & (input_indexes >= 0),
        np.where(
            category_counts,
            (mask_offsets >= 0) & (mask_offsets + category_counts <= len(scorer.goes_left)),
            mask_offsets == NUMERIC,
        ),
    ]
    return all(np.all(condition) for condition in conditions)
