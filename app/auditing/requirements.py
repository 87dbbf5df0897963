"""The inputs and monotone directions that a model in place of the baseline must keep."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairveil.auditing.settings import AuditSettings
from fairveil.mechanisms.errors import format_list
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers.importance import sample_rows
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.mechanisms.training.monotone import NO_DIRECTIONS, Directions
from fairveil.mechanisms.validation import assign_column
from fairveil.scenarios.models.directions import resolve_directions
from fairveil.scenarios.models.user_model import ExtractedScorer
from fairveil.scenarios.tables.feature_roles import FeatureRoles, get_source_column
from fairveil.scenarios.tables.table import Table

RELATIVE_STEP = 1e-3  # of a feature's value, to find the sign of its effect on a derived feature


class ModelRequirements(NamedTuple):
    """The non-sensitive features that a mitigation may use, and their directions."""

    inputs: list[str]
    directions: Directions
    notes: list[str]


def build_requirements(
    settings: AuditSettings, table: Table, model: ExtractedScorer | None = None
) -> ModelRequirements:
    """Return the requirements for the user's fitted `model`, or for a baseline of all features."""
    roles = FeatureRoles.from_features(table.features, table.group_columns, table.score, settings)
    features = [name for name in roles.all_features if name != table.score]
    numeric = [name for name in features if not is_categorical(table.features[name])]
    inputs = [name for name in roles.non_sensitive if not model or name in model.used_columns]
    model_directions = model.directions if model else NO_DIRECTIONS
    directions = resolve_directions(settings.monotone, features, numeric, model_directions)
    notes = list(_describe_derived_conflicts(table, inputs, directions))
    if reversed_names := [
        name for name, sign in directions.items() if sign * model_directions.get(name, 0) < 0
    ]:
        notes.append(
            WarningNote(
                f"monotone reverses your model's direction in {format_list(reversed_names)}. 'up' "
                "means that a higher value helps the applicant, also if your model predicts a risk."
            )
        )
    if unordered := [
        name
        for name in map(get_source_column, model_directions)
        if name in set(inputs) - {*numeric}
    ]:
        notes.append(
            WarningNote(
                f"Your model is monotone in {format_list(unordered)}, but the models fitted here "
                "take that as categories without an order. Give it as numbers to keep its "
                "direction."
            )
        )
    if model and not (model_directions or directions):
        notes.append(
            "No monotone direction was read from your model, so the models fitted here keep none. "
            "If it has some, as an ONNX file can, list them as monotone."
        )
    return ModelRequirements(inputs, directions, notes)


def _describe_derived_conflicts(
    table: Table, inputs: list[str], directions: Directions
) -> Iterator[str]:
    """Yield a note on the features whose direction a derived one of `inputs` can reverse."""
    before, conflicts = sample_rows(table.features), []
    for name, direction in directions.items():
        dependents = table.derived.select_dependents([name])
        values = before[name].to_numpy()
        after = dependents.update_features(
            before, assign_column(before, name, values + RELATIVE_STEP * np.abs(values))
        )
        steps = {key: after[key] - before[key] for key in dependents.formulas if key in inputs}
        if opposing := [
            key
            for key, step in steps.items()
            if ((step.abs() > 0) & (step * directions.get(key, 0) * direction <= 0)).any()
        ]:
            conflicts.append(f"{name!r} (through {format_list(opposing)})")
    if conflicts:
        yield (
            "A direction holds while the other inputs stay fixed. Derived features can reverse "
            f"that of {'; '.join(conflicts)}. To prevent that, give monotone directions that agree."
        )
