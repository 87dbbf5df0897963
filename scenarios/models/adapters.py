"""Selection of a fitted model's adapter, and the adapter for scikit-learn's estimators."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.scorers.serialization import NativeScorer
from fairveil.mechanisms.scorers.trees import to_log_odds
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.models.base import (
    UNKNOWN,
    ColumnSpec,
    ModelAdapter,
    TreeliteModel,
    encode_categories,
    encode_signed_columns,
)
from fairveil.scenarios.models.boosters import (
    BoosterAdapter,
    CatBoostAdapter,
    LightGbmAdapter,
    XgBoostAdapter,
)
from fairveil.scenarios.models.native_adapter import NativeScorerAdapter
from fairveil.scenarios.schema.decision_maker import SCORER_KEY

BOOSTER_ADAPTERS: dict[str, Any] = {
    "lightgbm": LightGbmAdapter,
    "xgboost": XgBoostAdapter,
    "catboost": CatBoostAdapter,
}
# By wrapper class, the fitted attribute whose estimators get the same columns as the wrapper.
WRAPPED_ATTRIBUTES = {
    "CalibratedClassifierCV": "calibrated_classifiers_",
    "_CalibratedClassifier": "estimator",
    "FrozenEstimator": "estimator",
    "FixedThresholdClassifier": "estimator_",
    "TunedThresholdClassifierCV": "estimator_",
    "OneVsRestClassifier": "estimators_",
    "StackingClassifier": "estimators_",
    "VotingClassifier": "estimators_",
    "HistGradientBoostingClassifier": "_preprocessor",
    "Scorecard": "binning_process_",
}

type Columns = Sequence[pd.Series | None]


def get_library(model: Any) -> str:
    """Return the name of the top-level package that defines the class of `model`."""
    return type(model).__module__.partition(".")[0]


def create_adapter(model: Any) -> ModelAdapter:
    """Return the adapter for the fitted `model`, which must be a binary classifier."""
    if isinstance(getattr(model, "scorer_", None), NativeScorer):
        return NativeScorerAdapter(model.scorer_, model.outcomes_)
    booster = _create_booster_adapter(model)
    return booster.check_objective() if booster else SklearnAdapter(model)


def _create_booster_adapter(model: Any) -> BoosterAdapter | None:
    """Return the adapter for a LightGBM, XGBoost or CatBoost `model`, or None for any other."""
    adapter_type = BOOSTER_ADAPTERS.get(get_library(model))
    return adapter_type(model) if adapter_type else None


def get_input_names(model: Any) -> list[str] | None:
    """Return the names of the columns that the fitted `model` takes, or None if it stores none."""
    if booster := _create_booster_adapter(model):
        return booster.names
    for attribute in ("feature_names_in_", "variable_names"):
        if (names := getattr(model, attribute, None)) is not None:
            return list(map(str, names))
    inner_estimators = (
        _get_wrapped_estimators(model) or [step for _, step in getattr(model, "steps", ())][:1]
    )
    return get_input_names(inner_estimators[0]) if inner_estimators else None


def _get_wrapped_estimators(estimator: Any) -> list[Any]:
    """Return the estimators that get the same columns as the wrapper `estimator`."""
    attribute = WRAPPED_ATTRIBUTES.get(type(estimator).__name__, "best_estimator_")
    wrapped = getattr(estimator, attribute, None)
    return [] if wrapped is None else wrapped if isinstance(wrapped, list) else [wrapped]


def _iter_nested_estimators(estimator: Any) -> Iterator[Any]:
    """Yield `estimator`, and every estimator that it wraps or has as a step."""
    yield estimator
    for inner_estimator in _get_wrapped_estimators(estimator) or [
        step for _, step in getattr(estimator, "steps", ())
    ]:
        yield from _iter_nested_estimators(inner_estimator)


class SklearnAdapter(ModelAdapter):
    """A classifier, pipeline or scorecard with `predict_proba` or `decision_function`."""

    def __init__(self, estimator: Any) -> None:
        self._estimator, self.names = estimator, get_input_names(estimator)
        classes = getattr(getattr(estimator, "estimator_", None), "classes_", None)
        classes = getattr(estimator, "classes_", classes)
        self.classes = None if classes is None else list(classes)
        self.has_probabilities = hasattr(estimator, "predict_proba")
        self._uses_margin: bool | None = None
        if not (self.has_probabilities or hasattr(estimator, "decision_function")):
            raise InputError("it has neither predict_proba nor decision_function.", key=SCORER_KEY)
        if self.classes is not None and len(self.classes) != 2:
            raise InputError(
                f"it should know two classes, not {format_list(self.classes)}.", key=SCORER_KEY
            )
        parts = list(_iter_nested_estimators(estimator))
        self._boosters = list(filter(None, map(_create_booster_adapter, parts)))
        self.is_boosted = bool(self._boosters) or any(
            "Boost" in type(part).__name__ for part in parts
        )
        self.notes = [note for booster in self._boosters[:1] for note in booster.notes]

    def get_column_specs(self, cells: Columns) -> list[ColumnSpec]:
        """Return each input's spec, from the encoders and boosters nested in the estimator."""
        return _find_column_specs(self._estimator, cells)

    def compute_scores(self, frame: pd.DataFrame) -> Floats:
        """Return the log-odds for `frame`, or the margins if there is no `predict_proba`."""
        # A pipeline or a user's own class may select columns by name without storing the names.
        is_unnamed = self.names is None and hasattr(self._estimator, "n_features_in_")
        inputs = (
            np.asarray(frame) if is_unnamed and not hasattr(self._estimator, "steps") else frame
        )
        if self._uses_margin or not self.has_probabilities:
            return self._compute_margins(inputs)
        probabilities = np.asarray(self._estimator.predict_proba(inputs), "f8")
        if probabilities.shape != (len(frame), 2):
            raise InputError("its predict_proba should give two columns.", key=SCORER_KEY)
        # A margin is more precise than a probability, but is not always log-odds.
        if self._uses_margin is None:
            self._uses_margin = hasattr(self._estimator, "decision_function") and np.allclose(
                expit(self._compute_margins(inputs)), probabilities[:, 1], 0, 1e-6
            )
        return (
            self._compute_margins(inputs) if self._uses_margin else to_log_odds(probabilities[:, 1])
        )

    def export_trees(self) -> TreeliteModel | None:
        """Return the estimator's trees, or None if Treelite does not support its type."""
        return _export_trees(self._estimator)

    def get_missing_markers(self) -> list[float]:
        """Return the numbers that any nested booster treats like NaN."""
        return [marker for booster in self._boosters for marker in booster.get_missing_markers()]

    def encode_monotone_inputs(self, frame: Any) -> tuple[Floats, Floats]:
        """Return the inputs of the final estimators after any preprocessing, and their signs."""
        return _encode_monotone_inputs(self._estimator, frame)

    def _compute_margins(self, inputs: Any) -> Floats:
        """Return the estimator's `decision_function` for `inputs`, as a float vector."""
        return np.ravel(self._estimator.decision_function(inputs)).astype("f8")


def _encode_monotone_inputs(estimator: Any, inputs: Any) -> tuple[Floats, Floats]:
    """Return the matrix that each final estimator in `estimator` gets, and each column's sign.

    The sign is that of a monotone constraint, or of a linear model's coefficient.
    """
    if booster := _create_booster_adapter(estimator):
        return booster.encode_monotone_inputs(inputs)
    if type(estimator).__name__ == "Pipeline":
        transformed = estimator[:-1].transform(inputs) if len(estimator) > 1 else inputs
        return _encode_monotone_inputs(estimator[-1], transformed)
    wrapped = _get_wrapped_estimators(estimator)
    if wrapped and "monotonic_cst" not in vars(estimator):
        matrices, signs = zip(
            *(_encode_monotone_inputs(part, inputs) for part in wrapped), strict=True
        )
        return np.hstack(matrices), np.concatenate(signs)
    constraints = getattr(estimator, "monotonic_cst", None)
    if isinstance(constraints, dict):
        constraints = [constraints.get(name, 0) for name in estimator.feature_names_in_]
    if constraints is None:
        constraints = np.sign(np.ravel(getattr(estimator, "coef_", ())))
    return encode_signed_columns(inputs, dict(enumerate(constraints)))


def _find_column_specs(step: Any, cells: Columns) -> list[ColumnSpec]:
    """Return the spec that `step` requires of each of `cells`, following passthrough columns."""
    specs = [UNKNOWN] * len(cells)

    def merge_step_specs(inner_step: Any, indices: Sequence[int | None]) -> None:
        """Update `specs` from `inner_step`, whose columns are `cells` at `indices`, or None."""
        inner_cells = [None if index is None else cells[index] for index in indices]
        for index, spec in zip(indices, _find_column_specs(inner_step, inner_cells), strict=False):
            if index is not None:
                specs[index] = _merge_specs(specs[index], spec)

    indices: Sequence[int | None] = range(len(cells))
    if booster := _create_booster_adapter(step):
        return booster.get_column_specs(cells)
    if wrapped := _get_wrapped_estimators(step):
        for inner_step in wrapped:
            merge_step_specs(inner_step, indices)
    elif hasattr(step, "steps"):
        for _, inner_step in step.steps:
            merge_step_specs(inner_step, indices)
            indices = [
                None if i is None else indices[i]
                for i in _get_passthrough_indices(inner_step, len(indices))
            ]
            if all(index is None for index in indices):
                break
    elif hasattr(step, "transformers_"):
        for name, inner_step, _ in step.transformers_:
            merge_step_specs(inner_step, step._transformer_to_input_indices[name])
    elif cells and len(getattr(step, "categories_", ())) == len(cells):
        return [ColumnSpec("category", list(categories)) for categories in step.categories_]
    elif type(step).__name__ == "BinningProcess":
        return [_get_binning_spec(step.get_binned_variable(name)) for name in step.variable_names]
    return specs


def _merge_specs(spec: ColumnSpec, other_spec: ColumnSpec) -> ColumnSpec:
    """Return the spec for a column that two estimators take, as in a calibrator's folds."""
    if not (spec.categories and other_spec.categories):
        return (
            other_spec
            if spec.kind == "unknown" or (spec.kind == "number" and other_spec.categories)
            else spec
        )
    categories = (
        pd.Series([*spec.categories, *other_spec.categories], dtype=object).unique().tolist()
    )
    # "categorical" sorts first, and satisfies both kinds.
    return ColumnSpec(min(spec.kind, other_spec.kind), categories)


def _get_passthrough_indices(step: Any, column_count: int) -> list[int | None]:
    """Return the index of the input that each output column of `step` copies, or None."""
    if step is None or isinstance(step, str) or getattr(step, "func", True) is None:
        return list(range(column_count))
    if type(step).__name__ == "SimpleImputer" and step.statistics_.dtype == object:
        return list(range(column_count))
    outputs: list[int | None] = []
    for name, inner_step, _ in getattr(step, "transformers_", ()):
        span, inputs = step.output_indices_[name], step._transformer_to_input_indices[name]
        passthrough_indices = inputs if getattr(inner_step, "func", True) is None else []
        outputs += passthrough_indices or [None] * (span.stop - span.start)
    return outputs


def _get_binning_spec(binning: Any) -> ColumnSpec:
    """Return the spec of an optbinning `binning`, with its categories and special codes."""
    if binning.dtype != "categorical":
        return ColumnSpec("number")
    special_codes = binning.special_codes if binning.special_codes is not None else []
    bins = [
        *binning.splits,
        *(special_codes.values() if isinstance(special_codes, dict) else [special_codes]),
    ]
    return ColumnSpec(
        "category", [value for bin_values in bins for value in np.ravel(bin_values).tolist()]
    )


def _export_trees(estimator: Any) -> TreeliteModel | None:
    """Return `estimator` as a Treelite model, with any preprocessing in its encoder, or None."""
    import treelite
    from sklearn import ensemble, frozen, pipeline, tree

    if isinstance(estimator, frozen.FrozenEstimator) or hasattr(estimator, "best_estimator_"):
        return _export_trees(_get_wrapped_estimators(estimator)[0])
    if isinstance(estimator, pipeline.Pipeline):
        trees, transformers = _export_trees(estimator[-1]), estimator[:-1]
        if not (trees and len(transformers)):
            return trees
        return trees._replace(encode=lambda frame: trees.encode(transformers.transform(frame)))
    if booster := _create_booster_adapter(estimator):
        return booster.export_trees()
    if isinstance(estimator, ensemble.HistGradientBoostingClassifier):
        unwrapped = copy.copy(estimator)
        unwrapped._preprocessor = None  # Treelite cannot import its text categories
        model = treelite.sklearn.import_model(unwrapped)
        return TreeliteModel(
            model, lambda frame: estimator._preprocess_X(frame, reset=False), False
        )
    if isinstance(estimator, tree.DecisionTreeClassifier):
        forest = ensemble.RandomForestClassifier(1)
        vars(forest).update(vars(estimator), estimators_=[estimator])
        estimator = forest
    supported_types = (
        ensemble.RandomForestClassifier,
        ensemble.ExtraTreesClassifier,
        ensemble.GradientBoostingClassifier,
    )
    if not isinstance(estimator, supported_types):
        return None
    model = treelite.sklearn.import_model(estimator)
    return TreeliteModel(model, lambda frame: encode_categories(frame, []), True)
