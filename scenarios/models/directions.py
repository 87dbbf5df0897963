"""The monotone directions that a refit must keep, from a user's model and from `monotone`."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.importance import permute_feature, sample_rows
from fairveil.mechanisms.scorers.linear import LinearScorer, is_categorical
from fairveil.mechanisms.scorers.trees import IF_MISSING, INPUT, LEAF, LEFT, RIGHT, TreeScorer
from fairveil.mechanisms.training.monotone import DIRECTION_NAMES, Directions
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.models.base import ModelAdapter
from fairveil.scenarios.models.input_adapter import InputAdapter
from fairveil.scenarios.names import resolve_name

MONOTONE_KEY = "decision_maker.monotone"
UNORDERED = 0  # the direction of a categorical feature whose codes the model constrains
SCORE_TOLERANCE = 1e-6


def read_directions(
    model: ModelAdapter, adapter: InputAdapter, scorer: Scorer, features: pd.DataFrame, sign: int
) -> Directions:
    """Return the directions of `scorer`, which is `sign` times the output of `model`.

    They are the signs of a linear scorer's weights, or else the model's monotone constraints. Those
    apply to the columns after any preprocessing, so each feature is permuted to find its columns.
    Trees that declare none, as in an XGBoost file, have the directions that their splits prove.
    """
    if isinstance(scorer, LinearScorer):
        return {name: int(np.sign(weight)) for name, weight in scorer.weights.items() if weight}
    sample, directions = sample_rows(features), dict[str, int]()
    columns, signs = model.encode_monotone_inputs(adapter(sample))
    if not signs.any():
        return _find_tree_directions(scorer) if isinstance(scorer, TreeScorer) else {}
    scores = scorer.score(sample)
    for name in scorer.inputs:
        permuted = permute_feature(sample, name)
        with suppress(InputError):  # the model may reject a new combination of values
            changes = np.nan_to_num(model.encode_monotone_inputs(adapter(permuted))[0] - columns)
            if is_categorical(sample[name]):
                changed_signs = signs[changes.any(axis=0)]
                if len(changed_signs) == 1 and changed_signs[0] and sample[name].nunique() > 2:
                    directions[name] = UNORDERED
                continue
            steps = np.nan_to_num(np.sign(permuted[name].to_numpy() - sample[name].to_numpy()))
            direction = _find_common_sign(changes * steps[:, None], sign * signs)
            # A later stage, such as a calibrator, could reverse a constraint.
            gains = direction * steps * (scorer.score(permuted) - scores)
            if direction and gains.min() >= -SCORE_TOLERANCE:
                directions[name] = direction
    return directions


def _find_tree_directions(scorer: TreeScorer) -> Directions:
    """Return the direction of each numeric input whose every split orders all leaves below it."""
    is_leaf = scorer.nodes[:, INPUT] == LEAF
    splits = scorer.nodes[~is_leaf]
    # By node: the largest leaf below it, and the negative of the smallest.
    extremes = np.where(is_leaf[:, None], scorer.values[:, None] * [1, -1], -np.inf)
    children = splits[:, [LEFT, RIGHT, IF_MISSING]]
    while not np.array_equal(extremes[~is_leaf], updated := extremes[children].max(axis=1)):
        extremes[~is_leaf] = updated
    # By split: the most that going right can lower the score, and the most that it can raise it.
    max_changes = extremes[splits[:, LEFT]] + extremes[splits[:, RIGHT], ::-1]
    directions = {}
    for index, name in enumerate(scorer.inputs):
        can_fall, can_rise = (max_changes[splits[:, INPUT] == index] > SCORE_TOLERANCE).any(axis=0)
        if can_fall != can_rise and name not in scorer.categories:
            directions[name] = 1 if can_rise else -1
    return directions


def _find_common_sign(slopes: Floats, signs: Floats) -> int:
    """Return the sign that all nonzero `slopes` have after multiplication by `signs`, or else 0."""
    effects = np.unique((np.sign(slopes) * signs)[slopes != 0])
    return int(effects[0]) if len(effects) == 1 else 0


def resolve_directions(
    monotone: Mapping[str, str],
    features: Collection[str],
    numeric: Collection[str],
    model_directions: Directions,
) -> Directions:
    """Return `model_directions` for the `numeric` features, overridden by the setting `monotone`.

    Raise `InputError` if `monotone` has a name that is not a numeric one of `features`.
    """
    signs = {word: sign for sign, word in DIRECTION_NAMES.items()}
    overrides = {
        resolve_name(name, features, MONOTONE_KEY, "feature"): signs[word]
        for name, word in monotone.items()
    }
    if len(overrides) < len(monotone):
        raise InputError("a name appears twice, in different spellings.", key=MONOTONE_KEY)
    if categorical := [name for name in overrides if name not in numeric]:
        raise InputError(
            f"{categorical[0]!r} holds categories, which have no order.",
            key=MONOTONE_KEY,
            hint="Leave it out, or give the column as numbers.",
        )
    directions = {**model_directions, **overrides}
    return {name: directions[name] for name in numeric if name in directions}
