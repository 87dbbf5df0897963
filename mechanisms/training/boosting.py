"""Gradient-boosted trees from LightGBM, with the number of trees chosen by cross-validation."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime.threads import get_thread_pool
from fairveil.mechanisms.scorers.base import FittedScorer
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.mechanisms.scorers.treelite_import import ModelColumn, convert_treelite_model
from fairveil.mechanisms.scorers.trees import encode_features
from fairveil.mechanisms.training.monotone import NO_DIRECTIONS, Directions
from fairveil.mechanisms.typing import Bools, Floats, Indexes

MAX_TREES = 100
# The other parameters keep their defaults. One thread per fit gives the same trees on any machine.
LIGHTGBM_PARAMETERS = {
    "objective": "binary",
    "num_threads": 1,
    "force_row_wise": True,
    "verbose": -1,
}
_thread_state = threading.local()


class CrossValidatedBoosters:
    """One booster that trains on all rows, followed by one that holds out each fold."""

    def __init__(
        self,
        features: pd.DataFrame,
        labels: Bools,
        weights: Floats | None,
        folds: Indexes,
        directions: Directions,
        **overrides: Any,
    ) -> None:
        try:
            import lightgbm
        except OSError as error:
            raise InputError(
                f"boosting needs OpenMP ('brew install libomp'): {error}",
                key="decision_maker.scorer",
            ) from None
        parameters = LIGHTGBM_PARAMETERS | overrides
        if any(signs := [directions.get(name, 0) for name in features]):
            parameters["monotone_constraints"] = signs
        self._inputs, self._has_custom_objective = list(features), parameters["objective"] == "none"
        self._categories = {
            name: list(column.cat.categories)
            for name, column in features.items()
            if is_categorical(column)
        }
        dataset = lightgbm.Dataset(
            encode_features(features, self._inputs, self._categories),
            labels,
            weight=None if weights is None else weights / weights.mean(),
            categorical_feature=[self._inputs.index(name) for name in self._categories],
            params=parameters,
        ).construct()
        self._validation_rows = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
        self._training_rows: list[Any] = [
            slice(None),
            *(np.flatnonzero(folds != fold) for fold in np.unique(folds)),
        ]
        self._boosters = [lightgbm.Booster(parameters, dataset)]
        for training, validation in zip(
            self._training_rows[1:], self._validation_rows, strict=True
        ):
            self._boosters.append(
                booster := lightgbm.Booster(parameters, dataset.subset(training.tolist()))
            )
            booster.add_valid(dataset.subset(validation.tolist()).construct(), "left out")

    def map_boosters(self, function: Callable[[Any, Any], Any]) -> list[Any]:
        """Return `function(booster, training_rows)` for every booster, computed in parallel."""

        def call_silently(booster: Any, rows: Any) -> Any:
            # LightGBM's log level is thread-local.
            """Disable LightGBM's logging on this thread, and call `function`."""
            if not hasattr(_thread_state, "is_quiet"):
                _thread_state.is_quiet = booster.reset_parameter({"verbosity": -1}) is booster
            return function(booster, rows)

        return list(get_thread_pool().map(call_silently, self._boosters, self._training_rows))

    def get_out_of_fold_scores(self) -> Floats:
        """Return each row's log-odds from the booster that holds it out.

        LightGBM maintains these and passes them to a custom metric, which avoids predicting.
        """
        scores = np.empty(sum(map(len, self._validation_rows)))

        def store_scores(rows: Indexes, outputs: Floats, _: Any) -> tuple[str, float, bool]:
            """Copy `outputs` into `scores`, and return a dummy metric."""
            scores[rows] = outputs if self._has_custom_objective else logit(outputs)
            return "", 0.0, False

        for booster, rows in zip(self._boosters[1:], self._validation_rows, strict=True):
            booster.eval_valid(partial(store_scores, rows))
        return scores

    def build_scorer(self, tree_count: int, base_score: float = 0.0) -> FittedScorer:
        """Return the scorer of the first `tree_count` trees, with `base_score` added."""
        import lightgbm
        import treelite

        for booster in self._boosters[1:]:
            while booster.current_iteration() > tree_count:
                booster.rollback_one_iter()
        inputs, categories = self._inputs, self._categories
        columns = [
            ModelColumn(
                index, np.arange(len(categories[name]), dtype="f8") if name in categories else None
            )
            for index, name in enumerate(inputs)
        ]
        final = lightgbm.Booster(model_str=self._boosters[0].model_to_string(tree_count))
        scorer = convert_treelite_model(
            treelite.frontend.from_lightgbm(final), columns, inputs, categories
        )
        return FittedScorer(
            replace(scorer, base=scorer.base + base_score),
            base_score + self.get_out_of_fold_scores(),
        )


def fit_boosting(
    features: pd.DataFrame,
    labels: Bools,
    weights: Floats | None,
    folds: Indexes,
    directions: Directions = NO_DIRECTIONS,
) -> FittedScorer:
    """Fit boosted trees, as many as minimise the validation loss summed over `folds`."""

    def train_booster(booster: Any, _rows: Any) -> list[float]:
        """Add `MAX_TREES` trees, and return the validation loss after each."""
        losses = []
        for _ in range(MAX_TREES):
            booster.update()
            losses += [evaluation[2] for evaluation in booster.eval_valid()]
        return losses

    boosters = CrossValidatedBoosters(features, labels, weights, folds, directions)
    _, *losses = boosters.map_boosters(train_booster)
    return boosters.build_scorer(1 + int(np.sum(losses, axis=0).argmin()))
