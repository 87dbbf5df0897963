"""Loading of a user's fitted model, and its conversion to a scorer for one table."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.metrics.confusion import compute_auc
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.importance import compute_permutation_changes
from fairveil.mechanisms.training.monotone import Directions
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.models.adapters import SklearnAdapter, create_adapter
from fairveil.scenarios.models.base import ColumnSpec, ModelAdapter, score_inputs, summarise_error
from fairveil.scenarios.models.categories import resolve_columns
from fairveil.scenarios.models.directions import read_directions
from fairveil.scenarios.models.extraction import extract_scorer
from fairveil.scenarios.models.input_adapter import InputAdapter
from fairveil.scenarios.models.inputs import CATEGORIES_KEY, InputBuilder
from fairveil.scenarios.models.io import load_model, read_model_file
from fairveil.scenarios.models.verification import verify_scores
from fairveil.scenarios.names import casefold_name, resolve_name
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.decision_maker import SCORER_KEY, ScorerSettings
from fairveil.scenarios.schema.feature_constraints import FeatureConstraints
from fairveil.scenarios.tables.feature_roles import get_source_column
from fairveil.scenarios.tables.model_cells import ModelCells, ModelInputs, get_feature_name
from fairveil.scenarios.tables.raw_table import RawTable
from fairveil.scenarios.tables.table import Table

type ScoredInputs = tuple[pd.DataFrame, Floats, list[str]]  # inputs, scores and notes


class ExtractedScorer(NamedTuple):
    """A user's model as a scorer whose scores increase with the favourable label."""

    scorer: Scorer
    scores: Floats  # the original model's, for each row of the table
    used_columns: list[str]  # the table's columns that affect some score
    notes: list[str]
    adapter: InputAdapter  # from the table's features to the model's inputs
    directions: Directions  # of the scorer, by feature


class UserModel:
    """A fitted model from Python or from a file. A pickled copy carries the file's content."""

    def __init__(self, settings: ScorerSettings) -> None:
        self._scorer, self._columns = settings.scorer, list(settings.scorer_columns)
        self._codes = settings.category_codes
        self.content = read_model_file(self._scorer) if isinstance(self._scorer, Path) else b""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    @property
    def is_placeholder(self) -> bool:
        """Whether only the model's name is available, as in a stored scenario."""
        return isinstance(self._scorer, str)

    @cached_property
    def model(self) -> ModelAdapter:
        """The adapter of the model, which is loaded on first use."""
        if self.is_placeholder:
            raise InputError(
                f"{self._scorer} was given from Python.", key=SCORER_KEY, hint="Give it again."
            )
        if isinstance(self._scorer, Path):
            return load_model(self._scorer, self.content)
        try:
            return create_adapter(self._scorer)
        except InputError:
            raise
        except Exception as error:  # each library has its own exception types
            raise InputError(
                f"it cannot be read: {summarise_error(error)}", key=SCORER_KEY
            ) from None

    def find_inputs(self, raw_table: RawTable) -> ModelInputs:
        """Return the columns of `raw_table` that the model takes."""
        if self.is_placeholder:
            return ModelInputs()
        columns = resolve_columns(self._input_names, list(raw_table.cells))
        specs = self._get_specs(raw_table.source_cells, columns)
        codes_by_column = self._resolve_codes(columns)
        categorical = [
            column
            for name, column in columns.items()
            if specs[name].kind not in ("number", "unknown") or column in codes_by_column
        ]
        return ModelInputs(list(columns.values()), categorical)

    def extract_scorer(
        self,
        table: Table,
        source: DataSourceSettings,
        has_thresholds: bool,
        constraints: Mapping[str, FeatureConstraints],
    ) -> ExtractedScorer:
        """Return the model as a scorer on `table`, verified against any recorded scores.

        `has_thresholds` says whether the user gave thresholds on the model's output. `constraints`
        has an entry for each mutable feature.
        """
        features = table.features
        cells = table.model_cells or ModelCells(features, True, list(features))
        columns = resolve_columns(self._input_names, cells.column_names)
        available_columns = {
            name: column for name, column in columns.items() if column in cells.cells
        }
        if absent_inputs := [name for name in self._input_names if name not in available_columns]:
            scored = self._score_without_absent_inputs(
                absent_inputs, features, cells, available_columns, constraints
            )
        else:
            scored = self._score_cells(features, cells, available_columns, constraints)
        if not scored:
            raise _create_absent_input_error(absent_inputs, columns, cells)
        inputs, outputs, notes = scored
        notes = [*verify_scores(table, source, outputs, self.model.has_probabilities), *notes]
        sign = self._infer_sign(table, source, outputs, has_thresholds)
        feature_names = {
            name: str(get_feature_name(available_columns[name], features))
            for name in available_columns
        }
        adapter = InputAdapter.from_inputs(features, inputs, feature_names, constraints)
        bounds = {
            name: [bound for bound in (constraint.min, constraint.max) if bound is not None]
            for name, constraint in constraints.items()
        }
        scorer = extract_scorer(self.model, adapter, features, sign * outputs, sign, bounds)
        used_columns = _find_used_columns(scorer, features)
        specs = self._get_specs(cells.cells, available_columns)
        if unused_columns := [
            column
            for name, column in available_columns.items()
            if specs[name].kind == "text" and column not in used_columns
        ]:
            notes.append(
                WarningNote(
                    f"No score depends on {format_list(unused_columns)}. If your model uses that, "
                    "check that the table spells its categories exactly as the training data did."
                )
            )
        notes += ["Your model's output is a risk, so a lower one is accepted."] * (sign < 0)
        directions = read_directions(self.model, adapter, scorer, features, sign)
        return ExtractedScorer(
            scorer, sign * outputs, used_columns, [*notes, *self.model.notes], adapter, directions
        )

    def _score_without_absent_inputs(
        self,
        absent_inputs: list[str],
        features: pd.DataFrame,
        cells: ModelCells,
        columns: dict[str, str],
        mutable: Mapping[str, Any],
    ) -> ScoredInputs | None:
        """Return the result of `_score_cells` if the model ignores `absent_inputs`, or None."""
        if isinstance(self.model, SklearnAdapter) and self.model.names:
            with suppress(InputError):
                inputs, outputs, notes = self._score_cells(features, cells, columns, mutable)
                # A pipeline may silently impute an absent column, so check that noise there changes
                # no score.
                noise = np.random.default_rng(0).normal(0, 1e3, len(inputs))
                padded = inputs.assign(**dict.fromkeys(absent_inputs, noise))[self._input_names]
                if np.allclose(score_inputs(self.model, padded), outputs, 0, 1e-9):
                    return inputs, outputs, notes
        return None

    def _score_cells(
        self,
        features: pd.DataFrame,
        cells: ModelCells,
        columns: dict[str, str],
        mutable: Mapping[str, Any],
    ) -> ScoredInputs:
        """Return the model's inputs from the uncleaned `cells`, its scores for them, and notes.

        `columns` maps the model's input names to the table's columns.
        """
        specs = self._get_specs(cells.cells, columns)
        builder = InputBuilder(cells, features.index, self._resolve_codes(columns))
        inputs = pd.DataFrame(
            {
                input_name: builder.build_column(column_name, specs[input_name])
                for input_name, column_name in columns.items()
            }
        )
        sentinel_columns = []
        for name, column in columns.items():
            feature = features[get_feature_name(column, features)]
            if feature.dtype.kind == "f" and (feature.isna() & inputs[name].notna()).any():
                if self.model.was_fitted_on_cleaned_values:
                    inputs[name] = feature
                else:
                    sentinel_columns.append(column)
        if sentinel_columns:
            builder.notes.append(
                WarningNote(
                    f"In {format_list(sentinel_columns)}, your model gets the numbers that "
                    "population."
                    "missing lists as they stand. If it was fitted without them, blank those cells."
                )
            )
        texts = {
            input_name: builder.number_texts[column_name]
            for input_name, column_name in columns.items()
            if column_name in builder.number_texts
        }
        text_inputs, text_outputs = inputs.assign(**texts), None
        # Prefer the original text to its parsed numbers if the model accepts it and the scores
        # differ.
        if texts:
            with suppress(InputError):
                text_outputs = score_inputs(self.model, text_inputs)
        try:
            outputs = score_inputs(self.model, inputs)
        except InputError as error:
            if text_outputs is None:
                raise _add_codes_hint(error, builder.word_columns) from None
        else:
            if text_outputs is None or np.allclose(outputs, text_outputs, 0, 1e-6):
                return inputs, outputs, builder.notes
        if mutable_text_columns := [columns[name] for name in texts if columns[name] in mutable]:
            raise InputError(
                f"the model takes {format_list(mutable_text_columns)} as text, so a moved number "
                "cannot be given to it.",
                key="population.mutable",
                hint="Fit the model on numbers there, or leave that out.",
            )
        return text_inputs, text_outputs, builder.notes

    def _infer_sign(
        self, table: Table, source: DataSourceSettings, outputs: Floats, has_thresholds: bool
    ) -> int:
        """Return 1 if higher `outputs` are better for the applicant, and otherwise -1.

        Raise `InputError` if the labels contradict the model's classes or `source.higher_is`.
        """
        rows = slice(None) if table.labelled is None else table.labelled
        if not table.labels[rows].any():
            return 1 if source.higher_is == "better" else -1
        sign = -1 if compute_auc(outputs[rows], table.labels[rows]) < 0.5 else 1
        classes, favourable = (
            list(map(casefold_name, self.model.classes or ())),
            casefold_name(table.favourable),
        )
        # The classes 0 and 1 may stand for either label, so they do not determine the direction.
        has_named_classes = favourable in set(classes) - {"0", "1", "true", "false"}
        if has_named_classes and (classes[1] == favourable) != (sign > 0):
            raise InputError(
                "it ranks the label backwards.", key=SCORER_KEY, hint="Check population.favourable."
            )
        actual = "better" if sign > 0 else "worse"
        if source.higher_is != actual and (has_thresholds or sign > 0):
            raise InputError(
                f"a higher output of this model is {actual} for the applicant.",
                key="population.higher_is",
                hint=f"Set it to {actual!r}, and give thresholds on that output as it is. "
                "If that direction is wrong, correct population.favourable instead.",
            )
        return sign

    def _get_specs(self, cells: pd.DataFrame, columns: dict[str, str]) -> dict[str, ColumnSpec]:
        """Return the spec of each input by name. `columns` maps names to columns of `cells`."""
        inputs = [cells.get(columns.get(name)) for name in self._input_names]
        return dict(zip(self._input_names, self.model.get_column_specs(inputs), strict=True))

    def _resolve_codes(self, columns: dict[str, str]) -> dict[str, dict[str, float]]:
        """Return `scorer_categories`, keyed by the table's column names."""
        by_name = {column: column for column in columns.values()} | columns
        names = {casefold_name(name): name for name in by_name}.values()
        return {
            by_name[
                name if name in by_name else resolve_name(name, names, CATEGORIES_KEY, "input")
            ]: codes
            for name, codes in self._codes.items()
        }

    @property
    def _input_names(self) -> list[str]:
        """The names of the model's inputs, from the model itself or from `scorer_columns`."""
        if self.model.names and self._columns:
            raise InputError(
                "the model names its own.", key=f"{SCORER_KEY}_columns", hint="Leave it out."
            )
        if not (names := self.model.names or self._columns):
            raise InputError(
                "missing. The model does not know its columns' names, as it would if fitted on a "
                "DataFrame.",
                key=f"{SCORER_KEY}_columns",
                hint="List them in the order that it takes them.",
            )
        return names


def _create_absent_input_error(
    names: list[str], columns: dict[str, str], cells: ModelCells
) -> InputError:
    """Return the error for one of the inputs `names`, preferring one that is not in `columns`."""
    name = next((name for name in names if name not in columns), names[0])
    if name not in columns:
        cause = f"the table lacks. It has {format_list(cells.column_names, 8)}"
    elif reason := cells.exclusions.get(columns[name]):
        cause = (
            f"was left out: {reason}. Refit the model without it, or give its scores as "
            "population.score"
        )
    else:
        cause = "is not among the table's features. Neither drop it nor give it a role"
    return InputError(f"the model takes the column {name!r}, which {cause}.", key=SCORER_KEY)


def _add_codes_hint(error: InputError, word_columns: list[str]) -> InputError:
    """Return `error` with a hint to give codes for `word_columns`, if there are any."""
    if not word_columns:
        return error
    return InputError(
        f"{error.detail.rstrip('.')}.",
        key=error.key,
        hint=f"If it takes {format_list(word_columns, 4)} as codes, list the words in the order of "
        f"their codes under {CATEGORIES_KEY}.",
    )


def _find_used_columns(scorer: Scorer, features: pd.DataFrame) -> list[str]:
    """Return the source columns of the `features` whose permutation changes some score."""
    _, changes = compute_permutation_changes(scorer, features)
    used_columns = [
        get_source_column(name) for name, change in changes.items() if np.ptp(change) > 1e-9
    ]
    return list(dict.fromkeys(used_columns))
