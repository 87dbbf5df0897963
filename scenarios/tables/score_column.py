"""Validation and rescaling of the user's score column."""

from dataclasses import replace

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.identifiers import split_words
from fairveil.mechanisms.metrics.confusion import compute_auc
from fairveil.mechanisms.validation import assign_column
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.tables.quality.heuristics import RISK_WORDS
from fairveil.scenarios.tables.score_scale import ScoreScale
from fairveil.scenarios.tables.table import Table


def add_score(table: Table, score: str, source: DataSourceSettings) -> Table:
    """Return `table` with its column `score` converted to the internal scale.

    Raise `InputError` if the score is constant, or its direction is unknown or contradicts the
    labels.
    """
    scores = table.features[score].to_numpy()
    if scores.min() == scores.max():
        raise InputError(
            f"column {score!r} is constant.", key="population.score", hint="Name the model's score."
        )
    is_risk = RISK_WORDS & set(split_words(score))
    if is_risk and not source.label and "higher_is" not in source.model_fields_set:
        raise InputError(
            f"{score!r} is named like a risk, and there is no label to show its direction.",
            key="population.higher_is",
            hint="Set it to 'worse' if low scores are accepted, or else to 'better'.",
        )
    scale = ScoreScale.from_scores(scores, source)
    table = replace(
        table,
        features=assign_column(table.features, score, scale.to_internal(scores)),
        score=score,
        scale=scale,
    )
    labelled_table = table.drop_unlabelled()
    if compute_auc(labelled_table.features[score].to_numpy(), labelled_table.labels) < 0.5:
        opposite_direction = "worse" if source.higher_is == "better" else "better"
        raise InputError(
            f"{score!r} ranks the label backwards.",
            key="population.higher_is",
            hint=f"Set it to {opposite_direction!r}, or check population.favourable.",
        )
    return table
