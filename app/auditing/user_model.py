"""The input of an audit, in which a user's fitted model becomes a column of scores."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fairveil.auditing.drivers import ExplainedModel
from fairveil.auditing.mitigations import LOGITS, get_user_threshold
from fairveil.auditing.requirements import ModelRequirements, build_requirements
from fairveil.auditing.settings import AuditSettings
from fairveil.mechanisms.errors import format_list
from fairveil.mechanisms.notes import WarningNote
from fairveil.scenarios.models.fitting import choose_learner
from fairveil.scenarios.models.user_model import UserModel
from fairveil.scenarios.models.verification import verify_decisions
from fairveil.scenarios.names import casefold_name
from fairveil.scenarios.tables.builder import load_table
from fairveil.scenarios.tables.features import pool_rare_categories
from fairveil.scenarios.tables.score_scale import ScoreScale
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.results.provenance import describe_model
from fairveil.simulation.results.record import ModelRecord

SCORE_COLUMN = "(the model's score)"


class AuditInput(NamedTuple):
    """The table to audit, and the learner that the mitigations fit to it."""

    table: Table
    learner: Any
    model_record: ModelRecord
    requirements: ModelRequirements
    model_uses_group: bool = False
    model: ExplainedModel | None = None  # the user's fitted model


def load_audit_input(settings: AuditSettings) -> AuditInput:
    """Load the table. If the scorer is a fitted model, add its scores and verify any decisions."""
    if settings.learner is not None:
        table = load_table(settings, objective=settings)
        table = replace(table, notes=(*table.notes, *_verify_rules(table, settings)))
        return AuditInput(
            table, settings.learner, describe_model(settings), build_requirements(settings, table)
        )
    model = UserModel(settings)
    table = load_table(settings, objective=settings, find_model_inputs=model.find_inputs)
    extracted = model.extract_scorer(table, settings, settings.threshold is not None, {})
    scorer, scores, notes = extracted.scorer, extracted.scores, extracted.notes
    model_record = describe_model(settings, model, scores)
    model_record["data_sha256"] = table.compute_fingerprint()
    explained = ExplainedModel(
        scorer,
        table.features,
        scores,
        lambda features: model.model.compute_contributions(extracted.adapter(features)),
    )
    class_columns = set(map(casefold_name, settings.class_columns))
    if names := [name for name in extracted.used_columns if casefold_name(name) in class_columns]:
        notes.append(WarningNote(f"Your model reads a protected class: {format_list(names)}."))
    scale = LOGITS if model.model.has_probabilities else ScoreScale()
    if table.held_out is None and settings.label:
        notes.append(
            "If your model was fitted on these rows, its accuracy is flattered. Set held_out."
        )
    table = replace(
        table,
        # Only the user's model needs the rare categories. In a saved model they could identify
        # people.
        features=pool_rare_categories(table.features, table.rare_categories).assign(
            **{SCORE_COLUMN: scores}
        ),
        score=SCORE_COLUMN,
        scale=replace(scale, sign=-1.0 if settings.higher_is == "worse" else 1.0),
    )
    threshold = get_user_threshold(settings, table)
    thresholds = None if threshold is None else np.full(len(table.group_names), threshold)
    notes = [*verify_decisions(table, settings, scores, thresholds, "population.threshold"), *notes]
    table = replace(table, notes=(*notes, *table.notes))
    return AuditInput(
        table,
        choose_learner(settings, scorer),
        model_record,
        build_requirements(settings, table, extracted),
        bool(set(extracted.used_columns) & set(table.group_columns)),
        explained,
    )


def _verify_rules(table: Table, settings: AuditSettings) -> list[str]:
    """Raise `InputError` if recorded decisions accept a row that a rule declines. Return notes."""
    if table.decisions is None or not table.decline_rules:
        return []
    # With infinite scores, only a decline rule can contradict a recorded acceptance.
    scores = np.where(table.decisions, np.inf, -np.inf)
    verify_decisions(table, settings, scores, None, "population.threshold")
    return [
        f"{settings.decision!r} follows the decline rules, which account for "
        f"{table.declined.sum():,} of its {(~table.decisions).sum():,} declines."
    ]
