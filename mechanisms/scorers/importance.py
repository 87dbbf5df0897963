"""Permutation importance of a scorer's inputs."""

from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.metrics.confusion import compute_auc
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.typing import Floats, Indexes
from fairveil.mechanisms.validation import assign_column

MAX_PERMUTED_ROWS = 2000


def sample_rows(features: pd.DataFrame) -> pd.DataFrame:
    """Return at most `MAX_PERMUTED_ROWS` evenly spaced rows of `features`."""
    return features.iloc[:: -(-len(features) // MAX_PERMUTED_ROWS)]


def permute_feature(features: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return `features` with the column `name` in a fixed random order."""
    order = np.random.default_rng(0).permutation(len(features))
    return assign_column(features, name, features[name].array[order])


def compute_permutation_changes(
    scorer: Scorer, features: pd.DataFrame
) -> tuple[Floats, dict[str, Floats]]:
    """Return the scores of a sample of rows, and their changes when each input is permuted."""
    scores = scorer.score(sample := sample_rows(features))
    return scores, {
        name: scorer.score(permute_feature(sample, name)) - scores for name in scorer.inputs
    }


def measure_group_inference(
    scorer: Any,
    baseline: Any,
    features: pd.DataFrame,
    groups: Indexes,
    pair: tuple[int, int],
) -> dict[str, Any]:
    """Measure how far `scorer` infers the group, relative to `baseline`.

    `group_auc` is the AUC with which the difference of their standardised scores separates group
    `pair[0]` from `pair[1]`. `leans_more_on` lists up to three features whose importance rose.
    """
    is_in_pair = np.isin(groups, pair)
    scores, baseline_scores = (
        _standardise_scores(model.score(features[is_in_pair])) for model in (scorer, baseline)
    )
    increases = (
        _compute_importances(scorer, features)
        .sub(_compute_importances(baseline, features), fill_value=0)
        .nlargest(3)
    )
    return {
        "group_auc": compute_auc(
            np.round(scores - baseline_scores, 6), groups[is_in_pair] == pair[0]
        ),
        "leans_more_on": list(increases.index[increases > 0.05]),
    }


def _standardise_scores(scores: Floats) -> Floats:
    """Return `scores` with mean 0 and, unless they are constant, standard deviation 1."""
    return (scores - scores.mean()) / (scores.std() or 1.0)


def _compute_importances(scorer: Any, features: pd.DataFrame) -> pd.Series:
    """Return how far permuting each input changes the scores, in their standard deviations."""
    scores, changes = compute_permutation_changes(scorer, features)
    return pd.Series({name: change.std() for name, change in changes.items()}) / (
        scores.std() or 1.0
    )
