"""Detection of a table's person column and identifier columns.

`mechanisms.identifiers` decides which columns are never features. The word lists here match a
different set of names, to find candidates for the person column. `legacy.py` depends on their exact
contents, so the two sets of patterns cannot be merged.
"""

import json
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.identifiers import MAX_CODE_COUNT, is_identifier, split_words
from fairveil.mechanisms.typing import Indexes
from fairveil.scenarios.tables.parsing import (
    MISSING_VALUES,
    is_date_column,
    is_majority_match,
    is_numeric_column,
)

ID_WORDS = {
    "id",
    "uuid",
    "guid",
    "ssn",
    "passport",
    "phone",
    "telephone",
    "mobile",
    "email",
    "mail",
}
PERSON_WORDS = {
    "applicant", "borrower", "candidate", "client", "cust", "customer", "employee", "member",
    "patient", "person", "student", "user", "account", "case", "subject", "respondent",
}  # fmt: skip
NUMBER_WORDS = {"no", "nr", "num", "number", "ref", "key", "code"}
NAME_WORDS = {"name", "fullname", "username"}
NAME_PART_WORDS = {
    "first", "last", "middle", "given", "family", "surname", "forename", "firstname", "lastname",
}  # fmt: skip
STAFF_WORDS = {"full", "officer", "agent", "manager", "underwriter", "recruiter", "contact", "loan"}
EMAIL_PATTERN = r"[^@\s]+@[^@\s]+\.\w+"
ANONYMOUS_VALUES = (*MISSING_VALUES, "none", "unknown", "anonymous")
# A column with no more distinct values than this holds categories rather than persons. The second
# limit applies to text that does not look like identifiers or personal names.
MAX_CATEGORY_COUNT, MAX_TEXT_CATEGORY_COUNT = 20, 50
# With more rows per value, such text more probably holds locations or occupations.
MAX_MEAN_ROWS_PER_PERSON = 30


class ScreeningResult(NamedTuple):
    """The name of the person column, if any, and the names of the identifier columns."""

    person: str | None
    identifiers: set[str]


class AmbiguousColumnError(InputError):
    """An error for a `column` that may or may not identify persons, which the user must decide."""

    def __init__(self, reason: str, column: str = "", *, key: str = "", hint: str = "") -> None:
        super().__init__(reason, key=key, hint=hint)
        self.column = column


def screen_columns(
    cells: pd.DataFrame,
    groups: Indexes,
    person_cells: pd.Series | None,
    is_person_set: bool,
    requested_names: Collection[str],
    feature_names: Collection[str],
    categorical_names: Collection[str],
) -> ScreeningResult:
    """Find the person column and the identifier columns among `cells`.

    `groups` has each row's group index. `is_person_set` says whether `population.person` is set,
    and `person_cells` is the column that it names. `requested_names` are the columns that the user
    listed as features, and `feature_names` those that are features by default. An ambiguous column
    raises `AmbiguousColumnError`, whose hint extends `categorical_names`.
    """
    for name in requested_names:
        check_not_identifier(cells[name], "population")
    cells = cells.drop(columns=list(requested_names))
    identifiers = {name for name, column in cells.items() if is_identifier(column)}
    repeated_names = find_repeated_columns(cells, groups)
    person = next(
        (name for name in repeated_names if name in identifiers and not is_person_set), None
    )
    person_cells = cells[person] if person else person_cells
    for name in (name for name in repeated_names if name not in identifiers):
        if not (person or is_person_set):
            raise _create_ambiguity_error(
                cells[name],
                "repeat, each within one group",
                name in feature_names,
                categorical_names,
            )
        if person_cells is not None and _is_person_specific(cells[name], person_cells):
            identifiers.add(name)
    identifiers |= {name for name, column in cells.items() if is_personal_name_column(column)}
    for name in (name for name in cells if name in feature_names and name not in identifiers):
        if (
            split_words(name)[-1:] == ["id"]
            and (distinct_count := cells[name].nunique()) > MAX_CODE_COUNT
        ):
            if distinct_count <= cells[name].count() / 2:
                raise _create_ambiguity_error(cells[name], "repeat", True, categorical_names)
            identifiers.add(name)
    return ScreeningResult(person, identifiers)


def check_not_identifier(column: pd.Series, key: str) -> None:
    """Raise `InputError` if `column`, which the user listed under `key`, is an identifier."""
    if is_identifier(column) and column.nunique() > MAX_CODE_COUNT:
        raise InputError(
            f"column {column.name!r} looks like an identifier, so it cannot be a feature or a "
            "group. Do not list it as one. If it holds something else, rename it.",
            key=key,
        )


def _create_ambiguity_error(
    column: pd.Series, description: str, is_feature: bool, categorical_names: Collection[str]
) -> AmbiguousColumnError:
    """Return the error for `column`, with the settings that resolve its role.

    `description` says how its values repeat. `is_feature` says whether it is a feature by default.
    """
    name = str(column.name)
    person_setting = json.dumps(name, ensure_ascii=False)
    categorical_setting = json.dumps([*categorical_names, name], ensure_ascii=False)
    alternative = (
        "If it is a feature, such as a place or a job, give `population.categorical: "
        f"{categorical_setting}`."
        if is_feature
        else 'If each row is a different person, give `population.person: "none"`.'
    )
    drop_hint = " To ignore it, list it under population.drop." * (description == "repeat")
    return AmbiguousColumnError(
        f"Column {name!r} has {column.nunique():,} values that {description}.",
        name,
        hint=f"If it tells people apart, give `population.person: {person_setting}`. "
        f"{alternative}{drop_hint}",
    )


def _is_person_specific(column: pd.Series, person_cells: pd.Series) -> bool:
    """Return whether over 90% of the values of `column` each belong to a single person."""
    person_counts = (
        pd.Series(encode_persons(person_cells)).groupby(encode_persons(column)).nunique()
    )
    return bool((person_counts == 1).mean() > 0.9)


def encode_persons(cells: pd.Series) -> Indexes:
    """Return an integer ID for the person in each of `cells`, ignoring case and extra whitespace.

    Each missing or anonymous cell gets a distinct ID.
    """
    codes, values = pd.factorize(cells)
    normalised = pd.Series(values).astype("string[pyarrow]").str.strip().str.lower()
    merged_codes = pd.factorize(
        normalised.mask(normalised.isin(ANONYMOUS_VALUES)).str.replace(r"\s+", " ", regex=True)
    )[0]
    codes = np.append(merged_codes, -1)[codes]
    return np.where(codes < 0, len(values) + np.arange(len(codes)), codes)


def _is_id_name(name: str) -> bool:
    """Return whether `name` resembles `id`, `customerid`, `idcode`, `client no` or `nr`."""
    words = set(split_words(name))
    stems = {
        stem
        for word in words
        for stem in {word.removesuffix("id"), word.removeprefix("id")} - {word}
    }
    is_number_name = words - {"code"} and words <= PERSON_WORDS | NUMBER_WORDS
    return bool(
        words & ID_WORDS
        or stems & (PERSON_WORDS | NUMBER_WORDS | {"p", "u", "hh"})
        or is_number_name
    )


def is_personal_name_column(cells: pd.Series) -> bool:
    """Return whether the name or values of `cells` indicate personal names or e-mail addresses."""
    if pd.api.types.is_numeric_dtype(cells):
        return False
    words, sample = set(split_words(str(cells.name))), cells.dropna().head(200)
    allowed_words = NAME_WORDS | NAME_PART_WORDS | PERSON_WORDS | STAFF_WORDS
    if words & (NAME_WORDS | NAME_PART_WORDS) and words <= allowed_words:
        return not is_numeric_column(cells) and sample.astype("string").nunique() > 2
    return is_majority_match(sample, EMAIL_PATTERN)


def find_repeated_columns(cells: pd.DataFrame, groups: Indexes) -> list[str]:
    """Return the columns of `cells` with many values that repeat, each within one of the `groups`.

    The names are sorted with the most probable person column first.
    """
    # The probability that two random rows are in different groups.
    mismatch_probability = 1 - ((np.bincount(groups) / len(groups)) ** 2).sum()
    sort_keys = {}
    for name, column in cells.items():
        words, is_id = set(split_words(name)), _is_id_name(name)
        is_identifying = is_id or is_personal_name_column(column)
        if words & NAME_PART_WORDS or not (is_identifying or _is_high_cardinality_text(column)):
            continue  # A first name is shared by many persons, mostly of one sex.
        codes = encode_persons(column)
        row_counts = np.bincount(codes)
        distinct_count = np.count_nonzero(row_counts)
        if distinct_count == len(codes) or distinct_count <= (
            MAX_CATEGORY_COUNT if is_identifying else MAX_TEXT_CATEGORY_COUNT
        ):
            continue
        first_groups, last_groups = np.empty((2, len(row_counts)), np.intp)
        first_groups[codes[::-1]], last_groups[codes] = groups[::-1], groups
        mismatch_count, expected_mismatch_count = (
            (first_groups != last_groups)[row_counts > 1].sum(),
            mismatch_probability * (row_counts > 1).sum(),
        )
        # A column that is not known to be identifying needs enough repeats to rule out coincidence,
        # and no very frequent default value.
        is_significant = (
            expected_mismatch_count >= 5 and row_counts.max() <= 10 * MAX_MEAN_ROWS_PER_PERSON
        )
        if mismatch_count <= expected_mismatch_count / 5 and (
            is_identifying
            or (is_significant and len(codes) <= MAX_MEAN_ROWS_PER_PERSON * distinct_count)
        ):
            sort_keys[name] = (
                not words & PERSON_WORDS,
                not is_id,
                not is_identifying,
                distinct_count,
            )
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _is_high_cardinality_text(column: pd.Series) -> bool:
    """Return whether `column` has many distinct values that are neither numbers nor dates."""
    return (
        not is_numeric_column(column)
        and column.nunique() > MAX_TEXT_CATEGORY_COUNT
        and not is_date_column(column)
    )
