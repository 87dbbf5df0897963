"""The linear scorer `s = w·x + b`, and its fit by L2-regularised logistic regression."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from threading import RLock
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator
from threadpoolctl import ThreadpoolController

from fairveil.mechanisms.training.logistic import LogisticLoss
from fairveil.mechanisms.training.monotone import NO_DIRECTIONS, Directions
from fairveil.mechanisms.typing import Bools, Floats, Indexes

MIN_WARM_START_ROWS, WARM_START_ROWS_PER_COLUMN = 2500, 25
MAX_NEWTON_COLUMNS = 1000  # beyond this, factorising the Hessian costs more than it saves


@dataclass(frozen=True, eq=False)
class LinearScorer:
    """A linear scorer in the features' own units. The field names are keys in stored files.

    An unseen category contributes 0.
    """

    intercept: float
    weights: Mapping[str, float]
    category_weights: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    medians: Mapping[str, float] = field(default_factory=dict)  # impute missing numbers

    @property
    def inputs(self) -> list[str]:
        return [*self.weights, *self.category_weights]

    def score(self, features: pd.DataFrame, groups: Indexes | None = None) -> Floats:
        """Return each row's score, summed by column so that equal rows get bitwise equal scores."""
        total = np.full(len(features), self.intercept)
        for name, weight in self.weights.items():
            total += weight * _impute_missing(features[name], self.medians.get(name, np.nan))
        for name, by_category in self.category_weights.items():
            column = features[name].array
            column = column if isinstance(column, pd.Categorical) else pd.Categorical(column)
            weights = np.array(
                [by_category.get(category, 0.0) for category in column.categories.tolist()]
            )
            total += weights[column.codes]
        return total

    def get_weight_arrays(
        self, numeric_names: list[str], categories: Mapping[str, list[str]]
    ) -> list[Floats]:
        """Return the weights of `numeric_names`, then one array for each entry of `categories`."""
        return [np.array([self.weights.get(name, 0.0) for name in numeric_names])] + [
            np.array(
                [self.category_weights.get(name, {}).get(category, 0.0) for category in levels]
            )
            for name, levels in categories.items()
        ]


def make_column_scorer(name: str) -> LinearScorer:
    """Return the scorer whose score is the column `name`, such as a user's precomputed scores."""
    return LinearScorer(0.0, {name: 1.0})


def is_categorical(column: pd.Series) -> bool:
    """Return whether `column` has a categorical dtype."""
    return isinstance(column.dtype, pd.CategoricalDtype)


class DesignMatrixEncoder:
    """An encoder that standardises numbers and one-hot encodes categories, as in training."""

    def __init__(self, features: pd.DataFrame, weights: Floats | None = None) -> None:
        self._numeric_names = [name for name in features if not is_categorical(features[name])]
        self._categories = {
            name: features[name].cat.categories
            for name in features
            if name not in self._numeric_names
        }
        summaries = np.array(
            [_summarise_column(features[name], weights) for name in self._numeric_names]
        )
        self._medians, self._means, self._scales = summaries.reshape(-1, 3).T
        self._offsets = np.cumsum([len(self._numeric_names), *map(len, self._categories.values())])
        self.width = int(self._offsets[-1])

    def build_matrix(self, features: pd.DataFrame) -> Any:
        """Return the design matrix, which is sparse if one-hot columns make it mostly zeros."""
        if self.width <= 10 * (len(self._numeric_names) + len(self._categories)):
            return self.build_dense_matrix(features)
        numbers, one_hot = self._build_blocks(features)
        return sparse.hstack([sparse.csr_array(numbers), one_hot], format="csr")

    def build_dense_matrix(self, features: pd.DataFrame) -> Floats:
        """Return the design matrix as a dense array."""
        numbers, one_hot = self._build_blocks(features)
        return np.hstack([numbers, one_hot.toarray()])

    def build_operator(self, features: pd.DataFrame) -> LinearOperator:
        """Return the design matrix as a linear operator, which avoids concatenating its blocks."""
        (numbers, one_hot), numeric_count = self._build_blocks(features), len(self._numeric_names)
        return LinearOperator(
            (len(features), self.width),
            matvec=lambda theta: numbers @ theta[:numeric_count] + one_hot @ theta[numeric_count:],
            rmatvec=lambda residuals: np.append(residuals @ numbers, residuals @ one_hot),
            dtype="f8",
        )

    def _build_blocks(self, features: pd.DataFrame) -> tuple[Floats, sparse.csr_array]:
        """Return the dense block of standardised numbers, and the sparse one-hot block."""
        row_count, numeric_count, categorical_count = (
            len(features),
            len(self._numeric_names),
            len(self._categories),
        )
        numbers, column_indexes = (
            np.empty((row_count, numeric_count), order="F"),
            np.empty((row_count, categorical_count), np.int32),
        )
        for index, name in enumerate(self._numeric_names):
            imputed = _impute_missing(features[name], self._medians[index])
            numbers[:, index] = (imputed - self._means[index]) / self._scales[index]
        for index, name in enumerate(self._categories):
            column_indexes[:, index] = features[name].array.codes + (
                self._offsets[index] - numeric_count
            )
        csr_arrays = (
            np.ones(column_indexes.size),
            column_indexes.ravel(),
            categorical_count * np.arange(row_count + 1),
        )
        return numbers, sparse.csr_array(csr_arrays, (row_count, self.width - numeric_count))

    def build_scorer(self, coefficients: Floats, intercept: float) -> LinearScorer:
        """Return the scorer, in the features' units, with these design-matrix `coefficients`."""
        standardised, *by_column = np.split(coefficients, self._offsets[:-1])
        weights = standardised / self._scales
        return LinearScorer(
            intercept=float(intercept - weights @ self._means),
            weights=dict(zip(self._numeric_names, weights.tolist(), strict=True)),
            category_weights={
                name: dict(zip(categories, values.tolist(), strict=True))
                for (name, categories), values in zip(
                    self._categories.items(), by_column, strict=True
                )
            },
            medians=dict(zip(self._numeric_names, self._medians.tolist(), strict=True)),
        )

    def compute_coefficients(self, scorer: LinearScorer) -> Floats:
        """Return the design-matrix coefficients of `scorer`, with the intercept last."""
        by_category = [
            scorer.category_weights[name].get(category, 0.0)
            for name, categories in self._categories.items()
            for category in categories
        ]
        mean_offset = np.dot([scorer.weights[name] for name in self._numeric_names], self._means)
        return np.array(
            [
                *self.standardise_weights(scorer).values(),
                *by_category,
                scorer.intercept + mean_offset,
            ]
        )

    def get_signs(self, directions: Directions) -> Floats:
        """Return the required sign of each coefficient and of the intercept, or 0 for any."""
        signs = np.zeros(self.width + 1)
        signs[: len(self._numeric_names)] = [
            directions.get(name, 0) for name in self._numeric_names
        ]
        return signs

    def standardise_weights(self, scorer: LinearScorer) -> dict[str, float]:
        """Return the weights of the numeric features, per standard deviation."""
        scales = np.nan_to_num(self._scales, posinf=0).tolist()
        return {
            name: scorer.weights[name] * scale
            for name, scale in zip(self._numeric_names, scales, strict=True)
        }


def fit_scorer(
    features: pd.DataFrame,
    labels: Bools,
    weights: Floats | None = None,
    warm_start: LinearScorer | None = None,
    directions: Directions = NO_DIRECTIONS,
) -> LinearScorer:
    """Fit a logistic regression with `C` = 1. `weights` are rescaled to a mean of 1.

    `warm_start` is an earlier fit to similar rows, and affects only the running time. The weight of
    a feature in `directions` has that sign, or is 0.
    """
    if labels.all() or not labels.any():
        raise ValueError("every row has the same label.")
    encoder = DesignMatrixEncoder(features, weights)
    with limit_to_one_thread():
        if encoder.width > MAX_NEWTON_COLUMNS:
            theta = _fit_without_hessian(encoder.build_matrix(features), labels, weights)
        else:
            theta = _fit_with_hessian(encoder, features, labels, weights, warm_start)
        if ((signs := encoder.get_signs(directions)) * theta < 0).any():
            loss = LogisticLoss(encoder.build_operator(features), labels, weights)
            theta = loss.minimise_with_signs(theta, signs)
    return encoder.build_scorer(theta[:-1], theta[-1])


def _fit_with_hessian(
    encoder: DesignMatrixEncoder,
    features: pd.DataFrame,
    labels: Bools,
    weights: Floats | None,
    warm_start: LinearScorer | None,
) -> Floats:
    """Return the coefficients by Newton's method, on a sample if there are many rows.

    The sample's solution and Hessian then start and precondition L-BFGS on all rows.
    """
    start = encoder.compute_coefficients(warm_start) if warm_start else np.zeros(encoder.width + 1)
    stride = len(labels) // max(MIN_WARM_START_ROWS, WARM_START_ROWS_PER_COLUMN * encoder.width)
    if stride < 3:
        return LogisticLoss(encoder.build_matrix(features), labels, weights).minimise_newton(start)
    rows = np.concatenate([np.flatnonzero(mask)[::stride] for mask in (labels, ~labels)])
    sample_weights = None if weights is None else weights[rows]
    sample_loss = LogisticLoss(
        encoder.build_matrix(features.iloc[rows]), labels[rows], sample_weights
    )
    start = start if warm_start else sample_loss.minimise_newton(start)
    full_loss = LogisticLoss(encoder.build_operator(features), labels, weights)
    return full_loss.minimise_lbfgs(start, sample_loss.compute_hessian(start, stride))


def _fit_without_hessian(matrix: Any, labels: Bools, weights: Floats | None) -> Floats:
    """Return the coefficients from scikit-learn's L-BFGS, for a `matrix` too wide for Newton."""
    from sklearn.linear_model import LogisticRegression  # deferred: the import takes 0.5 s

    model = LogisticRegression(tol=1e-7, max_iter=1000)
    model.fit(matrix, labels, None if weights is None else weights / weights.mean())
    return np.append(model.coef_, model.intercept_)


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit BLAS and OpenMP to one thread, because rounding depends on the thread count.

    The limit is process-wide, so a lock is held while it applies.
    """
    with _thread_limit_lock, _get_threadpool_controller().limit(limits=1):
        yield


def _summarise_column(column: pd.Series, weights: Floats | None) -> tuple[float, float, float]:
    """Return the median, and the mean and scale after imputation. A constant has infinite scale."""
    observed = np.sort(column.dropna().to_numpy("f8"))  # faster than np.median
    median = (
        float(observed[[(len(observed) - 1) // 2, len(observed) // 2]].mean())
        if len(observed)
        else 0.0
    )
    values = _impute_missing(column, median)
    mean = np.average(values, weights=weights)
    std = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    return median, mean, std if np.ptp(values) > 0 else np.inf


def _impute_missing(column: pd.Series, median: float) -> Floats:
    """Return `column` as floats, with `median` in place of NaN."""
    values = column.to_numpy("f8")
    is_missing = np.isnan(values)
    return np.where(is_missing, median, values) if is_missing.any() else values


_thread_limit_lock = RLock()
_get_threadpool_controller = cache(ThreadpoolController)
