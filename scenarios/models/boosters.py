"""Adapters for LightGBM, XGBoost and CatBoost. No library is imported unless its model is given."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers.trees import to_log_odds
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.models.base import (
    NUMBER,
    TEXT,
    ColumnSpec,
    ModelAdapter,
    TreeliteModel,
    encode_categories,
)
from fairveil.scenarios.models.categories import compute_matched_share
from fairveil.scenarios.schema.decision_maker import SCORER_KEY


class BoosterAdapter(ModelAdapter):
    """A boosted model, whose raw scores are log-odds only under one of `BINARY_OBJECTIVES`."""

    BINARY_OBJECTIVES: tuple[str, ...] = ()
    objective, is_boosted = "", True

    def check_objective(self) -> Self:
        """Return this adapter, or raise `InputError` if `objective` is not a binary one."""
        if self.objective not in self.BINARY_OBJECTIVES:
            raise InputError(
                f"the model's objective is {self.objective!r}.",
                key=SCORER_KEY,
                hint=f"Give a classifier of two classes "
                f"({format_list(self.BINARY_OBJECTIVES)}), or "
                "else its scores as population.score.",
            )
        return self


class LightGbmAdapter(BoosterAdapter):
    """A LightGBM booster, or its scikit-learn wrapper."""

    BINARY_OBJECTIVES = "binary", "cross_entropy"

    def __init__(self, model: Any) -> None:
        self._booster = booster = getattr(model, "booster_", model)
        self._dump, names = booster.dump_model(num_iteration=1), booster.feature_name()
        self.objective = self._dump.get("objective", "custom").partition(" ")[0]
        self.names = None if names[0] == "Column_0" else names
        self.classes = list(model.classes_) if hasattr(model, "classes_") else None
        if booster.best_iteration > 0:
            self.notes = [
                f"Your model stopped early, so its first {booster.best_iteration} trees are used, "
                "as in its own predict."
            ]

    def get_column_specs(self, cells: Sequence[pd.Series | None]) -> list[ColumnSpec]:
        """Return each input's spec. LightGBM stores its category lists without their columns."""
        category_lists = self._booster.pandas_categorical or []
        infos = [self._dump["feature_infos"].get(name, {}) for name in self._booster.feature_name()]
        indices = [index for index, info in enumerate(infos) if info.get("values")]
        if len(cells) == len(infos) and category_lists and len(indices) != len(category_lists):
            indices = _find_categorical_indices(category_lists, infos, cells)
        by_index = dict(zip(indices, category_lists, strict=False))
        return [
            ColumnSpec("categorical", by_index[index]) if index in by_index else NUMBER
            for index in range(len(cells))
        ]

    def compute_scores(self, frame: pd.DataFrame) -> Floats:
        """Return the log-odds of the booster's prediction for each row of `frame`."""
        return to_log_odds(self._booster.predict(frame))

    def compute_contributions(self, frame: pd.DataFrame) -> Floats | None:
        """Return `pred_contrib` without its constant, or None if the leaves are linear models."""
        if self._booster.params.get("linear_tree"):
            return None
        return np.asarray(self._booster.predict(frame, pred_contrib=True))[:, :-1]

    def export_trees(self) -> TreeliteModel:
        """Return the booster as a Treelite model."""
        import treelite

        category_lists = self._booster.pandas_categorical or []
        model = treelite.frontend.from_lightgbm(self._booster)
        return TreeliteModel(model, lambda frame: encode_categories(frame, category_lists), False)

    def get_missing_markers(self) -> list[float]:
        """Return zero if the booster was fitted with `zero_as_missing`."""
        return [0.0] if self._booster.params.get("zero_as_missing") else []

    def get_monotone_constraints(self) -> Mapping[int, int]:
        """Return the constraints in the model's header, which a file has too."""
        return dict(enumerate(self._dump.get("monotone_constraints", ())))


def _find_categorical_indices(
    category_lists: list[list[Any]], infos: list[dict[str, Any]], cells: Sequence[pd.Series | None]
) -> list[int]:
    """Return the column index of each of LightGBM's `category_lists`, which are in column order.

    An ordered categorical is split as a number, so it can be identified only by its range of codes
    in `infos` and by its `cells`.
    """

    def is_candidate(categories: list[Any], index: int) -> bool:
        """Return whether the column at `index` could have these `categories`."""
        info, column = infos[index], cells[index]
        min_code, max_code = info.get("min_value", 0), info.get("max_value", 0)
        if min_code < -1 or max_code >= len(categories) or min_code % 1 or max_code % 1:
            return False
        return column is None or compute_matched_share(column, categories) >= 0.5

    def is_identity(categories: list[Any]) -> bool:
        return categories == list(range(len(categories)))

    candidates = [
        [i for i in range(len(infos)) if is_candidate(category_list, i)]
        for category_list in category_lists
    ]
    typed_indices = [
        index
        for index, column in enumerate(cells)
        if column is not None and isinstance(column.dtype, pd.CategoricalDtype)
    ]
    if len(typed_indices) == len(category_lists) and all(
        map(list.__contains__, candidates, typed_indices, strict=True)
    ):
        return typed_indices

    def list_assignments(count: int, stop: int) -> Iterator[list[int]]:
        """Yield the increasing indices below `stop` for the first `count` lists."""
        if not count:
            yield []
            return
        for index in (index for index in candidates[count - 1] if index < stop):
            prefixes = list_assignments(count - 1, index)
            yield from ([*indices, index] for indices in prefixes)

    # Keeping only the indices that an earlier list can precede makes every branch succeed.
    for position in range(1, len(category_lists)):
        min_previous_index = min(candidates[position - 1], default=len(infos))
        candidates[position] = [
            index for index in candidates[position] if index > min_previous_index
        ]
    assignments = list(islice(list_assignments(len(category_lists), len(infos)), 1000))
    # Codes that equal their values give the same scores in any column.
    distinct_assignments = {
        tuple(
            i
            for i, category_list in zip(indices, category_lists, strict=True)
            if not is_identity(category_list)
        )
        for indices in assignments
    }
    if len(distinct_assignments) != 1:
        ambiguous_categories = next(
            (
                category_list
                for category_list, indices in zip(category_lists, candidates, strict=True)
                if len(indices) != 1
            ),
            category_lists[0],
        )
        raise InputError(
            f"the model knows the categories {format_list(ambiguous_categories, 6)}, but not their "
            "column, and "
            f"{('several columns hold' if distinct_assignments else 'no column holds')} them.",
            key=SCORER_KEY,
            hint="Give a DataFrame with the category dtypes that it was fitted on.",
        )
    return assignments[0]


class XgBoostAdapter(BoosterAdapter):
    """An XGBoost booster, or its scikit-learn wrapper."""

    BINARY_OBJECTIVES = "binary:logistic", "binary:logitraw", "reg:logistic"

    def __init__(self, model: Any) -> None:
        is_wrapped = hasattr(model, "get_booster")
        self._booster = booster = model.get_booster() if is_wrapped else model
        self._missing = float(np.array(getattr(model, "missing", None), "f8"))
        self.names, self._round_count = booster.feature_names, booster.num_boosted_rounds()
        learner = json.loads(booster.save_config())["learner"]
        self.objective = learner["objective"]["name"]
        self._is_linear = learner["gradient_booster"]["name"] == "gblinear"
        booster_config = learner["gradient_booster"]
        self._tree_parameters = booster_config.get("gbtree", booster_config).get(
            "tree_train_param", {}
        )
        best_count = int(booster.attr("best_iteration") or self._round_count - 1) + 1
        if best_count == self._round_count or self._is_linear:
            return
        if is_wrapped or booster.attr("scikit_learn"):
            self.notes = [
                f"Your model stopped early, so the first {best_count} of its {self._round_count} "
                "trees are used, as in XGBClassifier.predict_proba."
            ]
            self._round_count = best_count
        else:
            self.notes = [
                WarningNote(
                    f"Your model stopped early, but all {self._round_count} of its trees are used, "
                    f"as in Booster.predict. For its best {best_count}, give "
                    f"booster[:{best_count}]."
                )
            ]

    def get_column_specs(self, cells: Sequence[pd.Series | None]) -> list[ColumnSpec]:
        """Return each input's spec, from the booster's feature types and stored categories."""
        categories = self._get_categories()
        return [
            ColumnSpec("categorical", categories[index]) if index in categories else NUMBER
            for index in range(len(cells))
        ]

    def compute_scores(self, frame: pd.DataFrame) -> Floats:
        """Return the booster's margin, in log-odds, for each row of `frame`."""
        if self._is_linear:  # gblinear has no in-place prediction
            import xgboost

            matrix = xgboost.DMatrix(frame, missing=self._missing)
            margins = self._booster.predict(matrix, output_margin=True, validate_features=False)
        else:
            margins = self._booster.inplace_predict(
                frame,
                iteration_range=(0, self._round_count),
                predict_type="margin",
                missing=self._missing,
                validate_features=False,
            )
        return margins.astype("f8")

    def compute_contributions(self, frame: pd.DataFrame) -> Floats | None:
        """Return `pred_contribs` without its constant, or None for a linear booster."""
        import xgboost

        if self._is_linear:
            return None
        contributions = self._booster.predict(
            xgboost.DMatrix(frame, missing=self._missing, enable_categorical=True),
            pred_contribs=True,
            iteration_range=(0, self._round_count),
            validate_features=False,
        )
        return contributions[:, :-1].astype("f8")

    def export_trees(self) -> TreeliteModel:
        """Return the boosting rounds that are in use as a Treelite model."""
        import treelite

        dump = json.loads(self._booster[: self._round_count].save_raw("json"))
        dump["learner"]["gradient_booster"].get("model", {}).pop("cats", None)
        categories = self._get_categories()

        def encode_frame(frame: Any) -> Floats:
            """Return `frame` as a float matrix, with NaN for each value that is missing."""
            if sparse.issparse(frame):  # XGBoost treats an entry that is not stored as missing
                return np.where(frame.toarray() == 0, np.nan, frame.toarray())
            category_lists = [
                categories.get(index) or dtype.categories
                for index, dtype in enumerate(getattr(frame, "dtypes", ()))
                if isinstance(dtype, pd.CategoricalDtype)
            ]
            matrix = encode_categories(frame, category_lists)
            return np.where(matrix == self._missing, np.nan, matrix)

        return TreeliteModel(
            treelite.frontend.from_xgboost_json(json.dumps(dump)), encode_frame, True
        )

    def get_missing_markers(self) -> list[float]:
        """Return the model's `missing` parameter, unless it is NaN."""
        return [] if np.isnan(self._missing) else [self._missing]

    def get_monotone_constraints(self) -> Mapping[int, int]:
        """Return the constraints of the training parameters, which a model file does not hold."""
        text = self._tree_parameters.get("monotone_constraints", "")
        return dict(enumerate(map(int, re.findall(r"-?\d+", text))))

    def _get_categories(self) -> dict[int, list[Any]]:
        """Return each categorical column's categories by index, or [] if they were not stored."""
        types = self._booster.feature_types or ()
        categories: dict[int, list[Any]] = {i: [] for i, kind in enumerate(types) if kind == "c"}
        with suppress(AttributeError, ValueError):  # before 3.1, or with names that are not ASCII
            exported = self._booster.get_categories(export_to_arrow=True).to_arrow()
            categories |= {
                index: values.to_pylist()
                for index, (_, values) in enumerate(exported)
                if values is not None
            }
        return categories


class CatBoostAdapter(BoosterAdapter):
    """A CatBoost classifier. It stores only the hashes of its categories."""

    BINARY_OBJECTIVES = "Logloss", "CrossEntropy", "Focal"

    def __init__(self, model: Any) -> None:
        self._model, names = model, list(model.feature_names_)
        self.objective = model.get_all_params()["loss_function"].partition(":")[0]
        self.names = None if names == list(map(str, range(len(names)))) else names
        self.classes = list(model.classes_)
        if model.get_best_iteration() is not None:
            self.notes = [
                f"Your model's {model.tree_count_} trees are used, as in its own predict."
            ]

    def get_column_specs(self, cells: Sequence[pd.Series | None]) -> list[ColumnSpec]:
        """Return `TEXT` for each categorical or text input, and `NUMBER` for all others."""
        indices = {*self._model.get_cat_feature_indices(), *self._model.get_text_feature_indices()}
        return [TEXT if index in indices else NUMBER for index in range(len(cells))]

    def compute_scores(self, frame: pd.DataFrame) -> Floats:
        """Return the model's raw score, in log-odds, for each row of `frame`."""
        inputs = frame if self.names else frame.set_axis(self._model.feature_names_, axis="columns")
        return np.asarray(self._model.predict(inputs, prediction_type="RawFormulaVal"), "f8")

    def get_monotone_constraints(self) -> Mapping[int, int]:
        """Return the training constraints, whose stored indices count only the numeric inputs."""
        specs = self.get_column_specs([None] * len(self._model.feature_names_))
        indices = [index for index, spec in enumerate(specs) if spec is NUMBER]
        constraints = self._model.get_all_params().get("monotone_constraints", {})
        return {indices[int(index)]: sign for index, sign in constraints.items()}
