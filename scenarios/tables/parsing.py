"""Parsers from cells to numbers, dates and categories. An ambiguous format is an error."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.scenarios.names import INTEGER_PATTERN, casefold_name, normalise_text

SPREADSHEET_ERRORS = (
    "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!",
)  # fmt: skip
MISSING_VALUES = (
    "", "?", "-", ".", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n", *SPREADSHEET_ERRORS,
)  # fmt: skip
# 'NA' and '-' can name a group.
MISSING_GROUP_VALUES = ("", "?", "#n/a", *SPREADSHEET_ERRORS)
DURATION_PATTERN = r"-?\d+ days?,?( \+?\d\d?:\d\d:\d\d(\.\d+)?)?"  # pandas' Timedelta format
# Regular expression substitutions that remove a number's formatting without changing its value.
NUMBER_SUBSTITUTIONS = {
    "[\\s\u00a0\u202f]+": " ",
    "^'|[$€£¥]": "",
    r"[ '’](\d{3})\b": r"\1",  # Three digits are required, so that 5'9 and 5 9 remain text.
    r"^ +| +$": "",
    r"^([-+(−]) +": r"\1",
    r" +([%)])$": r"\1",
    "−": "-",
    r"^\((.+)\)$": r"-\1",
}


# More distinct non-numeric values than this are not just placeholders for "unknown".
MAX_INVALID_VALUE_COUNT = 20
# More distinct numbers than this in a text column may be amounts rather than codes.
MAX_CODE_COUNT = 20


@dataclass(frozen=True)
class ColumnError:
    """The reason why a column is invalid, with what is needed to suggest a correction."""

    reason: str
    invalid_values: tuple[str, ...] = ()  # values to suggest for `population.missing`
    is_sentinel: bool = False  # whether those are suspected sentinels, which may be valid numbers
    may_be_categorical: bool = False  # whether to suggest `population.categorical`
    key: str = ""  # the scenario key at fault, if any

    def __str__(self) -> str:
        return f"{self.key}: {self.reason}" if self.key else self.reason


def _build_number_pattern(decimal: str, thousands: str) -> str:
    """Return the regular expression of a number with these `decimal` and `thousands` separators."""
    integer_part = rf"([1-9]\d{{0,2}}(\{thousands}\d{{2,3}})*\{thousands}\d{{3}}|\d+)"
    return rf"[+-]?({integer_part}(\{decimal}\d*)?|\{decimal}\d+)(e[+-]?\d+)?%?"


# The first letter of a value that is neither a number nor in `MISSING_VALUES`.
WORD_PREFIX_PATTERN = "[a-mo-z]"
NUMBER_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_PATTERN = (
    rf"(\d{{1,4}}[-/. ]+(\d\d?|{_MONTH})[-/., ]+\d{{1,4}}|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})"
    r"([ t,]+\d\d?:.*)?"
)


def is_majority_match(cells: pd.Series, pattern: str) -> bool:
    """Return whether over half of the non-blank `cells` match `pattern`, ignoring case."""
    text = pc.utf8_trim_whitespace(pa.array(cells.astype("string[pyarrow]")))
    is_match = pc.match_substring_regex(text, f"^({pattern})$", ignore_case=True)
    return 2 * pc.sum(is_match, min_count=0).as_py() > len(text.filter(pc.not_equal(text, "")))


def is_date_column(column: pd.Series) -> bool:
    """Return whether most of the first 1,000 non-missing cells of `column` are dates."""
    return is_majority_match(column.dropna().head(1000), DATE_PATTERN)


def parse_dates(column: pd.Series, key: str) -> pd.Series:
    """Parse `column` as dates without a time, or raise `InputError` with `key`.

    Whether the day or the month comes first is inferred from fields above 12, and never assumed.
    """
    text = pd.Series(parse_categories(column.astype("string")))
    distinct_texts = pd.Series(text.cat.categories, dtype="string")
    leading_fields = (
        distinct_texts.str.extract(r"^(\d\d?)[-/. ]+(\d\d?)[-/. ]").dropna().astype(int)
    )
    is_day_first, is_month_first = (leading_fields > 12).any()
    if not is_date_column(column):
        raise InputError(
            f"column {column.name!r} does not hold dates.", key=key, hint="Save them as 2020-12-31."
        )
    if len(leading_fields) and is_day_first == is_month_first:
        raise InputError(
            f"in column {column.name!r}, {distinct_texts[leading_fields.index[0]]!r} could have "
            "the day or the month first.",
            key=key,
            hint="Save the dates as 2020-12-31.",
        )
    options = {"format": "mixed", "utc": True, "errors": "coerce"}
    dates = pd.to_datetime(distinct_texts, **options)
    if is_day_first:
        dates[leading_fields.index] = pd.to_datetime(
            distinct_texts[leading_fields.index], dayfirst=True, **options
        )
    if dates.isna().any():
        raise InputError(
            f"{distinct_texts[dates.isna().idxmax()]!r} is not a date.", key=key, hint="Correct it."
        )
    return dates.dt.tz_localize(None).dt.normalize().reindex(text.cat.codes)


def count_non_blank_cells(cells: pd.DataFrame) -> np.ndarray:
    """Return the number of non-blank cells in each row of `cells`."""
    counts = np.zeros(len(cells), np.intp)
    if cells.empty:
        return counts
    for _, column in cells.items():
        counts += (column.astype("string").fillna("").str.strip() != "").to_numpy(bool)
    return counts


def parse_categories(
    column: pd.Series, missing_values: tuple[str, ...] = MISSING_VALUES
) -> pd.Categorical:
    """Convert `column` to a categorical, merging values that differ only in case or whitespace.

    Each category takes its most frequent spelling. `missing_values` are case-folded, and become
    NaN.
    """
    codes, distinct_values = pd.factorize(column)
    values = list(distinct_values)  # iterating over an Arrow array is slow
    spelling_counts: Counter[str] = Counter()
    for value, count in zip(values, np.bincount(codes[codes >= 0]).tolist(), strict=True):
        spelling_counts[normalise_text(value)] += count
    canonical_spellings: dict[str, str] = {}
    for spelling in sorted(
        spelling_counts, key=lambda spelling: (-spelling_counts[spelling], spelling)
    ):
        canonical_spellings.setdefault(casefold_name(spelling), spelling)
    indices = {
        key: index
        for index, key in enumerate(sorted(set(canonical_spellings) - set(missing_values)))
    }
    category_codes = np.array([*(indices.get(casefold_name(value), -1) for value in values), -1])
    return pd.Categorical.from_codes(
        category_codes[codes], [canonical_spellings[key] for key in indices]
    )


def is_numeric_column(column: pd.Series) -> bool:
    """Return whether `column` holds numbers or durations, by its first 1,000 non-missing cells."""
    if pd.api.types.is_numeric_dtype(column):
        return True
    sample = column.dropna().head(1000)
    return parse_durations(sample) is not None or bool(_FormattedNumbers.from_column(sample))


def mask_missing_values(column: pd.Series, missing_values: Collection[str]) -> pd.Series:
    """Return `column` with NaN in the cells that equal one of `missing_values`, ignoring case."""
    if not missing_values:
        return column
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        numbers = (
            pd.to_numeric(pd.Series(list(missing_values)), errors="coerce").dropna().to_numpy("f8")
        )
        values = column.to_numpy("f8", na_value=np.nan)
        return column.mask(np.isin(values, match_precision(values, numbers)))
    text = (
        column.astype("string[pyarrow]")
        .str.strip()
        .str.lower()
        .str.replace(r"\s+", " ", regex=True)
    )
    return column.mask(
        text.str.replace(INTEGER_PATTERN, r"\1", regex=True).isin(
            [normalise_text(value).lower() for value in missing_values]
        )
    )


def match_precision(values: Floats, bounds: Any, convert: Callable[..., Any] = np.asarray) -> Any:
    """Return `convert(bounds)` at the precision of `values`, for exact comparison.

    A bound is first rounded to single precision if the result occurs in `values`. Otherwise a value
    of 0.7 that was stored as float32 would be less than a bound of 0.7.
    """
    with np.errstate(over="ignore"):
        rounded = convert(np.asarray(bounds, "f4").astype("f8"))
    return np.where(np.isin(rounded, values), rounded, convert(np.asarray(bounds, "f8")))


def parse_numbers(
    columns: Mapping[str, pd.Series], decimal: str | None, separator: str | None
) -> tuple[dict[str, Floats], dict[str, ColumnError]]:
    """Return the values of the numeric `columns`, and the errors of those that are mostly numeric.

    A missing number is NaN, and text columns are omitted. `decimal` is the decimal mark, or None to
    infer it from all `columns`. `separator` is the file's delimiter, if it has one.
    """
    numbers, formatted_columns, decimal_marks, errors = {}, {}, set(), {}
    for name, column in columns.items():
        if isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(column):
            continue
        if pd.api.types.is_numeric_dtype(column):
            numbers[name] = column.to_numpy("f8", na_value=np.nan)
        elif (days := parse_durations(column)) is not None:
            numbers[name] = days
        elif (unformatted_values := _parse_unformatted_numbers(column, decimal)) is not None:
            numbers[name] = unformatted_values
            if (unformatted_values[:1000] > np.floor(unformatted_values[:1000])).any():
                decimal_marks.add(".")
        elif formatted := _FormattedNumbers.from_column(column):
            formatted_columns[name] = formatted

    decimal_marks |= {
        valid_marks
        for formatted in formatted_columns.values()
        if len(valid_marks := formatted.find_decimal_marks(decimal)) == 1
    }
    for name, formatted in formatted_columns.items():
        if isinstance(
            result := formatted.parse_values(decimal, decimal_marks, separator), ColumnError
        ):
            errors[name] = result
        else:
            numbers[name] = result
    for name in [name for name, values in numbers.items() if (np.abs(values) > 1e100).any()]:
        infinite_values = tuple(
            map(normalise_text, columns[name][np.abs(numbers.pop(name)) > 1e100].unique())
        )
        errors[name] = ColumnError(f"Column {name!r} holds an infinite number.", infinite_values)
    return numbers, errors


def parse_durations(column: pd.Series) -> Floats | None:
    """Return a column of durations in days, or None for any other column.

    Text with few distinct values, such as payment terms of '30 days', stays categorical.
    """
    if column.dtype.kind != "m":
        if not is_majority_match(column.head(1000), DURATION_PATTERN):
            return None
        text = column.astype("string").str.strip().str.lower()
        text = text.mask(text.isin((*MISSING_VALUES, "nat")))
        if (
            text.nunique() <= MAX_CODE_COUNT
            or not text.dropna().str.fullmatch(DURATION_PATTERN).all()
        ):
            return None
        column = pd.to_timedelta(text.astype(object).where(text.notna()), errors="coerce")
    return (column / pd.Timedelta(days=1)).to_numpy("f8", na_value=np.nan)


def _parse_unformatted_numbers(column: pd.Series, decimal: str | None) -> Floats | None:
    """Parse `column` with Arrow's cast, which is the fast path for the common case.

    Return None if a cell is not an unformatted number, or if a point may be a thousands separator.
    """
    text = pa.array(column.astype("string[pyarrow]"))
    sample = text[:1000]
    has_point = pc.any(pc.match_substring(text, ".")).as_py()
    is_point_decimal = pc.any(pc.match_substring_regex(sample, r"\.(\d\d?|\d{4,})$")).as_py()
    if has_point and (decimal == "," or not is_point_decimal):
        return None
    try:
        # Try the sample first, since a cast fails only after the last cell.
        for cells in (sample, text):
            values = pc.if_else(pc.equal(cells, ""), None, cells).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return values.to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class _FormattedNumbers:
    """A column of numbers with thousands separators, currency symbols or other formatting."""

    column: pd.Series
    codes: Indexes  # each row's index in `text`
    text: pd.Series  # the distinct cells, after `NUMBER_SUBSTITUTIONS`
    is_valid_by_mark: dict[str, Bools]  # by decimal mark, whether each is a number or blank

    @classmethod
    def from_column(cls, column: pd.Series) -> Self | None:
        """Normalise the distinct cells of `column`, or return None if it is a text column."""
        codes, values = pd.factorize(column.astype("string[pyarrow]").fillna(""))
        lowered_values, counts = values.str.lower(), np.bincount(codes)
        is_non_word = ~np.asarray(lowered_values.str.match(WORD_PREFIX_PATTERN), bool)
        if 2 * counts[is_non_word].sum() < len(codes) and is_non_word.sum() <= MAX_CODE_COUNT:
            # A fast approximation of the test below, without its regular expressions.
            return None
        if not is_non_word.all() and not lowered_values.str.contains(r"\d").any():
            return None  # It has a word and no number.
        text = pd.Series(lowered_values)
        for pattern, replacement in (
            NUMBER_SUBSTITUTIONS.items() if text.str.contains("[^-0-9.,]").any() else ()
        ):
            text = text.str.replace(pattern, replacement, regex=True)
        is_blank = text.isin(MISSING_VALUES).to_numpy()
        is_valid = {
            mark: text.str.fullmatch(NUMBER_PATTERNS[mark]).to_numpy(bool)
            for mark in NUMBER_PATTERNS
        }
        is_numeric = is_valid["."] | is_valid[","]
        # One word, such as "None", can fill most rows of a column of amounts.
        has_amounts = is_numeric.sum() > max(MAX_CODE_COUNT, 10 * (~is_numeric & ~is_blank).sum())
        if 2 * counts[is_numeric].sum() < counts[~is_blank].sum() and not has_amounts:
            return None
        return cls(
            column,
            codes,
            text.mask(is_blank),
            {mark: is_valid[mark] | is_blank for mark in is_valid},
        )

    def find_decimal_marks(self, decimal: str | None) -> str:
        """Return the decimal marks that are valid for all cells, trying only `decimal` if set."""
        return "".join(mark for mark in decimal or ".," if self.is_valid_by_mark[mark].all())

    def parse_values(
        self, decimal: str | None, table_marks: set[str], separator: str | None
    ) -> Floats | ColumnError:
        """Return each row's number, or an error for an invalid cell or an ambiguous decimal mark.

        `table_marks` are the decimal marks that the table's unambiguous columns use. `decimal` and
        `separator` are as for `parse_numbers`.
        """
        name = self.column.name
        if not (marks := self.find_decimal_marks(decimal)):
            best_mark = max(
                decimal or ".,", key=lambda mark: self.is_valid_by_mark[mark][self.codes].sum()
            )
            invalid_cells = self.column[~self.is_valid_by_mark[best_mark][self.codes]]
            invalid_values = tuple(
                map(normalise_text, invalid_cells.unique()[: MAX_INVALID_VALUE_COUNT + 1])
            )
            suffix = f", and others hold {format_list(invalid_values[1:], 4)}" * (
                len(invalid_values) > 1
            )
            return ColumnError(
                f"Column {name!r} is mostly numbers, but data row {invalid_cells.index[0]} holds "
                f"{invalid_values[0][:60]!r}{suffix}.",
                invalid_values * (len(invalid_values) <= MAX_INVALID_VALUE_COUNT),
                may_be_categorical=len(self.text) <= 200,
            )
        mark, ambiguous_cells = marks[0], self.text[self.text.str.contains("[.,]").fillna(False)]
        if len(marks) == 2 and len(ambiguous_cells):
            # Decimals are written as 2.600 and 561.000, or as 2.6 and 561, but never as 2.600 and
            # 561.
            is_mixed = (
                len(ambiguous_cells) < self.text.count() and ambiguous_cells.str.endswith("0").any()
            )
            if len(table_marks) == 1:
                (mark,) = table_marks
            elif is_mixed or separator not in (",", None) or "," in ambiguous_cells.iloc[0]:
                return ColumnError(
                    f"in column {name!r}, {ambiguous_cells.iloc[0]!r} could have a decimal mark "
                    "or a thousands separator. Set it to '.' or ','.",
                    key="population.decimal",
                )
        normalised = self.text.str.replace("," if mark == "." else ".", "").str.replace(",", ".")
        values = (
            normalised.str.removesuffix("%")
            .astype("float64[pyarrow]")
            .to_numpy("f8", na_value=np.nan)
        )
        is_percentage = normalised.str.endswith("%").fillna(False).to_numpy(bool)
        return np.where(is_percentage, values / 100, values)[self.codes]
