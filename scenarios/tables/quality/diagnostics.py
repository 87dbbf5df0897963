"""Notes and warnings about a table's features and labels."""

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import format_list
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.scenarios.names import casefold_name
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.tables.quality import leakage
from fairveil.scenarios.tables.quality.heuristics import SERIAL_NUMBERS, Suggestion, suggest_role
from fairveil.scenarios.tables.table import Table

MIN_ROWS_PER_LABEL = 5


def describe_features(source: DataSourceSettings, table: Table, names: list[str]) -> list[str]:
    """Return the notes and warnings about the features `names` of `table`, and about its labels."""
    notes = []
    if incomplete_names := [name for name in names if table.features[name].hasnans]:
        notes.append(
            f"Missing numbers count as the training median in {format_list(incomplete_names)}, in "
            "a "
            "logistic regression. Boosted trees, and a model of your own, take them as missing."
        )
    if not source.dataset:
        assigned_names = set(
            map(casefold_name, (*source.sensitive, *source.class_columns, *source.categorical))
        )
        unassigned_names = [name for name in names if casefold_name(name) not in assigned_names]
        notes += _describe_suggested_roles(table.features[unassigned_names])
    labelled_table = table.drop_unlabelled()
    notes += leakage.describe_leaks(labelled_table.features[names], labelled_table.labels)
    counts = np.bincount(
        2 * labelled_table.groups + labelled_table.labels, minlength=2 * len(table.group_names)
    )
    is_small = counts.reshape(-1, 2).min(axis=1) < MIN_ROWS_PER_LABEL
    if counts.any() and is_small.any():
        notes.append(
            f"Too small to estimate error rates, with under {MIN_ROWS_PER_LABEL} rows of one "
            f"label: {format_list(np.array(table.group_names)[is_small])}."
        )
    if table.labelled is not None and not source.decision:
        notes += leakage.describe_likely_decisions(table.features[names], table.labelled)
    return notes


def _describe_suggested_roles(features: pd.DataFrame) -> list[str]:
    """Return one note for each role that some of the columns of `features` probably need."""
    names_by_suggestion: dict[Suggestion, list[str]] = {}
    for name, column in features.items():
        suggestion = suggest_role(column, not is_categorical(column))
        # `TableBuilder` has already checked for serial numbers.
        if suggestion and suggestion is not SERIAL_NUMBERS:
            names_by_suggestion.setdefault(suggestion, []).append(name)
    notes = []
    for (key, contents, can_change_verdict), names in names_by_suggestion.items():
        subject = (
            "is an ordinary feature, but seems"
            if len(names) == 1
            else "are ordinary features, but seem"
        )
        alternative = " or population.drop" * (key in ("decision", "score"))
        note = f"{format_list(names, 6)} {subject} to hold {contents}. "
        note += f"If so, use population.{key}{alternative}."
        notes.append(WarningNote(note) if can_change_verdict else note)
    return notes
