"""Verification of a fitted model against the scores or decisions recorded in the user's table."""

import numpy as np
from scipy.special import expit

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.typing import Bools, Floats
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.policy import RULES_KEY
from fairveil.scenarios.tables.table import Table

TOLERANCE, MAX_LISTED_GROUPS = 1e-4, 6
MISMATCH_HINT = (
    "Check the model's version, and that the table has the codes, spellings and blanks that it was "
    "fitted on."
)


def verify_scores(
    table: Table, source: DataSourceSettings, outputs: Floats, are_log_odds: bool
) -> list[str]:
    """Raise `InputError` unless `table.recorded_scores` equal the model's `outputs`. Return notes.

    If `are_log_odds`, the column may hold log-odds or probabilities. It may be rounded to two or
    more decimals.
    """
    if table.recorded_scores is None:
        return []
    rows = np.flatnonzero(~np.isnan(table.recorded_scores))
    recorded, outputs = table.recorded_scores[rows], outputs[rows]
    if not len(rows):
        raise InputError(f"column {source.score!r} is blank in every row.", key="population.score")
    decimals = next(
        (
            digits
            for digits in range(2, 7)
            if np.allclose(recorded.round(digits), recorded, 0, 1e-7)
        ),
        7,
    )
    tolerance = TOLERANCE + 0.5 * 10.0**-decimals
    is_probability = are_log_odds and recorded.min() >= 0 and recorded.max() <= 1
    expected = expit(outputs) if is_probability else outputs
    is_different = np.abs(recorded - expected) > tolerance
    if are_log_odds and not is_probability:  # log-odds are clipped near certainty
        is_different &= np.abs(expit(recorded) - expit(outputs)) > TOLERANCE / 50
    if is_different.any() and (np.abs(recorded - outputs) > tolerance).any():
        worst_index = int(np.abs(recorded - expected).argmax())
        hint = (
            f"{MISMATCH_HINT} The column has to hold the model's own "
            f"{'probabilities or log-odds' if are_log_odds else 'decision_function'}, not points "
            "or percentages."
        )
        units = " in log-odds" * (are_log_odds and not is_probability)
        if np.allclose(recorded, 1 - expected if is_probability else -expected, 0, tolerance):
            hint = "The column is for the model's other class. Give the model's own output."
        raise InputError(
            f"{source.score!r} differs from the model's score in {is_different.sum():,} of "
            f"{len(rows):,} rows. In data row {table.features.index[rows[worst_index]]} it is "
            f"{recorded[worst_index]:.6g}, and the model gives {expected[worst_index]:.6g}{units}.",
            key="population.score",
            hint=hint,
        )
    blank_count = len(table.labels) - len(rows)
    return [
        f"Your model reproduces {source.score!r} in all {len(rows):,} rows"
        + f" that have one ({blank_count:,} are blank)" * bool(blank_count)
        + "."
    ]


def verify_decisions(
    table: Table,
    source: DataSourceSettings,
    scores: Floats,
    thresholds: Floats | None,
    threshold_key: str,
) -> list[str]:
    """Raise `InputError` if `table.decisions` accept a row that the policy rejects. Return notes.

    The policy is the model together with the table's decline rules.

    `scores` increase with the favourable label. `thresholds` has one for each group, on that scale,
    or is None for the model's own decision boundary. The error's hint names `threshold_key`.
    """
    if table.decisions is None:
        return []
    _verify_rules(table, source, table.decisions)
    margins = scores - (0.0 if thresholds is None else thresholds[table.groups])
    margins = table.decline_rules.override_scores(table.features, margins)
    threshold_phrase = (
        "at its own boundary (a probability of 0.5)" if thresholds is None else "at your threshold"
    )
    is_contradicted: Bools = table.decisions & (margins < -TOLERANCE)
    if is_contradicted.any():
        row = table.features.index[np.where(is_contradicted, margins, np.inf).argmin()]
        is_reversed = is_contradicted.sum() > table.decisions.sum() / 2
        raise InputError(
            f"{source.decision!r} accepts {is_contradicted.sum():,} of "
            f"{len(margins):,} rows that the model rejects {threshold_phrase}, such as data row "
            f"{row}.",
            key="population.decision",
            hint="If its output is a risk, set population.higher_is to 'worse'. " * int(is_reversed)
            + f"Check {threshold_key}. {MISMATCH_HINT} "
            + "If those rows are overrides, leave out the decision.",
        )
    subject = "your model with its decline rules" if table.decline_rules else "your model"
    if (is_declined := ~table.decisions & (margins > TOLERANCE)).any():
        counts = np.bincount(table.groups[is_declined], minlength=len(table.group_names))
        by_group = ", ".join(
            f"{table.group_names[group]}: {counts[group]:,}"
            for group in np.argsort(-counts, kind="stable")[:MAX_LISTED_GROUPS]
        )
        return [
            WarningNote(
                f"{source.decision!r} declines {is_declined.sum():,} of {len(margins):,} rows that "
                f"{subject} accepts {threshold_phrase} ({by_group}). Rules that are fitted or "
                "simulated here do not repeat those declines, which may explain a difference from "
                "your decisions."
            )
        ]
    return [
        f"{subject.capitalize()} reproduces {source.decision!r} in all {len(margins):,} rows, "
        f"{threshold_phrase}."
    ]


def _verify_rules(table: Table, source: DataSourceSettings, decisions: Bools) -> None:
    """Raise `InputError` if `decisions` accept a row that a decline rule of `table` declines."""
    for rule in table.decline_rules:
        if (is_contradicted := decisions & rule.evaluate(table.features)).any():
            raise InputError(
                f"{source.decision!r} accepts {is_contradicted.sum():,} of {len(decisions):,} rows "
                f"that the rule {rule.text!r} declines, such as data row "
                f"{table.features.index[is_contradicted.argmax()]}.",
                key="population.decision",
                hint=f"Check the rule's bound and units in {RULES_KEY}. If those rows are "
                "overrides, leave out the decision.",
            )
