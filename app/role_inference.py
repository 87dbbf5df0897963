"""Inference of each column's role from its name and values, for `init` and uploads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import format_list
from fairveil.mechanisms.identifiers import is_identifier, split_words
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.feature_constraints import normalise_features
from fairveil.scenarios.tables.column_reader import MAX_CATEGORIES, ColumnReader
from fairveil.scenarios.tables.expressions import ColumnExpression
from fairveil.scenarios.tables.io import read_raw_table
from fairveil.scenarios.tables.parsing import parse_categories, parse_numbers
from fairveil.scenarios.tables.quality import identifiers
from fairveil.scenarios.tables.quality.heuristics import (
    GROUP_WORDS,
    get_exclusion_reason,
    suggest_role,
)
from fairveil.scenarios.tables.raw_table import RawTable

# Takes a key, its description and the likely answers. Returns the answer, or None for none.
Prompt = Callable[[str, str, list[str]], str | None]

READER_KEYS = ("where", "missing", "columns", "sheet", "encoding", "decimal")
PROFILE_ROW_COUNT = 50_000
MAX_PROPOSED_GROUPS = MAX_CODE_COUNT = 12
MAX_PROPOSED_MUTABLE = 3
MIN_QUOTED_VALUE_COUNT = 5  # a rarer value could identify a person
LABEL_WORDS = {"y", "label", "target", "outcome"}
OUTCOME_WORDS = {
    "class", "repaid", "approved", "hired", "passed", "accepted", "default", "defaulted", "fraud",
    "churn", "churned", "bad", "rejected", "failed", "deny", "denied", "risk", "recid", "attrition",
}  # fmt: skip
# Prefixes of the words in a column name that suggest a mutable feature.
MUTABLE_STEMS = (
    "income", "salary", "earning", "sav", "balance", "deposit", "debt", "dti", "ltv", "utili",
    "amount", "amnt", "term", "hours", "downpay",
)  # fmt: skip
# Prefixes that suggest history or context, which an applicant cannot change.
IMMUTABLE_STEMS = (
    "previous", "prior", "past", "last", "hist", "arrear", "late", "delinq", "overdue", "due",
    "median", "tract", "area", "parent", "paid", "recover", "funded", "termin",
)  # fmt: skip


class ColumnProfile:
    """The inferred type and role of one column."""

    def __init__(self, column: pd.Series, decimal: str | None) -> None:
        self.name, self.words = str(column.name), set(split_words(str(column.name)))
        # With this many values, merging their spellings would not change the role.
        has_many_values = column.nunique() > MAX_CATEGORIES
        self.value_counts = (
            column if has_many_values else pd.Series(parse_categories(column))
        ).value_counts()
        numbers, parse_errors = parse_numbers({self.name: column}, decimal, None)
        self.numbers, self.is_numeric = numbers.get(self.name), bool(numbers or parse_errors)
        suggestion = suggest_role(column, self.is_numeric)
        self.suggested_key = suggestion.key if suggestion else None
        self.contents = suggestion.contents if suggestion else ""
        self.exclusion_reason = self._get_exclusion_reason(column)
        if suggestion and suggestion.key == "drop" and not self.exclusion_reason:
            self.exclusion_reason = f"it holds {suggestion.contents}"

    @property
    def is_likely_mutable(self) -> bool:
        """Whether to propose it as mutable. Few values suggest codes, and a digit a past month."""
        is_numeric_feature = (
            self.is_numeric
            and len(self.value_counts) > MAX_CODE_COUNT
            and not (self.exclusion_reason or self.suggested_key)
        )
        has_mutable_stem, has_immutable_stem = (
            any(word.startswith(stems) for word in self.words)
            for stems in (MUTABLE_STEMS, IMMUTABLE_STEMS)
        )
        return (
            is_numeric_feature
            and has_mutable_stem
            and not has_immutable_stem
            and not any(map(str.isdigit, self.name))
        )

    def describe_values(self) -> str:
        """Summarise the column's values, without quoting any that could identify a person."""
        count_text = f"{len(self.value_counts):,} values"
        if self.exclusion_reason:
            return count_text
        if self.numbers is not None and len(self.value_counts) > 2:
            return f"numbers, {np.nanmin(self.numbers):.6g} to {np.nanmax(self.numbers):.6g}"
        frequent_values = self.value_counts.index[self.value_counts >= MIN_QUOTED_VALUE_COUNT]
        return (
            f"{count_text}: {format_list(frequent_values, 3)}"
            if 0 < len(frequent_values) <= len(self.value_counts) <= MAX_CODE_COUNT
            else count_text
        )

    def _get_exclusion_reason(self, column: pd.Series) -> str | None:
        """Return why `column` should not be a feature, or None."""
        if is_identifier(column) or identifiers.is_personal_name_column(column):
            return "it identifies people or records"
        if self.is_numeric and self.numbers is None:
            return None
        return get_exclusion_reason(column, self.numbers)


def read_source_table(settings: dict[str, Any], path: Path, **upload_options: Any) -> RawTable:
    """Read the file at `path`, given `population` `settings` that may still lack the roles."""
    source = _build_source_settings(settings, file=path)
    expected_columns = [*get_names(settings, "label"), *get_names(settings, "group")]
    return read_raw_table(
        path, expected_columns, source.encoding, source.sheet, source.columns, **upload_options
    )


def _build_source_settings(settings: dict[str, Any], file: Path) -> DataSourceSettings:
    """Validate the `READER_KEYS` in `settings`, with placeholders for the required roles."""
    reader_settings = {key: settings[key] for key in READER_KEYS if key in settings}
    placeholder_roles = {"label": "any", "favourable": "any", "group": "any", "mutable": []}
    return load_scenario(
        {"population": {"file": file} | placeholder_roles | reader_settings}
    ).population


def profile_columns(raw_table: RawTable, settings: dict[str, Any]) -> dict[str, ColumnProfile]:
    """Profile each column on a sample of rows, after applying the `READER_KEYS` in `settings`."""
    source = _build_source_settings(settings, file=Path())
    reader = ColumnReader(raw_table, source)
    reader.rows = reader.rows[:: max(1, len(reader.rows) // PROFILE_ROW_COUNT)]
    return {name: ColumnProfile(reader.get_cells(name), source.decimal) for name in reader.names}


def get_names(settings: dict[str, Any], key: str) -> list[str]:
    """Return the column names under `key` in `settings`, as a list."""
    return list(normalise_features(settings.get(key) or []))


def propose_roles(
    columns: dict[str, ColumnProfile], settings: dict[str, Any], prompt: Prompt
) -> dict[str, Any]:
    """Return the keys of `population`. Those in `settings` take precedence over the proposals.

    `prompt` is called for each role that the columns leave ambiguous.
    """

    def resolve_columns(key: str, names: list[str]) -> list[str]:
        """Return the column that each of `names`, which may be a comparison, refers to."""
        return [
            ColumnExpression.from_text(name, columns, f"population.{key}").column for name in names
        ]

    def choose_column(
        key: str, description: str, likely: list[ColumnProfile], possible: list[ColumnProfile]
    ) -> str | None:
        """Return the only `likely` column, or else prompt with those or the `possible` ones."""
        if len(likely) == 1:
            return likely[0].name
        return prompt(key, description, [column.name for column in likely or possible])

    role_keys = (
        "label",
        "group",
        "person",
        "score",
        "decision",
        "weight",
        "held_out",
        "drop",
        "sensitive",
    )
    assigned_names = [
        name for key in role_keys for name in resolve_columns(key, get_names(settings, key))
    ]
    low_cardinality = [
        column
        for column in columns.values()
        if 2 <= len(column.value_counts) <= MAX_PROPOSED_GROUPS
    ]
    low_cardinality = [
        column
        for column in low_cardinality
        if column.name not in assigned_names and not column.exclusion_reason
    ]
    sensitive_columns = [
        column
        for column in low_cardinality
        if column.suggested_key == "sensitive" or "group" in column.words
    ]
    likely_groups = [
        column for column in sensitive_columns if column.words & {*GROUP_WORDS, "group"}
    ] or sensitive_columns
    binary = [
        column
        for column in low_cardinality
        if len(column.value_counts) == 2 and column not in sensitive_columns
    ]
    likely_labels = [column for column in binary if LABEL_WORDS & column.words]
    likely_labels = (
        likely_labels or [column for column in binary if OUTCOME_WORDS & column.words] or binary
    )

    label = settings.get("label") or choose_column(
        "label", "the column with the outcome", likely_labels, []
    )
    population: dict[str, Any] = {"label": label}
    if label:
        assigned_names.append(
            (outcome := ColumnExpression.from_text(label, columns, "population.label")).column
        )
        if not outcome.operator:
            values = sorted(map(str, columns[outcome.column].value_counts.index))
            description = f"the value of {outcome.column!r} that is good for the applicant"
            population["favourable"] = settings.get("favourable") or prompt(
                "favourable", description, values
            )
    possible_groups = [column for column in low_cardinality if column.name not in assigned_names]
    group = get_names(settings, "group") or get_names(
        {
            "group": choose_column(
                "group", "the column with the groups", likely_groups, possible_groups
            )
        },
        "group",
    )
    assigned_names += resolve_columns("group", group)

    unassigned = [column for column in columns.values() if column.name not in assigned_names]
    weight_columns = [column for column in unassigned if column.suggested_key == "weight"]
    if weight_columns and "weight" not in settings:
        population["weight"] = choose_column(
            "weight", "the column with the sample weights", weight_columns, []
        )
    categorical = resolve_columns("categorical", get_names(settings, "categorical"))
    coded_names = [
        column.name
        for column in unassigned
        if column.suggested_key == "categorical" and not column.exclusion_reason
    ]
    categorical = list(dict.fromkeys([*categorical, *coded_names]))
    required_names = [*categorical, *resolve_columns("mutable", get_names(settings, "mutable"))]
    mutable = [
        column.name
        for column in unassigned
        if column.is_likely_mutable and column.name not in categorical
    ]
    sensitive = get_names(settings, "sensitive") + [
        column.name
        for column in unassigned
        if (column.suggested_key == "sensitive" or column in sensitive_columns)
        and not (
            column.exclusion_reason
            or column.name in resolve_columns("mutable", get_names(settings, "mutable"))
        )
    ]
    drop = [
        column.name
        for column in unassigned
        if (column.exclusion_reason or column.suggested_key in ("weight", "decision", "score"))
        and column.name not in (*required_names, population.get("weight"))
    ]
    return (
        population
        | {
            "group": group[0] if len(group) == 1 else group,
            "mutable": mutable[:MAX_PROPOSED_MUTABLE],
        }
        | settings
        | ({"sensitive": sensitive} if sensitive else {})
        | ({"categorical": categorical} if categorical else {})
        | {"drop": [*get_names(settings, "drop"), *drop]}
    )
