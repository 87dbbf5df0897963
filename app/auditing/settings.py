"""Validation of an audit's options, which ``docs/audit.md`` documents."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, model_validator

from fairveil.mechanisms.errors import InputError, format_list, suggest_choice
from fairveil.mechanisms.thresholds.constraints import CONSTRAINTS, NONE
from fairveil.repetition.originals import OriginalAudit
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.loader import BUNDLED_SCENARIOS, load_scenario
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.decision_maker import LOGISTIC, ObjectiveSettings
from fairveil.scenarios.schema.error_messages import convert_validation_error
from fairveil.scenarios.schema.fields import CaseInsensitive, Integer, Share
from fairveil.scenarios.schema.scenario import Scenario

CONSTRAINT_NAMES = [name for name in CONSTRAINTS if name != NONE]
LABEL_OPTIONS = ("constraint", "false_positive_cost", "false_negative_cost", "economics")
FITTING_OPTIONS = (
    "held_out", "acceptance", "tolerance", "tune_on", "folds", "sensitive",
    "drop_above", "residualise_above", "coarsen_above", "monotone",
)  # fmt: skip


class AuditSettings(ObjectiveSettings, DataSourceSettings):
    """All the options of one audit."""

    # An audit has no responses, so the scale affects only the default threshold, which is reported.
    UNIT_INTERVAL_SCORE_KIND: ClassVar = "probability"
    MISSING_LABEL_HINT: ClassVar = ", or else your decisions as population.decision"

    threshold: float | None = None
    use_sensitive: bool = True
    solver: Annotated[Literal["newton", "momentum"], CaseInsensitive] = "newton"

    constraint: Annotated[str, CaseInsensitive] = "dp"
    tolerance: float | None = Field(default=None, ge=0, le=2)
    tune_on: Annotated[Literal["training", "test"], CaseInsensitive] = "training"

    drop_above: Share = 0.1
    residualise_above: Share = 0.03
    coarsen_above: Share = 0.01

    resamples: Integer = Field(default=1000, ge=100, le=100_000)
    folds: Integer = Field(default=5, ge=0, le=100)
    seed: Integer = Field(default=0, ge=0)

    @property
    def describes_a_model(self) -> bool:
        """Whether the scorer is a fitted model and `score_kind` is unset."""
        return self.learner is None and not self.score_kind

    @property
    def score_column(self) -> str | None:
        """The column that gives the scores. Beside a fitted model, `score` only checks it."""
        return None if self.learner is None else self.score

    @property
    def needs_label(self) -> bool:
        """Whether the baseline's decisions cannot be determined without a label."""
        has_scores = self.score or self.learner is None
        return not (self.decision or (has_scores and self.threshold is not None))

    @property
    def detects_only(self) -> bool:
        """Whether no mitigation can be fitted. That needs labels, and a model or its scores."""
        return not self.label or bool(self.decision and not self.score and self.learner is not None)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Raise `InputError` for an unknown constraint, or for options that conflict."""
        if self.constraint not in CONSTRAINT_NAMES:
            hint = suggest_choice(self.constraint, CONSTRAINT_NAMES)
            raise InputError(
                f"{self.constraint!r} is unknown.", key="population.constraint", hint=hint
            )
        if self.scorer != LOGISTIC and self.solver == "momentum":
            raise InputError("give it or population.solver, not both.", key="population.scorer")
        if self.decision and self.learner not in (LOGISTIC, None):
            raise InputError(
                "beside population.decision it has to be the fitted model that made those "
                "decisions.",
                key="population.scorer",
                hint="Leave one of the two out.",
            )
        if self.threshold is not None and not (
            self.score or self.learner is None or self.has_probabilities
        ):
            raise InputError(
                "that kind of model gives no probabilities.", key="population.threshold"
            )
        if self.learner is None and self.score_kind not in (None, "probability"):
            raise InputError(
                "a model's threshold is a probability, and the units of a column that checks it "
                "need no setting.",
                key="population.score_kind",
                hint="Leave it out.",
            )
        if self.folds == 1:
            raise InputError(
                "give 2 or more, or 0 for no cross-validation.", key="population.folds"
            )
        if self.decision and self.threshold is not None and self.learner is not None:
            raise InputError(
                "your decisions are the baseline.", key="population.threshold", hint="Leave it out."
            )
        return self

    def check_options_are_used(self, keys: Collection[str]) -> None:
        """Raise `InputError` if any of `keys` has a non-default value that has no effect here."""
        is_fitted_here = self.learner is not None and not (self.score or self.decision)
        for is_unused, reason, options in (
            (not self.label, "there is no label.", LABEL_OPTIONS),
            (self.detects_only, "no rule is fitted in this audit.", FITTING_OPTIONS),
            (not is_fitted_here, "the baseline is not fitted here.", ("use_sensitive", "solver")),
        ):
            if is_unused:
                self.require_defaults((key for key in options if key in keys), reason)

    def require_defaults(self, keys: Iterable[str], reason: str) -> None:
        """Raise `InputError` with `reason` for the first of `keys` that is not at its default."""
        for key in keys:
            value, field = getattr(self, key), AuditSettings.model_fields[key]
            # `folds: 0` disables cross-validation, so it is valid in every audit.
            if value != field.get_default(call_default_factory=True) and (key, value) != (
                "folds",
                0,
            ):
                raise InputError(reason, key=f"population.{key}", hint="Leave it out.")


def build_settings(data: Any, options: dict[str, Any]) -> AuditSettings:
    """Validate `options` for `data`: a DataFrame, a data set, a table's path or a scenario."""
    user_options = {key: value for key, value in options.items() if value is not None}
    try:
        settings = AuditSettings.model_validate(
            _get_source_options(data, user_options) | user_options
        )
    except ValidationError as error:
        cause = convert_validation_error(error, AuditSettings)
        is_qualified = cause.key.startswith("population")
        raise (cause if is_qualified else cause.with_key(f"population.{cause.key}")) from None
    settings.check_options_are_used(user_options)
    return settings


def _get_source_options(data: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that `data` implies, which the user's `options` override."""
    if isinstance(data, OriginalAudit):
        return data.build_options(options)
    if isinstance(data, Scenario):
        return _read_scenario(data, options)
    if not isinstance(data, str | os.PathLike):
        return {"data": data}
    path, name = Path(data).expanduser(), str(data).lower()
    if name in DATASETS and not path.is_file():
        return {"dataset": name, "sensitive": DATASETS[name].audit_sensitive_columns}
    if path.suffix.lower() in (".yaml", ".yml") or (
        name in BUNDLED_SCENARIOS and not path.is_file()
    ):
        return _read_scenario(load_scenario(data), options)
    if not path.is_file():
        raise InputError(
            f"There is no file {str(data)!r}.", hint=f"Give a table, or {format_list(DATASETS)}."
        )
    return {"file": path.absolute()}


def _read_scenario(scenario: Scenario, options: dict[str, Any]) -> dict[str, Any]:
    """Return the audit options of `scenario`, for any constraint that `options` requests."""
    if not scenario.population.is_table:
        raise InputError("The scenario has Gaussian groups, and an audit needs a table.")
    requested = str(options["constraint"]) if "constraint" in options else None
    return scenario.audit_options | scenario.get_audit_constraint(requested)
