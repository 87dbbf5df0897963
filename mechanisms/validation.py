"""Validation and encoding of the arrays that callers pass. No function modifies its input."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.metrics.confusion import UNLABELLED, ErrorCosts, Labels
from fairveil.mechanisms.typing import Bools, Floats, Indexes


def align_columns(**arguments: Any) -> dict[str, pd.Series]:
    """Convert each argument to a Series. Rows are matched by position, so indexes must be equal.

    Only `labels` may have missing values. Several columns of `groups` are joined into
    intersections, and an optional argument that is None is omitted.
    """
    check_same_index(*arguments.values())
    columns = {}
    for name, value in arguments.items():
        if value is None and name in ("labels", "sample_weight", "person"):
            continue
        value = value if hasattr(value, "__len__") else np.asarray(value)
        frame = pd.DataFrame(value) if np.ndim(value) in (1, 2) else pd.DataFrame()
        if frame.empty or (frame.shape[1] > 1 and name != "groups"):
            raise InputError(f"one column is needed, not shape {np.shape(value)}.", key=name)
        if name != "labels" and (missing_count := int(frame.isna().to_numpy().any(axis=1).sum())):
            raise InputError(
                f"{missing_count} missing.", key=name, hint="Fill in or remove those rows."
            )
        first, *remaining = (column for _, column in frame.items())
        suffixes = [column.astype(str) for column in remaining]
        columns[name] = first.astype(str).str.cat(suffixes, sep=" & ") if remaining else first
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name} {len(column)}" for name, column in columns.items())
        raise InputError(f"The lengths differ: {lengths}.")
    return columns


def assign_column(frame: pd.DataFrame, name: str, values: Any) -> pd.DataFrame:
    """Return a copy of `frame` with column `name` set. `DataFrame.assign` fails for "self"."""
    frame = frame.copy(deep=False)
    frame[name] = values
    return frame


def check_same_index(*values: Any) -> None:
    """Raise an `InputError` unless the pandas objects among `values` have equal indexes."""
    indexes = [value.index for value in values if isinstance(value, pd.Series | pd.DataFrame)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise InputError("The Series have different indexes. Align them, or pass plain arrays.")


def to_finite_array(column: pd.Series, name: str) -> Floats:
    """Return `column` as floats, or raise an `InputError` about `name` if any is not finite."""
    if not pd.api.types.is_numeric_dtype(column) or np.isinf(column.to_numpy("f8")).any():
        raise InputError("all must be finite numbers.", key=name)
    return column.to_numpy("f8")


def validate_sample_weights(columns: dict[str, pd.Series]) -> Floats | None:
    """Return the weights in the output of `align_columns`, or None if it has none."""
    if "sample_weight" not in columns:
        return None
    weights = to_finite_array(columns["sample_weight"], "sample_weight")
    if weights.min() < 0 or not weights.any():
        raise InputError("give weights of 0 or more, not all zero.", key="sample_weight")
    if "labels" in columns and columns["labels"][weights > 0].nunique() == 1:
        raise InputError("only one class of label has any weight.", key="sample_weight")
    return weights


def factorise_groups(column: pd.Series, weights: Floats | None = None) -> tuple[Indexes, list[Any]]:
    """Return each row's group index and the sorted group names. Every group must have weight."""
    codes, names = pd.factorize(column, sort=True)
    if len(names) < 2:
        raise InputError(
            f"two or more are needed, but there is only {format_list(names)}.", key="groups"
        )
    if weights is not None and not (totals := np.bincount(codes, weights)).all():
        raise InputError(
            f"group {str(names[totals.argmin()])!r} has no weight.", key="sample_weight"
        )
    return codes, names.tolist()


def encode_groups(column: pd.Series, fitted_groups: Iterable[Any]) -> Indexes:
    """Return each row's index in `fitted_groups`. An unseen group is an `InputError`."""
    codes, names = pd.factorize(column)
    index_by_name = {name: index for index, name in enumerate(fitted_groups)}
    if unseen := [name for name in names if name not in index_by_name]:
        raise InputError(
            f"{format_list(unseen)} did not occur in fitting, which had "
            f"{format_list(index_by_name)}.",
            key="groups",
        )
    return np.array([index_by_name[name] for name in names])[codes]


def encode_labels(column: pd.Series, favourable: object) -> Labels:
    """Return whether each label equals `favourable`, with `UNLABELLED` for a missing one."""
    values = pd.Series(column.unique()).dropna().tolist()
    if len(values) != 2 or favourable not in values:
        raise InputError(
            f"two values are needed, one of them favourable={favourable!r}, but they are "
            f"{format_list(values)}.",
            key="labels",
        )
    is_favourable = (column == favourable).to_numpy(bool, na_value=False)
    return np.where(column.isna(), UNLABELLED, is_favourable) if column.hasnans else is_favourable


def encode_decisions(column: pd.Series, labels: pd.Series | None, favourable: object) -> Bools:
    """Return the mask of accepted rows. `column` holds label values, or True for accepted."""
    if labels is None:
        values = column.unique().tolist()
        if len(values) > 2 or (len(values) == 2 and favourable not in values):
            raise InputError(
                f"two values are needed, one of them favourable={favourable!r}, but they are "
                f"{format_list(values, 3)}.",
                key="decisions",
            )
        return (column == favourable).to_numpy(bool)
    label_values = pd.Series(labels.unique()).dropna().tolist()
    if pd.api.types.is_bool_dtype(column) and not pd.api.types.is_bool_dtype(labels):
        if favourable == 0:
            raise InputError(
                "with 0 as the favourable label, True could mean either outcome.",
                key="decisions",
                hint="Give the labels' own values.",
            )
        return column.to_numpy(bool)
    if invalid := [value for value in column.unique()[:14].tolist() if value not in label_values]:
        is_score = pd.api.types.is_float_dtype(column)
        raise InputError(
            f"give booleans or the labels' own values, {format_list(label_values)}, not "
            f"{format_list(invalid, 3)}.",
            key="decisions",
            hint="Apply a threshold to scores first." if is_score else "",
        )
    return (column == favourable).to_numpy(bool)


def validate_error_costs(false_positive: float | None, false_negative: float | None) -> ErrorCosts:
    """Return the costs of errors, which must be positive and finite. None means 1."""
    for side, cost in (("positive", false_positive), ("negative", false_negative)):
        if cost is not None and not 0 < cost < np.inf:
            raise InputError(f"give a number above 0, not {cost}.", key=f"false_{side}_cost")
    return ErrorCosts(false_positive or 1.0, false_negative or 1.0)


def get_group_column_names(groups: Any) -> list[str] | None:
    """Return the column names of `groups` if it has several and all are strings, or else None."""
    names = list(groups) if isinstance(groups, pd.DataFrame) else []
    return names if len(names) > 1 and all(isinstance(name, str) for name in names) else None


def reorder_group_columns(groups: Any, fitted_names: list[str] | None) -> Any:
    """Return `groups` with its columns in the order of `fitted_names`, if both are named."""
    if not (fitted_names and (names := get_group_column_names(groups))):
        return groups
    if set(names) != set(fitted_names):
        raise InputError(
            f"the columns in fitting were {format_list(fitted_names)}, not {format_list(names)}.",
            key="groups",
        )
    return groups[fitted_names]


def compute_row_keys(rows: pd.Series | pd.DataFrame) -> pd.Series:
    """Return each row's hash plus the number of equal rows before it, so that duplicates differ."""
    hashes = pd.util.hash_pandas_object(rows, index=False)
    return hashes + hashes.groupby(hashes.to_numpy()).cumcount().astype("u8")


def hash_to_uniform(keys: pd.Series, seed: int) -> Floats:
    """Return a uniform value in [0, 1) for each key, which depends only on the key and `seed`."""
    hashes = pd.util.hash_pandas_object(keys, index=False).to_numpy()
    return (pd.util.hash_array(hashes ^ np.uint64(seed)) >> np.uint64(11)) / 2.0**53
