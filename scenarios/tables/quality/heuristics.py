"""Heuristics that infer a column's contents from its name and values.

A column that cannot be a feature is excluded. Any other ambiguous column gets a suggested role,
which `init` and uploads propose, and which a run or an audit only reports in a note.
"""

import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from fairveil.mechanisms.identifiers import MAX_CODE_COUNT, has_serial_numbers, split_words
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.tables.column_reader import MAX_CATEGORIES
from fairveil.scenarios.tables.parsing import is_date_column

MIN_ROW_COUNT, MAX_DISTINCT_COUNT, SAMPLE_SIZE = 30, 20_000, 5000
MAX_PROTECTED_VALUE_COUNT, MIN_ROWS_PER_CODE, MAX_DECISION_VALUE_COUNT = 100, 5, 4

GROUP_WORDS = {
    "sex", "gender", "race", "ethnicity", "ethnic", "religion", "nationality", "disability",
    "marital", "marriage",
}  # fmt: skip
PROTECTED_WORDS = GROUP_WORDS | {
    "female", "male", "married", "hispanic", "latino", "afam", "disabled", "pregnant", "veteran",
    "citizen", "citizenship",
}  # fmt: skip
# These patterns match a name in lower case, without anything but its letters.
PROTECTED_NAME = re.compile(
    "(co|applicant|borrower|customer|client|person|is){0,3}"
    "(age(above|over|under|below|plus|group|band|range|cat|category|in|years|yrs|at|application){0,3}"
    "|black|white|asian|minority|birthyear|yearofbirth|nativecountry|nationalorigin)"
    "|agep|racp|hisp|nativity|pobp|mar|dis|cit"  # American Community Survey variables
)
WEIGHT_NAME = re.compile(
    "p?wgtp?|fnlwgt|perwt|hhwt|asecwt|wtfinl|marsupwt|llcpwt|repwtp?"
    "|(p|sample|sampling|survey|person|household|final|design|case|population)(weight|wgt|wt)s?"
)
DECISION_NAME = re.compile(
    "(is|was|loan|final|model|credit)?(decision|approved|accepted|granted|declined|denied|rejected)(flag)?"
)
PREDICTION_NAME = re.compile(
    "pd|pdscore|(model|predicted|pred)(score|pd|output|prob|proba|probability|default)|prediction"
    "|(default|approval)?(prob|proba|probability)(of)?(default|bad|good)?"
)
RISK_WORDS = {"pd", "risk", "default", "fraud", "bad", "loss", "recid", "churn"}
CODE_SUFFIXES = {"zip", "zipcode", "postcode", "postal", "tract", "code", "id"}


class Suggestion(NamedTuple):
    """The key of `population` that a column probably belongs under, and its likely contents."""

    key: Literal["sensitive", "weight", "categorical", "drop", "decision", "score"]
    contents: str
    can_change_verdict: bool = False


SERIAL_NUMBERS = Suggestion("drop", "identifiers")


def get_exclusion_reason(cells: pd.Series, numbers: Floats | None) -> str | None:
    """Return why the column `cells` cannot be a feature, or None if it can.

    `numbers` has its parsed values, or is None for a text column.
    """
    if numbers is None:
        if is_date_column(cells):
            return "it holds dates"
        if (distinct_count := cells.nunique()) > max(MAX_CODE_COUNT, len(cells) / 2):
            return "most of its values appear only once"
        if distinct_count > MAX_DISTINCT_COUNT:
            return f"it has {distinct_count:,} different values"
        return None
    observed = numbers[~np.isnan(numbers)]
    if len(observed) < MIN_ROW_COUNT or (observed[:1000] % 1).any():
        return None
    words, min_value, max_value = split_words(str(cells.name)), observed.min(), observed.max()
    # A spreadsheet's serial date, or a date as YYYYMMDD.
    if "date" in words and (
        10_000 < min_value <= max_value < 80_000 or 19e6 < min_value <= max_value < 22e6
    ):
        return "it holds dates"
    is_index = {"id", "index", "unnamed"} & set(words) or max_value - min_value == len(observed) - 1
    if is_index and len(np.unique(observed)) > 0.9 * len(observed):
        return "it numbers the rows"
    return None


def suggest_role(column: pd.Series, is_numeric: bool) -> Suggestion | None:
    """Return the role that `column` probably needs, or None if it is an ordinary feature."""
    words = split_words(name := str(column.name))
    letters = "".join(words)
    if PROTECTED_NAME.fullmatch(letters) or (
        PROTECTED_WORDS & set(words) and column.nunique() <= MAX_PROTECTED_VALUE_COUNT
    ):
        return Suggestion("sensitive", "a protected attribute")
    if is_numeric and WEIGHT_NAME.fullmatch(letters):
        if name[-1].isdigit():
            return Suggestion("drop", "replicate weights", True)
        return Suggestion("weight", "sample weights", True)
    if is_numeric and words and words[-1] in CODE_SUFFIXES:
        max_count = min(MAX_CATEGORIES, max(MAX_CODE_COUNT, len(column) / MIN_ROWS_PER_CODE))
        max_count = MAX_CODE_COUNT if words[-1] == "id" else max_count
        return Suggestion("categorical" if column.nunique() <= max_count else "drop", "codes")
    if DECISION_NAME.fullmatch(letters) and column.nunique() <= MAX_DECISION_VALUE_COUNT:
        return Suggestion("decision", "your decisions", True)
    if is_numeric and PREDICTION_NAME.fullmatch(letters):
        return Suggestion("score", "your model's output", True)
    if is_numeric and has_serial_numbers(column):
        return SERIAL_NUMBERS
    if not is_numeric and _is_free_text(column):
        return Suggestion("drop", "free text")
    return None


def _is_free_text(column: pd.Series) -> bool:
    """Return whether `column` has many distinct values, of four or more words on average."""
    counts = column.head(SAMPLE_SIZE).value_counts()
    counts = counts[counts > 0]
    is_varied = len(counts) > MAX_CODE_COUNT or (len(counts) > 2 and (counts == 1).mean() > 0.5)
    return bool(is_varied and counts.index.astype("string").str.count(" ").to_numpy().mean() >= 3)
