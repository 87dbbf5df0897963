"""The interface through which every library's fitted classifier is queried."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.schema.decision_maker import SCORER_KEY


class TreeliteModel(NamedTuple):
    """A model's trees in Treelite's format, and the function that encodes their input matrix."""

    model: Any
    encode: Callable[[Any], Floats]
    single_precision: bool


class ColumnSpec(NamedTuple):
    """The form in which a model takes one column.

    `kind` is "number", "text" (categories that the model does not list), "category" (one of
    `categories`), "categorical" (the same, in pandas' categorical dtype) or "unknown".
    """

    kind: Literal["number", "text", "category", "categorical", "unknown"] = "unknown"
    categories: Sequence[Any] = ()


NUMBER, TEXT, UNKNOWN = ColumnSpec("number"), ColumnSpec("text"), ColumnSpec("unknown")


class ModelAdapter:
    """A fitted binary classifier whose scores increase with the probability of its second class."""

    names: list[str] | None = None  # the input columns, if the model stores their names
    classes: list[Any] | None = None
    has_probabilities = True  # if so, the scores are log-odds
    was_fitted_on_cleaned_values = False
    is_boosted = False
    notes: Sequence[str] = ()

    def get_column_specs(self, cells: Sequence[pd.Series | None]) -> list[ColumnSpec]:
        """Return the spec of each input. `cells` has each input's column, or None if absent."""
        return [UNKNOWN] * len(cells)

    def compute_scores(self, frame: pd.DataFrame) -> Floats:
        """Return the score of each row of `frame`, whose columns are the model's inputs."""
        raise NotImplementedError

    def compute_contributions(self, frame: pd.DataFrame) -> Floats | None:
        """Return the library's TreeSHAP values as (row, input), or None if it computes none."""
        return None

    def export_trees(self) -> TreeliteModel | None:
        """Return the model's trees, or None if it cannot be expressed as a Treelite model."""
        return None

    def get_missing_markers(self) -> list[float]:
        """Return the numbers that the model treats like NaN."""
        return []

    def get_monotone_constraints(self) -> Mapping[int, int]:
        """Return the model's monotone constraints, as 1, -1 or 0 by the index of the input."""
        return {}

    def encode_monotone_inputs(self, frame: Any) -> tuple[Floats, Floats]:
        """Return `frame` as the matrix that the constraints apply to, and each column's sign."""
        return encode_signed_columns(frame, self.get_monotone_constraints())


def encode_signed_columns(frame: Any, signs: Mapping[int, int]) -> tuple[Floats, Floats]:
    """Return `frame` as a float matrix with text as sorted codes, and `signs` for every column."""
    table = pd.DataFrame(frame.toarray() if sparse.issparse(frame) else frame).infer_objects()
    columns = [
        column.to_numpy("f8", na_value=np.nan)
        if pd.api.types.is_numeric_dtype(column)
        else pd.factorize(column, sort=True)[0]
        for _, column in table.items()
    ]
    return np.array(columns, "f8").T, np.array([signs.get(i, 0) for i in range(len(columns))], "f8")


def score_inputs(model: ModelAdapter, frame: pd.DataFrame) -> Floats:
    """Return the scores of `model` for `frame`. A failure or non-finite score is an error."""
    try:
        scores = model.compute_scores(frame)
    except InputError:
        raise
    except Exception as error:  # each library has its own exception types
        reason = summarise_error(error)
        raise InputError(f"it cannot score this table's rows: {reason}", key=SCORER_KEY) from None
    if not np.isfinite(scores).all():
        raise InputError("it gives some rows a score that is not a number.", key=SCORER_KEY)
    return scores


def summarise_error(error: BaseException) -> str:
    """Return the message of `error` on one line, without any native stack trace."""
    return " ".join(str(error).partition("Stack trace")[0].split())[:300] or type(error).__name__


def encode_categories(frame: Any, categories: list[Any]) -> Floats:
    """Return `frame` as a float matrix, with each category as its code, or NaN if it is unknown.

    `categories` has a list for each categorical column, in order.
    """
    if not isinstance(frame, pd.DataFrame):
        return frame.toarray() if sparse.issparse(frame) else np.asarray(frame, "f8")
    frame = frame.copy(deep=False)
    for name, column_categories in zip(frame.select_dtypes("category"), categories, strict=True):
        codes = frame[name].cat.set_categories(column_categories).cat.codes
        frame[name] = codes.where(codes >= 0)
    return frame.to_numpy("f8")
