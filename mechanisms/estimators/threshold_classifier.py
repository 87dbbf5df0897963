"""Group thresholds as a scikit-learn meta-estimator."""

import inspect
import traceback
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from fairveil.mechanisms import validation
from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.estimators.threshold_rule import (
    RandomisedRule,
    fit_randomised,
    fit_thresholds,
)
from fairveil.mechanisms.estimators.validation import (
    clone_estimator,
    extract_groups,
    get_weight_parameter,
    validate_features,
    validate_labels,
)
from fairveil.mechanisms.typing import Floats, Indexes

RULE_OPTIONS = (
    "constraint", "tolerance", "favourable", "false_positive_cost", "false_negative_cost",
    "acceptance",
)  # fmt: skip


class ThresholdClassifier(MetaEstimatorMixin, ClassifierMixin, BaseEstimator):
    """A meta-estimator that puts group thresholds on a binary classifier.

    The thresholds are fitted to out-of-fold scores, so a classifier that overfits does not bias
    them. Every prediction needs the group.

    Parameters
    ----------
    estimator : estimator
        The classifier, which is cloned and sees all of ``X``. Wrap a fitted one in
        :class:`sklearn.frozen.FrozenEstimator` to use it without refitting.
    group : str, int, list or callable, optional
        The columns of ``X`` that define the group, or a function of ``X`` that returns each row's
        group. Without it, pass ``sensitive_features`` to every method.
    constraint : str or callable, default="dp"
        The fairness constraint, as in :func:`fit_thresholds`.
    tolerance : float, optional
        The largest allowed gap, as in :func:`fit_thresholds`.
    favourable : object, default=1
        The favourable label.
    false_positive_cost, false_negative_cost : float, optional
        The costs of wrongly accepting and of wrongly rejecting a row. Each defaults to 1.
    acceptance : float or "free", optional
        The fraction to accept, as in :func:`fit_thresholds`.
    randomised : bool, default=False
        Whether to fit the rule with :func:`fit_randomised`.
    cv : int, cross-validation splitter or iterable, default=5
        The folds for the out-of-fold scores. A frozen estimator does not use them.
    random_state : int or None, default=0
        The seed of a randomised rule.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        The sorted labels.
    estimator_ : estimator
        The classifier, fitted to all rows.
    rule_ : ThresholdRule or RandomisedRule
        The fitted thresholds.

    See Also
    --------
    FairClassifier : Meet a constraint without the group in any decision.

    Notes
    -----
    A search or ``cross_val_score`` passes ``sensitive_features`` to :meth:`score` only with its
    default scoring and ``sklearn.set_config(enable_metadata_routing=True)``. Otherwise :meth:`fit`
    raises an error. ``group`` has no such restriction.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import LogisticRegression
    >>> import fairveil
    >>> rng = np.random.default_rng(0)
    >>> sex = rng.integers(2, size=500)
    >>> X = rng.normal(sex, size=(2, 500)).T
    >>> y = (X.sum(axis=1) + rng.normal(size=500) > 1).astype(int)
    >>> model = fairveil.ThresholdClassifier(LogisticRegression(), tolerance=0.05)
    >>> model.fit(X, y, sensitive_features=sex).rule_.gap <= 0.05
    True
    >>> model.predict([[3, 3], [-3, -3]], sensitive_features=[0, 1]).tolist()
    [1, 0]
    """

    __metadata_request__fit: ClassVar = {"sensitive_features": True}
    __metadata_request__predict: ClassVar = {"sensitive_features": True}
    __metadata_request__score: ClassVar = {"sensitive_features": True}

    def __init__(
        self,
        estimator: Any,
        group: Any = None,
        *,
        constraint: Any = "dp",
        tolerance: float | None = None,
        favourable: object = 1,
        false_positive_cost: float | None = None,
        false_negative_cost: float | None = None,
        acceptance: float | str | None = None,
        randomised: bool = False,
        cv: Any = 5,
        random_state: int | None = 0,
    ) -> None:
        self.estimator, self.group, self.cv = estimator, group, cv
        self.constraint, self.tolerance, self.favourable = constraint, tolerance, favourable
        self.false_positive_cost = false_positive_cost
        self.false_negative_cost = false_negative_cost
        self.acceptance, self.randomised, self.random_state = acceptance, randomised, random_state

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        groups: Any = None,
    ) -> Self:
        """Fit the classifier, and then the thresholds.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            Binary labels, of which one is ``favourable``.
        sample_weight : array-like of shape (n_samples,), optional
            Row weights for the thresholds, and for the classifier or a pipeline's last step.
        sensitive_features : array-like of shape (n_samples,) or DataFrame, optional
            Each row's group. Pass it if and only if ``group`` is None.
        groups : array-like of shape (n_samples,), optional
            As elsewhere in scikit-learn, identifiers of the rows that stay in one fold, such as
            one person's. These are not the protected groups.

        Returns
        -------
        ThresholdClassifier
            The fitted classifier.

        Raises
        ------
        InputError
            If an explicit ``tolerance`` is too small for a useful rule, or the input is invalid.
        """
        validation.check_same_index(X, sample_weight, groups)
        frame, labels = validate_features(self, X, is_fitting=True), validate_labels(X, y)
        X = X if isinstance(X, pd.DataFrame) else np.asarray(X)
        columns = validation.align_columns(
            X=frame.index, labels=labels, sample_weight=sample_weight
        )
        validation.encode_labels(columns["labels"], self.favourable)
        weights = validation.validate_sample_weights(columns)
        row_groups = self._resolve_groups(X, frame, sensitive_features)
        if sensitive_features is not None:
            _check_search_routes_groups()
        self.classes_, self.estimator_ = np.unique(labels), self._fit_clone(X, labels, weights)
        classes = getattr(self.estimator_, "classes_", self.classes_)  # a Scorecard has none
        if self.classes_.tolist() != np.asarray(classes).tolist():
            raise InputError(f"the estimator knows the labels {format_list(classes)}.", key="y")

        rows, scores = self._compute_out_of_fold_scores(X, labels, weights, groups)
        row_groups = (
            row_groups
            if isinstance(row_groups, pd.Series | pd.DataFrame)
            else np.asarray(row_groups)
        )
        validation.align_columns(labels=labels, groups=row_groups)
        data = scores, labels[rows], _take_rows(row_groups, rows)
        options = {name: getattr(self, name) for name in RULE_OPTIONS}
        options["sample_weight"] = None if weights is None else weights[rows]
        self.rule_ = (
            fit_randomised(*data, seed=self.random_state, **options)
            if self.randomised
            else fit_thresholds(*data, **options)
        )
        return self

    def predict(self, X: Any, sensitive_features: Any = None) -> NDArray[Any]:
        """Return each row's predicted label.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The features. With a randomised rule, a row's values and the seed determine its draw.
        sensitive_features : array-like of shape (n_samples,) or DataFrame, optional
            Each row's group. Pass it if and only if ``group`` is None.

        Returns
        -------
        ndarray of shape (n_samples,)
            The favourable label for an accepted row, and otherwise the other label.
        """
        check_is_fitted(self)
        frame = validate_features(self, X, is_fitting=False)
        scores_and_groups = (
            self._compute_scores(self.estimator_, X),
            self._resolve_groups(X, frame, sensitive_features),
        )
        if isinstance(self.rule_, RandomisedRule):
            sorted_frame = frame.sort_index(axis="columns", key=lambda names: names.astype(str))
            accepted = self.rule_.predict(
                *scores_and_groups, validation.compute_row_keys(sorted_frame).to_numpy()
            )
        else:
            accepted = self.rule_.predict(*scores_and_groups)
        favourable_index = self.classes_.tolist().index(self.favourable)
        return self.classes_[np.where(accepted, favourable_index, 1 - favourable_index)]

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, sensitive_features: Any = None
    ) -> float:
        """Return the accuracy of :meth:`predict`.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The true labels.
        sample_weight : array-like of shape (n_samples,), optional
            Row weights.
        sensitive_features : array-like of shape (n_samples,) or DataFrame, optional
            Each row's group. Pass it if and only if ``group`` is None.

        Returns
        -------
        float
            The weighted fraction of correct predictions.
        """
        validation.check_same_index(X, y, sample_weight)
        return accuracy_score(y, self.predict(X, sensitive_features), sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        # the constraint takes priority over accuracy
        tags.classifier_tags.poor_score = True
        tags.input_tags.allow_nan = get_tags(self.estimator).input_tags.allow_nan
        return tags

    def _resolve_groups(self, X: Any, frame: pd.DataFrame, sensitive_features: Any) -> Any:
        """Return each row's group, from exactly one of `self.group` and `sensitive_features`."""
        if (self.group is None) == (sensitive_features is None):
            raise InputError("name a column of X, or else pass sensitive_features.", key="group")
        validation.check_same_index(X, sensitive_features)
        return (
            extract_groups(frame, self.group) if sensitive_features is None else sensitive_features
        )

    def _fit_clone(self, X: Any, labels: NDArray[Any], weights: Floats | None) -> Any:
        """Return a clone of `self.estimator` that is fitted to these rows."""
        is_weighted = weights is not None and not isinstance(self.estimator, FrozenEstimator)
        options = {get_weight_parameter(self.estimator): weights} if is_weighted else {}
        return clone_estimator(self.estimator).fit(X, labels, **options)

    def _compute_out_of_fold_scores(
        self, X: Any, labels: NDArray[Any], weights: Floats | None, groups: Any
    ) -> tuple[Indexes, NDArray[Any]]:
        """Return the test rows' indexes and scores. A time-series split omits the earliest rows."""
        if isinstance(self.estimator, FrozenEstimator):
            return np.arange(len(labels)), self._compute_scores(self.estimator_, X)
        is_grouped = groups is not None and isinstance(self.cv, int)
        cv = (
            StratifiedGroupKFold(self.cv)
            if is_grouped
            else check_cv(self.cv, labels, classifier=True)
        )
        rows, scores = [], []
        for training, test in cv.split(X, labels, groups):
            fitted = self._fit_clone(
                _take_rows(X, training),
                labels[training],
                None if weights is None else weights[training],
            )
            rows.append(np.arange(len(labels))[test])
            scores.append(self._compute_scores(fitted, _take_rows(X, test)))
        return np.concatenate(rows), np.concatenate(scores)

    def _compute_scores(self, fitted: Any, X: Any) -> NDArray[Any]:
        """Return the scores from `fitted`, which are higher for the favourable label."""
        # A frozen estimator may have been fitted without the group's columns.
        names = getattr(fitted, "feature_names_in_", None)
        inputs = X[names] if names is not None and isinstance(X, pd.DataFrame) else X
        favourable_index = self.classes_.tolist().index(self.favourable)
        if hasattr(fitted, "predict_proba"):
            return fitted.predict_proba(inputs)[:, favourable_index]
        if hasattr(fitted, "decision_function"):
            return fitted.decision_function(inputs) * (1 if favourable_index else -1)
        return fitted.predict(inputs) == self.favourable


def _take_rows(data: Any, rows: Any) -> Any:
    """Return the `rows` of an array or a pandas object, by position."""
    return data.iloc[rows] if isinstance(data, pd.Series | pd.DataFrame) else data[rows]


def _check_search_routes_groups() -> None:
    """Raise an `InputError` if an enclosing search would score without `sensitive_features`.

    scikit-learn turns an error in scoring into NaN, and a search then returns its first candidate.
    Only an error in `fit` stops it. Metadata routing does not tell `fit` what scoring will receive,
    so this reads the caller's frame. If scikit-learn renames `_fit_and_score`, the check is skipped
    and `predict` raises instead.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_fit_and_score":
            if "sensitive_features" not in (frame.f_locals.get("score_params") or {}):
                raise InputError(
                    "this search would not pass them on for scoring.",
                    key="sensitive_features",
                    hint="Put the groups in X and name them as `group`, or else use the default "
                    "scoring after sklearn.set_config(enable_metadata_routing=True).",
                )
            return
