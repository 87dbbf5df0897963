"""Weighted sums of scorers, which keep the scorers' type where possible."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.black_box import BlackBoxScorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.scorers.trees import IF_MISSING, INPUT, LEAF, LEFT, MASK_OFFSET, TreeScorer

LOG_ODDS_PER_PROBABILITY = 4  # the slope of the logit at 0.5


def combine_scorers(scorers: Sequence[Any], coefficients: Sequence[float]) -> Scorer:
    """Return the sum of `scorers` weighted by `coefficients`, up to an additive constant.

    A forest's contribution is approximate, because its logit is linearised.
    """
    terms = list(zip(scorers, coefficients, strict=True))
    inputs = list(dict.fromkeys(name for scorer in scorers for name in scorer.inputs))
    if all(isinstance(scorer, LinearScorer) for scorer in scorers):
        return _combine_linear(terms)
    if all(isinstance(scorer, TreeScorer) for scorer in scorers):
        categories = {
            name: levels for scorer in scorers for name, levels in scorer.categories.items()
        }
        if all(scorer.categories.items() <= categories.items() for scorer in scorers):
            return _combine_trees(terms, inputs, categories)
    return BlackBoxScorer(
        inputs,
        lambda features: np.sum(
            [coefficient * scorer.score(features) for scorer, coefficient in terms], 0
        ),
    )


def _combine_linear(terms: list[tuple[LinearScorer, float]]) -> LinearScorer:
    """Return the weighted sum of linear scorers, with an intercept of 0."""
    weights, medians = dict[str, float](), dict[str, float]()
    by_category: dict[str, dict[str, float]] = {}
    for scorer, coefficient in terms:
        medians.update(scorer.medians)
        sums = [by_category.setdefault(name, {}) for name in scorer.category_weights]
        for total, addends in zip(
            [weights, *sums], [scorer.weights, *scorer.category_weights.values()], strict=True
        ):
            total |= {
                key: total.get(key, 0.0) + coefficient * weight for key, weight in addends.items()
            }
    return LinearScorer(0.0, weights, by_category, medians)


def _combine_trees(
    terms: list[tuple[TreeScorer, float]], inputs: list[str], categories: dict[str, list[str]]
) -> TreeScorer:
    """Return one ensemble of all the trees, with leaves scaled by their scorer's coefficient."""
    arrays, node_offset, mask_offset = [], 0, 0
    for scorer, coefficient in terms:
        nodes, is_split = scorer.nodes.copy(), scorer.nodes[:, INPUT] != LEAF
        input_indexes = np.array([inputs.index(name) for name in scorer.inputs])
        nodes[is_split, INPUT] = input_indexes[nodes[is_split, INPUT]]
        nodes[is_split, LEFT : IF_MISSING + 1] += node_offset
        nodes[is_split & (nodes[:, MASK_OFFSET] >= 0), MASK_OFFSET] += mask_offset
        factor = coefficient * (LOG_ODDS_PER_PROBABILITY if scorer.sums_to_chance else 1)
        values = np.where(is_split, scorer.values, factor * scorer.values)
        arrays.append((scorer.roots + node_offset, nodes, values, scorer.goes_left))
        node_offset, mask_offset = node_offset + len(nodes), mask_offset + len(scorer.goes_left)
    roots, nodes, values, goes_left = map(np.concatenate, zip(*arrays, strict=True))
    return TreeScorer(inputs, categories, roots, nodes, values, goes_left, 0.0, False)
