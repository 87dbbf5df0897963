"""Construction of a user's model's inputs directly from the table's uncleaned cells."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers.serialization import RARE_CATEGORY
from fairveil.scenarios.models.base import ColumnSpec
from fairveil.scenarios.models.categories import Matcher
from fairveil.scenarios.names import casefold_name, normalise_text
from fairveil.scenarios.schema.decision_maker import SCORER_KEY
from fairveil.scenarios.tables.model_cells import ModelCells
from fairveil.scenarios.tables.parsing import MISSING_VALUES, mask_missing_values

CATEGORIES_KEY = f"{SCORER_KEY}_categories"
MAX_UNSEEN_SHARE = 0.2
# The values that `pandas.read_csv` parses as NaN, as it did for a model fitted on the file.
PANDAS_NA_VALUES = (
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN",
    "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null",
)  # fmt: skip


class InputBuilder:
    """A converter from the `rows` of `source` to a model's inputs, which also collects notes.

    `codes` gives the number that stands for each category, by column.
    """

    def __init__(
        self, source: ModelCells, rows: pd.Index, codes: Mapping[str, Mapping[str, float]]
    ) -> None:
        self._source, self._rows, self._codes = source, rows, codes
        self.notes: list[str] = []
        # By column, the original text of numbers, for a model that may parse or look them up
        # itself.
        self.number_texts: dict[str, pd.Series] = {}
        # text columns for which the model's spec is unknown
        self.word_columns: list[str] = []

    def build_column(self, name: str, spec: ColumnSpec) -> pd.Series:
        """Return the table's column `name` in the form that `spec` requires."""
        cells = self._source.cells[name].loc[self._rows]
        if name in self._codes:
            return self._encode_words(cells, spec)
        if spec.kind == "text":
            return self._format_text(cells)
        if spec.kind in ("category", "categorical"):
            return self._match_categories(cells, spec)
        if spec.kind == "unknown" and self._source.is_typed and not _is_text_column(cells):
            return cells.infer_objects()
        if (numbers := self._parse_numbers(cells)) is not None:
            if spec.kind == "unknown" and self._is_text_ambiguous(cells):
                self.number_texts[name] = self._restore_missing(cells)
            return numbers
        if spec.kind == "number":
            raise create_missing_codes_error(cells)
        self.word_columns.append(name)
        return self._restore_missing(cells)

    def _parse_numbers(self, cells: pd.Series) -> pd.Series | None:
        """Return `cells` in the numeric or Boolean dtype that pandas infers, or None for text."""
        if (
            self._source.is_typed
            and isinstance(cells.dtype, np.dtype)
            and cells.dtype.kind in "biuf"
        ):
            return cells
        if cells.name in self._source.numbers:
            numbers = self._source.numbers[cells.name].loc[self._rows]
            is_integer = (numbers % 1 == 0).all() and numbers.abs().max() < 2**53
            return numbers.astype("i8") if is_integer else numbers
        text = cells.astype("string").str.strip().str.lower()
        booleans = text.map({"true": 1.0, "false": 0.0}).astype("f8")
        if (booleans.isna() & ~text.fillna("").isin(MISSING_VALUES)).any():
            return None
        return booleans if booleans.hasnans else booleans.astype(bool)

    def _is_text_ambiguous(self, cells: pd.Series) -> bool:
        """Return whether pandas would read the numbers in `cells` as text, as it does '5%'."""
        if self._source.is_typed or not _is_text_column(cells):
            return _is_text_column(cells)
        text = self._restore_missing(cells).dropna()
        return bool(pd.to_numeric(pd.Series(text.unique()), errors="coerce").hasnans)

    def _restore_missing(self, cells: pd.Series) -> pd.Series:
        """Return `cells` with NaN where `pandas.read_csv` gives NaN, unless they are typed."""
        if self._source.is_typed:
            return cells
        return cells.astype(object).where(cells.notna() & ~cells.isin(PANDAS_NA_VALUES), np.nan)

    def _format_text(self, cells: pd.Series) -> pd.Series:
        """Return `cells` as strings with "" for NaN, and add a warning if any is blank."""
        codes, values = pd.factorize(cells)
        names = [value if isinstance(value, str) else normalise_text(value) for value in values]
        text = pd.Series(np.array([*names, ""], object)[codes], cells.index, object, cells.name)
        blanks = text[text.isin([""] if self._source.is_typed else PANDAS_NA_VALUES)]
        if len(blanks):
            self.notes.append(
                WarningNote(
                    f"In {cells.name!r}, your model gets {len(blanks):,} blank cells as "
                    f"{format_list(blanks.unique(), 3)}. If it was fitted with another word for "
                    "those, "
                    "write that word in the table."
                )
            )
        return text

    def _match_categories(self, cells: pd.Series, spec: ColumnSpec) -> pd.Series:
        """Return `cells` with each value replaced by its match in `spec.categories`."""
        name, categories = cells.name, [value for value in spec.categories if not pd.isna(value)]
        if spec.kind == "categorical" and not categories:
            if isinstance(cells.dtype, pd.CategoricalDtype) and self._source.is_typed:
                return cells
            raise InputError(
                f"the model does not say which categories of {name!r} it knows.",
                key=CATEGORIES_KEY,
                hint=f"List them in the order of their codes, as in {{{name}: [first, second]}}.",
            )
        codes, values = pd.factorize(cells)
        values = pd.Series(list(values), dtype=object)
        indices = _find_indices(name, values, categories)
        # An unmatched cell is missing if pandas reads it as NaN, if `population.missing` lists it,
        # or if it is a placeholder and the model accepts missing values.
        missing_values = self._source.missing_values.get(name, [])
        is_missing = mask_missing_values(values.astype("string"), missing_values).isna()
        is_missing |= values.isin(() if self._source.is_typed else PANDAS_NA_VALUES)
        is_placeholder = values.map(casefold_name).isin(MISSING_VALUES)
        if len(categories) < len(spec.categories) or spec.kind == "categorical":
            is_missing |= is_placeholder
        is_unseen = (indices < 0) & ~is_missing.to_numpy(bool)
        if RARE_CATEGORY not in categories:
            share = float(np.append(is_unseen, False)[codes].mean())
            self._report_unseen(name, share, values[is_unseen], categories)
        if spec.kind == "categorical":
            matched = pd.Categorical.from_codes(np.append(indices, -1)[codes], categories)
            return pd.Series(matched, cells.index, name=name)
        if all(isinstance(value, int | float | np.number) for value in categories):
            values = pd.to_numeric(values, errors="coerce").astype(object)
        inputs = [
            categories[index] if index >= 0 else value if is_value_unseen else np.nan
            for index, value, is_value_unseen in zip(indices, values, is_unseen, strict=True)
        ]
        # scikit-learn's encoders distinguish None from NaN.
        missing_category = next((value for value in spec.categories if pd.isna(value)), np.nan)
        matched = pd.Series(np.array([*inputs, np.nan], object)[codes], cells.index, object, name)
        matched = matched.where(matched.notna(), missing_category)
        return (
            matched
            if any(isinstance(value, str) for value in categories)
            else matched.infer_objects()
        )

    def _report_unseen(
        self, name: str, share: float, unseen_values: pd.Series, categories: Sequence[Any]
    ) -> None:
        """Warn of the `share` of rows outside `categories`, or raise an error if it is large."""
        if share > MAX_UNSEEN_SHARE:
            are_codes = not any(isinstance(value, str) for value in categories)
            hint = (
                f"Give their codes as {CATEGORIES_KEY}." if are_codes else "Spell them as it does."
            )
            raise InputError(
                f"in {name!r} the model knows {format_list(categories, 6)}, but many rows hold "
                f"{format_list(unseen_values, 6)}.",
                key=SCORER_KEY,
                hint=hint,
            )
        if share:
            self.notes.append(
                WarningNote(
                    f"In {name!r}, {share:.1%} of the rows hold a category that your model never "
                    "saw."
                )
            )

    def _encode_words(self, cells: pd.Series, spec: ColumnSpec) -> pd.Series:
        """Return the `scorer_categories` codes of `cells`, in the form that `spec` requires."""
        name, code_by_word = cells.name, self._codes[cells.name]
        if spec.kind != "text" and any(isinstance(value, str) for value in spec.categories):
            raise InputError(
                f"the model knows the categories of {name!r}.",
                key=CATEGORIES_KEY,
                hint="Leave it out.",
            )
        value_indices, values = pd.factorize(cells.astype("string").fillna(""))
        words = list(code_by_word)
        indices = _find_indices(name, pd.Series(values), words)
        is_blank = pd.Series(values).map(casefold_name).isin(MISSING_VALUES).to_numpy()
        indices[(indices < 0) & is_blank] = words.index("") if "" in words else -1
        if (indices < 0).any():
            example = f"{{{words[0]}: 0, ..., '': -1}}, with nan for a missing number"
            raise InputError(
                f"the table also holds {format_list(values[indices < 0], 6)}.",
                key=f"{CATEGORIES_KEY}.{name}",
                hint=(
                    f"Give each value's code, as in {example}."
                    if is_blank[indices < 0].any()
                    else "Add those."
                ),
            )
        codes = pd.Series(
            np.array([*code_by_word.values()], "f8")[indices][value_indices], cells.index, name=name
        )
        codes = codes.astype("i8") if (codes % 1 == 0).all() else codes
        if spec.kind == "text":
            return self._format_text(codes)
        if spec.kind == "categorical" and not spec.categories:
            spec = spec._replace(categories=range(int(np.nanmax([*code_by_word.values()])) + 1))
        return self._match_categories(codes.where(codes != -1), spec) if spec.categories else codes


def create_missing_codes_error(cells: pd.Series) -> InputError:
    """Return the error for text `cells` that the model takes as numbers."""
    return InputError(
        f"the model takes {cells.name!r} as a number, but the column holds "
        f"{format_list(cells.dropna().unique(), 6)}.",
        key=CATEGORIES_KEY,
        hint="List them in the order of their codes from 0, as in "
        f"{{{cells.name}: [first, second]}}, or give each its code: {{first: 1, second: 2}}.",
    )


def _is_text_column(cells: pd.Series) -> bool:
    """Return whether the non-missing `cells` are strings."""
    return pd.api.types.infer_dtype(cells) == "string"


def _find_indices(name: str, values: pd.Series, categories: Sequence[Any]) -> np.ndarray:
    """Return the index in `categories` of each of the `values` of the column `name`, or -1."""
    matcher, indices = Matcher.from_categories(categories), []
    for value in values:
        if len(matches := matcher.find_indices(value)) > 1:
            raise InputError(
                f"in {name!r}, {value!r} could be any of the model's categories "
                f"{format_list(categories[index] for index in matches)}.",
                key=SCORER_KEY,
                hint="Spell one exactly.",
            )
        indices.append(matches[0] if matches else -1)
    return np.array(indices, np.intp)
