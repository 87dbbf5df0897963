"""Blinding as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_is_fitted

from fairveil.mechanisms import validation
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.estimators.validation import (
    extract_groups,
    select_columns,
    validate_features,
    validate_labels,
)
from fairveil.mechanisms.training.blinding import Blinding, ProxyCutoffs


class Blinder(TransformerMixin, BaseEstimator):
    """A transformer that removes the sensitive columns and treats their proxies.

    A feature's proxy strength is its mutual information with the group, as a fraction of the
    group's entropy. Each feature gets the first of `drop`, `residualise` and `coarsen` whose cutoff
    its strength exceeds. A cutoff of None disables that treatment.

    Parameters
    ----------
    group : str, int, list or callable
        The columns that define the group, by name or by position in an array, or a function of
        ``X`` that returns each row's group.
    sensitive : str, int or list, default=()
        Other columns to remove.
    drop : float or None, default=0.1
        The strength above which a feature is removed.
    residualise : float or None, default=None
        The strength above which a feature has its group's mean subtracted. It is off by default,
        because every decision then needs the group, and a non-linear model can recover the group
        from the residual.
    coarsen : float or None, default=0.01
        The strength above which a feature is replaced by the mean of its tercile.

    Attributes
    ----------
    proxies_ : pandas.DataFrame
        Each feature's ``bits``, ``strength`` and ``treatment``, strongest first.
    groups_ : list
        The groups seen in :meth:`fit`.

    Examples
    --------
    >>> import pandas as pd
    >>> import fairveil
    >>> X = pd.DataFrame({"sex": ["f", "m"] * 20, "title": ["ms", "mr"] * 20, "age": range(40)})
    >>> blinder = fairveil.Blinder("sex").fit(X, X["age"] > 20)
    >>> blinder.proxies_["treatment"].to_dict()
    {'title': 'drop', 'age': 'keep'}
    >>> list(blinder.transform(X))
    ['age']
    """

    def __init__(
        self,
        group: Any,
        *,
        sensitive: Any = (),
        drop: float | None = 0.1,
        residualise: float | None = None,
        coarsen: float | None = 0.01,
    ) -> None:
        self.group, self.sensitive = group, sensitive
        self.drop, self.residualise, self.coarsen = drop, residualise, coarsen

    def fit(self, X: Any, y: Any) -> Self:
        """Measure each feature's proxy strength, and fit its treatment.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The features, including the sensitive columns.
        y : array-like of shape (n_samples,)
            Binary labels. A treated category is encoded by its log-odds of the label.

        Returns
        -------
        Blinder
            The fitted transformer.

        Raises
        ------
        InputError
            If every feature would be removed.
        """
        frame, labels = validate_features(self, X, is_fitting=True), validate_labels(X, y)
        columns = validation.align_columns(labels=labels, groups=extract_groups(frame, self.group))
        codes, self.groups_ = validation.factorise_groups(columns["groups"])
        group_columns = [] if callable(self.group) else list(extract_groups(frame, self.group))
        removed_columns = [*group_columns, *select_columns(frame, self.sensitive, "sensitive")]
        features = frame.drop(columns=removed_columns)
        categories = {
            name: pd.Categorical.from_codes(*pd.factorize(column.astype(object).fillna("")))
            for name, column in features.select_dtypes(exclude="number").items()
        }
        for name, column in categories.items():
            features[name] = column
        cutoffs = ProxyCutoffs(self.drop, self.residualise, self.coarsen)
        self.blinding_ = Blinding(features, labels == labels.max(), codes, cutoffs)
        if not self.blinding_.retained_features:
            raise InputError(
                f"each of the {frame.shape[1]} feature(s) is sensitive or a proxy.",
                key="drop",
                hint="Raise it.",
            )
        self.proxies_ = self.blinding_.ranking
        return self

    def transform(self, X: Any) -> Any:
        """Return the retained features, with their treatments applied.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The features. A DataFrame needs the group only if a feature is residualised.

        Returns
        -------
        DataFrame or ndarray of shape (n_samples, n_features_out)
            A DataFrame if `X` is one.
        """
        check_is_fitted(self)
        frame, codes = validate_features(self, X, is_fitting=False), None
        if self.blinding_.uses_group:
            groups = validation.align_columns(groups=extract_groups(frame, self.group))["groups"]
            codes = validation.encode_groups(groups, self.groups_)
        blinded = self.blinding_.transform(
            select_columns(frame, self.blinding_.retained_features, "X"), codes
        )
        return blinded if isinstance(X, pd.DataFrame) else blinded.to_numpy()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required, tags.classifier_tags = True, ClassifierTags(multi_class=False)
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the names of the columns that :meth:`transform` returns.

        Parameters
        ----------
        input_features : array-like of str, optional
            Ignored, and accepted for compatibility with scikit-learn.

        Returns
        -------
        ndarray of str
            The retained features.
        """
        check_is_fitted(self)
        return np.array([str(name) for name in self.blinding_.retained_features], object)
