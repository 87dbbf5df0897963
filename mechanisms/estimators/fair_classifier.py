"""A scorer that is trained under a constraint, as a scikit-learn classifier."""

import os
import warnings
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fairveil.mechanisms import validation
from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.estimators.threshold_rule import validate_acceptance, validate_constraint
from fairveil.mechanisms.estimators.validation import (
    extract_groups,
    select_columns,
    validate_features,
    validate_labels,
)
from fairveil.mechanisms.identifiers import is_identifier
from fairveil.mechanisms.scorers import serialization
from fairveil.mechanisms.scorers.trees import TreeScorer
from fairveil.mechanisms.thresholds.selection_rate import is_degenerate
from fairveil.mechanisms.training.constrained import LEARNERS, fit_constrained
from fairveil.mechanisms.training.lagrangian import ConstraintSpec, TrainingTargets
from fairveil.mechanisms.typing import Floats, Indexes


class FairClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that is trained to meet a fairness constraint with one threshold for all.

    Only :meth:`fit` needs the groups. Columns that encode the group, and identifiers such as
    ``ssn``, are never inputs. Text, categories and missing values are supported.

    Parameters
    ----------
    scorer : {"logistic", "boosting"}, default="logistic"
        The model: logistic regression or gradient-boosted trees.
    group : str, int, list or callable, optional
        The columns of ``X`` that define the group, or a function of ``X`` that returns each row's
        group. Without it, pass ``sensitive_features`` to :meth:`fit`.
    constraint : {"dp", "eop", "eo"}, default="dp"
        Demographic parity, equal opportunity or equalised odds.
    tolerance : float, optional
        The largest allowed gap on the training rows. The default is 0.01, or 0.05 for ``"eo"``, and
        is relaxed with a warning if it is not reached.
    favourable : object, default=1
        The favourable label.
    false_positive_cost, false_negative_cost : float, optional
        The costs of wrongly accepting and of wrongly rejecting a row. Each defaults to 1.
    acceptance : float or "free", optional
        The fraction to accept, as in :func:`fit_thresholds`.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        The sorted labels.
    inputs_ : list of str
        The columns that the model uses.
    gap_, accuracy_, acceptance_ : float
        The constrained gap, the accuracy and the selection rate on the training rows. For trees,
        they come from out-of-fold scores.

    See Also
    --------
    ThresholdClassifier : Meet a constraint with one threshold for each group.

    Examples
    --------
    >>> import numpy as np
    >>> import fairveil
    >>> rng = np.random.default_rng(0)
    >>> sex = rng.integers(2, size=500)
    >>> X = rng.normal(size=(500, 2)) + np.outer(sex, [1, 0])
    >>> y = (X.sum(axis=1) + rng.normal(size=500) > 0.5).astype(int)
    >>> model = fairveil.FairClassifier(tolerance=0.05).fit(X, y, sensitive_features=sex)
    >>> model.gap_ <= 0.05
    True
    >>> model.predict([[2, 2], [-2, -2]]).tolist()
    [1, 0]
    """

    __metadata_request__fit: ClassVar = {"sensitive_features": True}

    def __init__(
        self,
        scorer: str = "logistic",
        group: Any = None,
        *,
        constraint: str = "dp",
        tolerance: float | None = None,
        favourable: object = 1,
        false_positive_cost: float | None = None,
        false_negative_cost: float | None = None,
        acceptance: float | str | None = None,
    ) -> None:
        self.scorer, self.group, self.acceptance = scorer, group, acceptance
        self.constraint, self.tolerance, self.favourable = constraint, tolerance, favourable
        self.false_positive_cost = false_positive_cost
        self.false_negative_cost = false_negative_cost

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        groups: Any = None,
    ) -> Self:
        """Train the model under the constraint.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            Binary labels, of which one is ``favourable``.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative row weights, which are rescaled to a mean of 1.
        sensitive_features : array-like of shape (n_samples,) or DataFrame, optional
            Each row's group. Pass it if and only if ``group`` is None.
        groups : array-like of shape (n_samples,), optional
            As elsewhere in scikit-learn, identifiers of the rows that stay in one fold, such as
            one person's. These are not the protected groups.

        Returns
        -------
        FairClassifier
            The fitted classifier.

        Raises
        ------
        InputError
            If an explicit ``tolerance`` is not reached, or the input is invalid.
        """
        if self.scorer not in LEARNERS:
            raise InputError(
                f"{self.scorer!r} is unknown.", key="scorer", hint=f"Give {format_list(LEARNERS)}."
            )
        if (self.group is None) == (sensitive_features is None):
            raise InputError("name a column of X, or else pass sensitive_features.", key="group")
        validation.check_same_index(X, sample_weight, sensitive_features, groups)
        frame, labels = validate_features(self, X, is_fitting=True), validate_labels(X, y)
        row_groups = sensitive_features if self.group is None else extract_groups(frame, self.group)
        columns = validation.align_columns(
            X=frame.index,
            labels=labels,
            groups=row_groups,
            sample_weight=sample_weight,
            person=groups,
        )
        weights = validation.validate_sample_weights(columns)
        codes, names = validation.factorise_groups(columns["groups"], weights)
        targets = TrainingTargets(
            validation.encode_labels(columns["labels"], self.favourable),
            codes,
            np.ones(len(names), bool),
            weights,
            None if groups is None else pd.factorize(columns["person"])[0],
        )
        if identifiers := [name for name, column in frame.items() if is_identifier(column)]:
            message = (
                "These columns look like identifiers, and are not inputs: "
                f"{format_list(identifiers)}."
            )
            warnings.warn(message, stacklevel=2)
        inputs = frame[
            _select_non_group_columns(frame.drop(columns=identifiers), row_groups, codes)
        ].rename(columns=str)
        self.classes_, self.inputs_ = np.unique(labels), list(inputs)
        self._train_scorer(serialization.convert_features(inputs), targets)
        return self

    def decision_function(self, X: Any) -> Floats:
        """Return each row's score, which is 0 at the threshold.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The features, including every column in ``inputs_``.

        Returns
        -------
        ndarray of shape (n_samples,)
            Scores that are positive for ``classes_[1]``, even if that is not the favourable label.
            They are not calibrated log-odds.
        """
        return self._compute_scores(X) * (1 if self.classes_[1] == self.favourable else -1)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's predicted label.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The features, including every column in ``inputs_``.

        Returns
        -------
        ndarray of shape (n_samples,)
            The favourable label for an accepted row, and otherwise the other label.
        """
        accepted = self._compute_scores(X) >= 0
        return np.array(self.outcomes_, self.classes_.dtype)[1 * accepted]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a ``.scorer`` file, which a scenario or an audit takes as its ``scorer``.

        Parameters
        ----------
        path : str or path-like
            The file to write, whose name must end in ``.scorer``.
        """
        check_is_fitted(self)
        if Path(path).suffix.lower() != serialization.SCORER_SUFFIX:
            raise InputError(f"give a name that ends in {serialization.SCORER_SUFFIX}.", key="path")
        Path(path).expanduser().write_text(
            serialization.encode_scorer_file(self.scorer_, self.outcomes_)
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a ``.scorer`` file, which is JSON and runs no code.

        Parameters
        ----------
        path : str or path-like
            A file from :meth:`save`, or an audit's ``alternative.scorer``.

        Returns
        -------
        FairClassifier
            A classifier that is ready to predict. One from an audit predicts ``"granted"`` or
            ``"declined"``.

        Raises
        ------
        InputError
            If the file is unreadable, damaged, or in a later format.
        """
        try:
            scorer, outcomes = serialization.decode_scorer_file(
                Path(path).expanduser().read_bytes()
            )
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"Cannot read {path}: {error}.") from None
        # The labels are words, because 1 could be the table's unfavourable label.
        outcomes = outcomes or ["declined", "granted"]
        model = cls(
            "boosting" if isinstance(scorer, TreeScorer) else "logistic", favourable=outcomes[1]
        )
        model.scorer_, model.inputs_ = scorer, scorer.inputs
        model.outcomes_, model.classes_ = outcomes, np.unique(outcomes)
        return model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        # the constraint takes priority over accuracy
        tags.classifier_tags.poor_score = True
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _train_scorer(self, features: pd.DataFrame, targets: TrainingTargets) -> None:
        """Train `scorer_`, and retrain at the favourable rate if the default rule is degenerate."""
        costs = self.false_positive_cost, self.false_negative_cost
        spec = ConstraintSpec(
            *validate_constraint(self.constraint, self.tolerance),
            validate_acceptance(self.acceptance),
            validation.validate_error_costs(*costs),
        )
        fitted_scorer, solution = fit_constrained(self.scorer, features, targets, spec)
        favourable_rate = float(np.average(targets.labels, weights=targets.weights))
        has_default_acceptance = self.acceptance is None and costs == (None, None)
        if has_default_acceptance and is_degenerate(solution.acceptance, favourable_rate):
            spec = spec._replace(acceptance=favourable_rate)
            fitted_scorer, solution = fit_constrained(self.scorer, features, targets, spec)
        if solution.tolerance > spec.tolerance:
            message = (
                f"no such scorer was found that meets {self.constraint!r} within "
                f"{spec.tolerance:g}. The nearest that was found leaves a gap of "
                f"{solution.gap:.3g}. The smallest group has "
                f"{np.bincount(targets.groups).min():,} rows."
            )
            if self.tolerance is not None:
                raise InputError(f"{message} Allow more, or merge small groups.", key="tolerance")
            warnings.warn(f"The tolerance was relaxed: {message}", stacklevel=3)
        scorer: Any = fitted_scorer.scorer
        self.scorer_ = serialization.centre_on_threshold(scorer, solution.thresholds[0])
        self.outcomes_ = sorted(self.classes_.tolist(), key=lambda label: label == self.favourable)
        self.gap_, self.accuracy_, self.acceptance_ = (
            solution.gap,
            solution.accuracy,
            solution.acceptance,
        )

    def _compute_scores(self, X: Any) -> Floats:
        """Return scores that are at least 0 for accepted rows.

        A categorical column without any known category is an error, unless it has so few rows of
        text that all could be new categories.
        """
        check_is_fitted(self)
        frame = select_columns(
            validate_features(self, X, is_fitting=False).rename(columns=str), self.inputs_, "X"
        )
        features = serialization.convert_features(
            frame, categories := serialization.get_categories(self.scorer_)
        )
        for name, levels in categories.items():
            values = features[name][features[name] != ""]
            is_small_text_sample = len(values) < 20 and not pd.api.types.is_numeric_dtype(
                frame[name]
            )
            if len(values) and not (is_small_text_sample or values.isin(levels).any()):
                raise InputError(
                    f"in {name!r} the model knows {format_list(levels, 6)}, but these rows hold "
                    f"{format_list(values.unique(), 6)}. Spell them as it does.",
                    key="X",
                )
        return self.scorer_.score(features)


def _select_non_group_columns(
    frame: pd.DataFrame, row_groups: Any, group_codes: Indexes
) -> list[Any]:
    """Return the columns that neither define the group nor are constant within every group."""
    group_columns = (
        list(row_groups)
        if isinstance(row_groups, pd.DataFrame)
        else [getattr(row_groups, "name", None)]
    )
    first_rows = np.unique(group_codes, return_index=True)[1]

    def is_determined_by_group(column: pd.Series) -> bool:
        """Return whether `column` is constant within every group."""
        codes = pd.factorize(column)[0]
        return bool((codes == codes[first_rows][group_codes]).all())

    inputs = [
        name
        for name, column in frame.items()
        if name not in group_columns and not is_determined_by_group(column)
    ]
    if not inputs:
        raise InputError("every column is the group's own, or is the same for all.", key="X")
    return inputs
