"""Interpretation of the binary columns: the label, the decision and the held-out flag."""

from dataclasses import replace

import pandas as pd

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.identifiers import split_words
from fairveil.mechanisms.typing import Bools
from fairveil.scenarios.names import BOOLEAN_WORDS, casefold_name, resolve_value
from fairveil.scenarios.tables.expressions import ColumnExpression

# A true value in a decision column is known to be favourable only if its name has such a word.
APPROVAL_WORDS = {
    "accept", "accepted", "admit", "admitted", "approve", "approved", "approval", "grant",
    "granted", "hire", "hired", "offer", "offered", "originated", "pass", "passed", "selected",
}  # fmt: skip
REJECTION_STEMS = (
    "den",
    "declin",
    "reject",
    "refus",
    "fail",
    "flag",
    "block",
    "risk",
    "default",
    "fraud",
)


def resolve_favourable_label(
    column: pd.Series, label: ColumnExpression, favourable: str | None
) -> str:
    """Return the category of the label `column` that the setting `favourable` refers to."""
    values = list(column.cat.remove_unused_categories().cat.categories)
    if len(values) != 2:
        raise InputError(
            f"column {column.name!r} should have two values, but has "
            f"{format_list(values) or 'none'}.",
            key="population.label",
            hint="List any that mean 'not known yet' under population.missing, or give a "
            "comparison such as 'grade >= 10'.",
        )
    key = "population.favourable"
    if label.operator:
        truth_value = resolve_value(
            favourable or "true", ["true", "false"], key, "outcome of a comparison"
        )
        return values[BOOLEAN_WORDS[truth_value]]
    return resolve_value(favourable, values, key, "label")


def find_held_out_rows(column: pd.Series, expression: ColumnExpression, labels: pd.Series) -> Bools:
    """Return the mask of the rows where `expression` is true. The others need both `labels`."""
    is_held_out = _find_true_rows(
        column, expression, "Give yes and no, or a comparison: 'year >= 2020'."
    )
    if not is_held_out.any() or labels[~is_held_out].nunique() < 2:
        raise InputError(
            f"{str(expression)!r} should hold out some rows, and leave both labels for training.",
            key="population.held_out",
        )
    return is_held_out


def find_accepted_rows(
    column: pd.Series,
    expression: ColumnExpression,
    labels: pd.Series | None,
    favourable: str | None,
) -> tuple[Bools, str]:
    """Return the mask of the favourable decisions in `column`, and a note with the condition.

    `favourable` is the favourable label, or the favourable decision if `labels` is None.
    """
    values = {casefold_name(value): value for value in column.unique()}
    hint = f"Say which value is a favourable decision, as in '{expression.column} == VALUE'."
    words = set(split_words(expression.column))
    has_label_values = labels is not None and values.keys() <= set(
        map(casefold_name, labels.dropna().unique())
    )
    if expression.operator:
        pass
    elif len(values) > 2:
        hint = "If these are scores or probabilities, give the column as the score. " + hint
    elif labels is None and favourable:
        value = resolve_value(favourable, values.values(), "population.favourable", "decision")
        expression = replace(expression, operator="==", value=value)
        column = (column == value).map({True: str(expression)})
    elif values.keys() <= BOOLEAN_WORDS.keys():
        if "not" in words or any(word.startswith(REJECTION_STEMS) for word in words):
            raise InputError(
                f"in {expression.column!r}, yes may be a refusal. {hint}", key=expression.key
            )
        # If the favourable label is 0, a decision of 1 may mean "approve" or "will default".
        if not words & APPROVAL_WORDS and BOOLEAN_WORDS.get(casefold_name(favourable)) is False:
            raise InputError(f"the favourable label is {favourable!r}. {hint}", key=expression.key)
    elif has_label_values:
        expression = replace(expression, operator="==", value=str(favourable))
        column = (column == values.get(casefold_name(favourable), "")).map({True: str(expression)})
    suffix = "" if expression.operator else " is yes, true or 1"
    note = f"A decision is favourable where {expression}{suffix}."
    return _find_true_rows(column, expression, hint), note


def _find_true_rows(column: pd.Series, expression: ColumnExpression, hint: str) -> Bools:
    """Return the mask of the rows where the comparison `expression`, or else `column`, is true.

    A `column` with non-Boolean values raises `InputError` with `hint`.
    """
    if expression.operator:
        return (column == str(expression)).to_numpy()
    values = column.unique().tolist()
    if not all(casefold_name(value) in BOOLEAN_WORDS for value in values):
        raise InputError(
            f"column {expression.column!r} holds {format_list(values, 4)}.",
            key=expression.key,
            hint=hint,
        )
    return column.isin(
        [value for value in values if BOOLEAN_WORDS[casefold_name(value)]]
    ).to_numpy()
