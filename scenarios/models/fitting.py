"""Fitting of a scorer: logistic regression, boosted trees, or a user's estimator."""

from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.scorers.base import FittedScorer, Scorer
from fairveil.mechanisms.scorers.linear import DesignMatrixEncoder, LinearScorer, fit_scorer
from fairveil.mechanisms.training.boosting import fit_boosting
from fairveil.mechanisms.training.constrained import ConstrainedFit, fit_constrained
from fairveil.mechanisms.training.lagrangian import ConstraintSpec, TrainingTargets
from fairveil.mechanisms.training.monotone import NO_DIRECTIONS, Directions
from fairveil.mechanisms.training.split import assign_folds
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.scenarios.models.adapters import SklearnAdapter, get_library
from fairveil.scenarios.models.base import TreeliteModel, summarise_error
from fairveil.scenarios.models.directions import MONOTONE_KEY
from fairveil.scenarios.models.extraction import extract_scorer, is_tree_ensemble, wrap_model
from fairveil.scenarios.models.input_adapter import InputAdapter
from fairveil.scenarios.schema.decision_maker import BOOSTING, LOGISTIC, SCORER_KEY, ScorerSettings
from fairveil.scenarios.tables.feature_roles import is_model_only
from fairveil.scenarios.tables.table import Table

FOLD_COUNT = 3


def choose_learner(settings: ScorerSettings, scorer: Scorer) -> Any:
    """Return the learner of `settings`, or else the built-in learner closest to `scorer`."""
    if settings.learner is not None:
        return settings.learner
    return BOOSTING if is_tree_ensemble(scorer) else LOGISTIC


def fit_fair_scorer(
    learner: str,
    table: Table,
    input_names: list[str],
    compared: Bools,
    spec: ConstraintSpec,
    directions: Directions = NO_DIRECTIONS,
) -> ConstrainedFit:
    """Fit `learner` to `input_names` of `table`, subject to `spec` among the `compared` groups.

    Rates are counted after the table's decline rules, and errors are weighted by its exposures.
    """
    targets = TrainingTargets(
        table.outcomes,
        table.groups,
        compared,
        table.weights,
        table.person_ids,
        table.declined,
        table.exposures,
    )
    return fit_constrained(learner, table.features[input_names], targets, spec, directions)


def train_scorer(
    learner: Any,
    table: Table,
    input_names: list[str],
    warm_start: Scorer | None = None,
    directions: Directions = NO_DIRECTIONS,
) -> FittedScorer:
    """Fit `learner` to the columns `input_names` of the labelled rows of `table`.

    `warm_start` is a scorer fitted to similar rows, which speeds up a logistic regression. The
    result of a non-linear learner also has out-of-fold scores. Only a built-in learner takes
    `directions`.
    """
    if directions and not isinstance(learner, str):
        raise InputError(
            "it cannot be imposed on your estimator.",
            key=MONOTONE_KEY,
            hint="Set the estimator's own constraints, or give 'logistic', 'boosting' or a fitted "
            "model as the scorer.",
        )
    labelled_table = table.drop_unlabelled()
    features, labels = labelled_table.features[input_names], labelled_table.labels
    if learner == LOGISTIC:
        initial_scorer = warm_start if isinstance(warm_start, LinearScorer) else None
        return FittedScorer(
            fit_scorer(features, labels, labelled_table.weights, initial_scorer, directions)
        )
    if min(labels.sum(), (~labels).sum()) < FOLD_COUNT:
        raise InputError(
            f"it needs {FOLD_COUNT} or more training rows of each label.", key=SCORER_KEY
        )
    folds = assign_folds(
        labelled_table.groups,
        labels,
        FOLD_COUNT,
        np.random.default_rng(0),
        labelled_table.person_ids,
    )
    if learner == BOOSTING:
        fitted = fit_boosting(features, labels, labelled_table.weights, folds, directions)
    else:
        fitted = _fit_estimator(learner, labelled_table, input_names, folds)
    if table.labelled is None or fitted.out_of_fold_scores is None:
        return fitted
    # Unlabelled rows are in no fold, so the full model's scores are out of sample for them.
    scores = fitted.scorer.score(table.features)
    scores[table.labelled] = fitted.out_of_fold_scores
    return fitted._replace(out_of_fold_scores=scores)


def _fit_estimator(
    estimator: Any, table: Table, input_names: list[str], folds: Indexes
) -> FittedScorer:
    """Fit a user's `estimator` to `table`, and score it out of `folds` unless it is linear.

    An estimator that can select columns by name gets the table's columns. Any other, or one that
    fails on those, gets them standardised and one-hot encoded.
    """
    features, first_error = table.features[input_names], None
    encodings: list[tuple[InputAdapter, Any]] = [
        (
            InputAdapter.from_features(features, True),
            DesignMatrixEncoder(features, table.weights).build_dense_matrix,
        )
    ]
    if _can_select_columns(estimator):
        # The estimator may select columns outside `input_names`, so supply those as constants.
        all_names = [name for name in table.features if not is_model_only(name)]
        excluded_features = table.features[[name for name in all_names if name not in input_names]]
        modes = pd.DataFrame(
            {name: column.mode(dropna=False).iloc[:1] for name, column in excluded_features.items()}
        )
        # CatBoost rejects NaN as a category
        is_catboost = get_library(estimator) == "catboost"
        constants = (
            InputAdapter.from_features(excluded_features, is_catboost)(modes)
            if len(modes)
            else None
        )
        column_order = [*all_names, *(name for name in input_names if name not in all_names)]
        adapter = InputAdapter.from_features(features, is_catboost)
        encodings.insert(0, (adapter, _ConstantColumnAdder(constants, column_order)))
    for adapter, prepare in encodings:
        try:
            model = _fit_clone(estimator, prepare, adapter(features), table)
            break
        except InputError:
            raise
        except Exception as error:  # each library has its own exception types
            first_error = first_error or error
    else:
        assert first_error
        reason = summarise_error(first_error)
        raise InputError(f"it cannot be fitted to this table: {reason}", key=SCORER_KEY)
    scorer = extract_scorer(model, adapter, features, wrap_model(model, adapter).score(features))
    if isinstance(scorer, LinearScorer):
        return FittedScorer(scorer)
    out_of_fold_scores = np.empty(len(folds))
    for is_held_out in (folds == fold for fold in np.unique(folds)):
        training_table = table.select_rows(~is_held_out)
        try:
            model = _fit_clone(estimator, prepare, adapter(training_table.features), training_table)
        except Exception as error:
            reason = summarise_error(error)
            raise InputError(f"it cannot be fitted to a fold: {reason}", key=SCORER_KEY) from None
        out_of_fold_scores[is_held_out] = wrap_model(model, adapter).score(features[is_held_out])
    return FittedScorer(scorer, out_of_fold_scores)


def _can_select_columns(estimator: Any) -> bool:
    """Return whether `estimator`, or one nested in it, can select a DataFrame's columns by name."""
    estimators = [estimator, *getattr(estimator, "get_params", dict)().values()]
    return any(
        hasattr(component, "steps") or get_library(component) in ("catboost", "optbinning")
        for component in estimators
    )


def _fit_clone(estimator: Any, prepare: Any, frame: pd.DataFrame, table: Table) -> SklearnAdapter:
    """Return a seeded clone of `estimator`, fitted to `prepare(frame)` and `table.labels`."""

    from fairveil.mechanisms.estimators.validation import clone_estimator, get_weight_parameter

    clone, inputs, options = clone_estimator(estimator), prepare(frame), {}
    parameters = clone.get_params()
    defaults: dict[str, Any] = {key: 0 for key in parameters if key.endswith("random_state")}
    if get_library(clone) == "catboost":
        defaults["allow_writing_files"] = False
        if not parameters.keys() & {"verbose", "silent", "logging_level"}:
            defaults["logging_level"] = "Silent"
        names = list(parameters.get("cat_features") or ())
        if not all(isinstance(name, str) for name in names):
            raise InputError("give its cat_features as column names, not indices.", key=SCORER_KEY)
        if isinstance(inputs, pd.DataFrame):
            clone.set_params(cat_features=sorted({*names, *inputs.select_dtypes("category")}))
    clone.set_params(
        **{key: value for key, value in defaults.items() if parameters.get(key) is None}
    )
    if table.weights is not None:
        options[get_weight_parameter(clone)] = table.weights / table.weights.mean()
    clone.fit(inputs, table.labels.astype(int), **options)
    return _PreparedEstimatorAdapter(clone, prepare)


class _PreparedEstimatorAdapter(SklearnAdapter):
    """An estimator that was fitted to the output of `prepare`."""

    def __init__(self, estimator: Any, prepare: Any) -> None:
        super().__init__(estimator)
        self._prepare = prepare

    def compute_scores(self, frame: pd.DataFrame) -> Floats:
        """Return the estimator's scores for `prepare(frame)`."""
        return super().compute_scores(self._prepare(frame))

    def export_trees(self) -> TreeliteModel | None:
        """Return the estimator's trees, with an encoder that applies `prepare` first."""
        trees = super().export_trees()
        return trees and trees._replace(encode=lambda frame: trees.encode(self._prepare(frame)))


class _ConstantColumnAdder:
    """A transform that adds the one row of `constants` to every row, and orders the columns."""

    def __init__(self, constants: pd.DataFrame | None, column_order: list[str]) -> None:
        self._constants, self._column_order = constants, column_order

    def __call__(self, frame: pd.DataFrame) -> pd.DataFrame:
        if self._constants is not None:
            frame = frame.join(self._constants.iloc[[0] * len(frame)].set_axis(frame.index))
        return frame[self._column_order]
