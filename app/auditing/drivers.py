"""The drivers of the baseline's gaps: its model's inputs, its cut-off and its decline rules."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.metrics import attribution
from fairveil.mechanisms.metrics.attribution import Attribution, GroupPair, GroupRows
from fairveil.mechanisms.metrics.confusion import safe_divide
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.scorers.trees import TreeScorer
from fairveil.mechanisms.training.split import count_people
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.scenarios.tables.classes import ProtectedClass
from fairveil.scenarios.tables.feature_roles import get_source_column
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.results.classes import PROTECTED, assign_roles

DRIVER_COLUMNS = (
    "class", "group", "reference", "measure", "kind", "driver",
    "contribution", "margin", "share", "gap", "estimator",
)  # fmt: skip
SCORE, ACCEPTANCE = "score", "acceptance"  # the values of `measure`
INPUT, CUT_OFF, RULE, OTHER = "input", "cut-off", "rule", "other declines"  # the values of `kind`
# The values of `estimator`. Only the first two are exact.
CLOSED_FORM, TREE_SHAP = "closed form", "TreeSHAP"
SAMPLED_TREE_SHAP, PERMUTATION = "sampled TreeSHAP", "permutation"

MAX_TREE_SHAP_NODE_VISITS = 20_000_000  # rows times nodes
DEFAULT_NODE_COUNT = 10_000  # for a booster whose trees could not be extracted
MAX_TREE_QUERIES, MAX_BLACK_BOX_QUERIES = 500_000, 100_000  # rows scored, over all pairs
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 200, 5000
MAX_TREE_SHAP_ERROR = 1e-3  # in a row's score

type PairKey = tuple[str, str, str]  # class, group and reference


@dataclass(frozen=True)
class ExplainedModel:
    """The baseline's scorer, with the `features` that it reads and its `scores` for them.

    `compute_tree_shap` returns the library's values as (row, input) for a frame of features, or
    None. Their sign may be the opposite of the scorer's.
    """

    scorer: Scorer
    features: pd.DataFrame
    scores: Floats
    compute_tree_shap: Callable[[pd.DataFrame], Floats | None] | None = None

    def select_rows(self, index: pd.Index) -> ExplainedModel:
        """Return the model on the rows with the labels `index`."""
        positions = self.features.index.get_indexer(index)
        return replace(self, features=self.features.iloc[positions], scores=self.scores[positions])


def list_pairs(rows: Table, pair: tuple[int, int], smallest_group: int) -> dict[PairKey, GroupPair]:
    """Return each protected group of each class with its reference. Without classes, `pair`."""
    entries: list[tuple[str, Table | ProtectedClass, tuple[int, int]]] = (
        [] if rows.classes else [(" & ".join(rows.group_columns), rows, pair)]
    )
    for entry in rows.classes:
        person_counts = count_people(entry.groups, rows.person_ids, len(entry.group_names))
        entries += [
            (entry.name, entry, (group, entry.reference))
            for group, role in enumerate(assign_roles(entry, person_counts, smallest_group))
            if role == PROTECTED and person_counts[[group, entry.reference]].all()
        ]
    return {
        (name, partition.group_names[groups[0]], partition.group_names[groups[1]]): GroupPair(
            *(
                GroupRows.from_indexes(np.flatnonzero(partition.groups == group), rows.weights)
                for group in groups
            )
        )
        for name, partition, groups in entries
    }


def tabulate_drivers(
    rows: Table,
    pairs: Mapping[PairKey, GroupPair],
    accepted: Bools,
    is_below_cut_off: Bools | None,
    model: ExplainedModel | None,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Return `DRIVER_COLUMNS` for each of `pairs`, by descending magnitude within each gap.

    `accepted` has the baseline's decisions on `rows`. `is_below_cut_off` is None if the cut-off is
    unknown, and `model` is None if the baseline has no inputs.
    """
    records: list[tuple[Any, ...]] = []
    masks = _find_rejections(rows, accepted, is_below_cut_off)
    shares = attribution.split_rejections(list(masks.values())) if masks else None
    estimator, by_input = _attribute_scores(model, list(pairs.values()), rng) if model else ("", [])
    for index, (key, pair) in enumerate(pairs.items()):
        if shares is not None:
            result = Attribution(pair.compute_gap(shares), np.zeros(len(masks)))
            gap = float(pair.compute_gap(accepted))
            records += _iter_records((*key, ACCEPTANCE), list(masks), result, gap, CLOSED_FORM)
        if model:
            names = [(INPUT, get_source_column(name)) for name in model.scorer.inputs]
            gap = float(pair.compute_gap(model.scores))
            records += _iter_records((*key, SCORE), names, by_input[index], gap, estimator)
    return pd.DataFrame(records, columns=DRIVER_COLUMNS)


def _iter_records(
    key: tuple[str, ...],
    names: list[tuple[str, str]],
    result: Attribution,
    gap: float,
    estimator: str,
) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of one gap. `names` has the kind and the name of each term of `result`."""
    for index in np.argsort(-np.abs(result.terms), kind="stable"):
        term, margin = float(result.terms[index]), float(result.margins[index])
        yield *key, *names[index], term, margin, float(safe_divide(term, gap)), gap, estimator


def _find_rejections(
    rows: Table, accepted: Bools, is_below_cut_off: Bools | None
) -> dict[tuple[str, str], Bools]:
    """Return, by kind and name, the mask of each reason for rejection. It may be empty.

    The masks' union is `~accepted`, because `OTHER` has any recorded rejections that remain.
    """
    masks = {} if is_below_cut_off is None else {(CUT_OFF, CUT_OFF): is_below_cut_off & ~accepted}
    masks |= {(RULE, rule.text): rule.evaluate(rows.features) for rule in rows.decline_rules}
    if masks and (is_unexplained := ~np.any([accepted, *masks.values()], axis=0)).any():
        masks[OTHER, OTHER] = is_unexplained
    return masks


def _attribute_scores(
    model: ExplainedModel, pairs: list[GroupPair], rng: np.random.Generator
) -> tuple[str, list[Attribution]]:
    """Return the estimator's name, and the attribution of each pair's gap in mean score."""
    scorer, inputs = model.scorer, model.features[model.scorer.inputs]
    if isinstance(scorer, LinearScorer) or not pairs:
        return CLOSED_FORM, [_attribute_linear(model, pair) for pair in pairs]
    if result := _attribute_by_tree_shap(model, pairs, rng):
        return result
    query_count = MAX_TREE_QUERIES if isinstance(scorer, TreeScorer) else MAX_BLACK_BOX_QUERIES
    sample_size = query_count // (2 * inputs.shape[1] * len(pairs))
    sample_size = min(max(sample_size, MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)
    return PERMUTATION, [
        attribution.attribute_by_permutation(
            scorer.score, inputs, model.scores, pair, sample_size, rng
        )
        for pair in pairs
    ]


def _attribute_linear(model: ExplainedModel, pair: GroupPair) -> Attribution:
    """Return each weight times its input's gap in means, summed over a column's categories."""
    scorer = model.scorer
    assert isinstance(scorer, LinearScorer)
    parts = [
        LinearScorer(0.0, {name: weight}, medians=scorer.medians)
        for name, weight in scorer.weights.items()
    ] + [LinearScorer(0.0, {}, {name: table}) for name, table in scorer.category_weights.items()]
    terms = np.array([pair.compute_gap(part.score(model.features)) for part in parts])
    gap = float(pair.compute_gap(model.scores))
    return Attribution.from_estimates(terms, np.zeros(len(terms)), gap)


def _attribute_by_tree_shap(
    model: ExplainedModel, pairs: list[GroupPair], rng: np.random.Generator
) -> tuple[str, list[Attribution]] | None:
    """Return the gaps in the library's mean TreeSHAP values, or None if it has none.

    Rows are sampled if all would exceed `MAX_TREE_SHAP_NODE_VISITS`.
    """
    if not model.compute_tree_shap:
        return None
    scorer, inputs = model.scorer, model.features[model.scorer.inputs]
    node_count = len(scorer.nodes) if isinstance(scorer, TreeScorer) else DEFAULT_NODE_COUNT
    groups = [rows for pair in pairs for rows in pair]
    max_row_count = MAX_TREE_SHAP_NODE_VISITS // node_count
    samples = attribution.sample_groups(groups, len(inputs), max_row_count, MIN_SAMPLE_SIZE, rng)
    indexes = [rows.indexes[sample] for rows, sample in zip(groups, samples, strict=True)]
    sampled = np.unique(np.concatenate(indexes))
    if (values := _compute_tree_shap(model, sampled)) is None:
        return None
    contributions = np.zeros(inputs.shape)
    contributions[sampled] = values
    predictions = attribution.predict_contributions(inputs, contributions, sampled)
    means, variances = zip(
        *(
            attribution.estimate_mean_contributions(rows, sample, contributions, predictions)
            for rows, sample in zip(groups, samples, strict=True)
        ),
        strict=True,
    )
    is_exact = sum(map(len, samples)) == sum(len(rows.indexes) for rows in groups)
    return TREE_SHAP if is_exact else SAMPLED_TREE_SHAP, [
        Attribution.from_estimates(
            means[2 * index] - means[2 * index + 1],
            variances[2 * index] + variances[2 * index + 1],
            float(pair.compute_gap(model.scores)),
        )
        for index, pair in enumerate(pairs)
    ]


def _compute_tree_shap(model: ExplainedModel, indexes: Indexes) -> Floats | None:
    """Return the library's values for the rows `indexes`, if their sums match `scores`."""
    assert model.compute_tree_shap
    try:
        values = model.compute_tree_shap(model.features.iloc[indexes])
    except Exception:  # Each library has its own exception types. The model can still be queried.
        return None
    if values is None or values.shape[1] != len(model.scorer.inputs):
        return None
    for sign in (1, -1):
        if np.ptp(sign * values.sum(axis=1) - model.scores[indexes]) <= MAX_TREE_SHAP_ERROR:
            return sign * values
    return None
