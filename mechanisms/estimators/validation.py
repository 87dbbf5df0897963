"""Validation of `X` and `y`, and other helpers that the scikit-learn estimators share."""

import copy
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import clone, get_config
from sklearn.pipeline import Pipeline
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, has_fit_parameter, validate_data

from fairveil.mechanisms import validation
from fairveil.mechanisms.errors import InputError, format_list, suggest_choice


def validate_features(estimator: Any, X: Any, is_fitting: bool) -> pd.DataFrame:
    """Return `X` as a DataFrame. Columns match by name, so only an array must keep its width."""
    is_frame = isinstance(X, pd.DataFrame)
    checked = X if is_frame else check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    if is_fitting or not is_frame:
        validate_data(estimator, checked, reset=is_fitting, skip_check_array=True)
    return pd.DataFrame(checked).infer_objects()


def select_columns(frame: pd.DataFrame, selection: Any, key: str) -> pd.DataFrame:
    """Return the column or columns `selection`, or raise an `InputError` about `key`."""
    names = list(selection) if isinstance(selection, list | tuple) else [selection]
    for name in names:
        if name not in frame:
            raise InputError(
                f"there is no column {name!r}.", key=key, hint=suggest_choice(name, frame)
            )
    return frame[names]


def extract_groups(frame: pd.DataFrame, group: Any) -> Any:
    """Return each row's group. `group` is one or more columns, or a function of `frame`."""
    return group(frame) if callable(group) else select_columns(frame, group, "group")


def validate_labels(X: Any, y: Any) -> NDArray[Any]:
    """Return `y` as a 1-D array, which must have two classes and no missing value."""
    if y is None:
        raise InputError(
            "this estimator requires y to be passed, but the target y is None.", key="y"
        )
    validation.check_same_index(X, y)
    values = np.asarray(y)
    labels = column_or_1d(values, warn=values.ndim > 1 and not isinstance(y, pd.DataFrame))
    if missing_count := int(pd.isna(labels).sum()):
        raise InputError(
            f"{missing_count} missing, or NaN.", key="y", hint="Fit on the rows that have a label."
        )
    check_classification_targets(labels)
    if len(classes := np.unique(labels)) != 2:
        description = "one class" if len(classes) == 1 else format_list(classes, 4)
        raise InputError(
            f"Only binary classification is supported, and it has {description}.", key="y"
        )
    return labels


def clone_estimator(estimator: Any) -> Any:
    """Return an unfitted copy. scikit-learn cannot clone a CatBoost model with a list parameter."""
    if type(estimator).__module__.startswith("catboost"):
        return type(estimator)(**copy.deepcopy(estimator.get_params()))
    return clone(estimator)


def get_weight_parameter(estimator: Any) -> str:
    """Return the keyword for sample weights in `estimator.fit`: a pipeline's is its last step's."""
    if get_config()["enable_metadata_routing"]:
        return "sample_weight"
    if isinstance(estimator, Pipeline):
        name, final_step = estimator.steps[-1]
        return f"{name}__{get_weight_parameter(final_step)}"
    if not (has_fit_parameter(estimator, "sample_weight") or hasattr(estimator, "estimator")):
        raise InputError(f"{type(estimator).__name__} does not take any.", key="sample_weight")
    return "sample_weight"
