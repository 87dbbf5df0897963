"""The `decision_maker` section of a scenario: the decision rules, and how they are fitted."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    WithJsonSchema,
    model_validator,
)

from fairveil.agents.engine.layout import MAX_CANDIDATES
from fairveil.mechanisms.errors import InputError, suggest_choice
from fairveil.mechanisms.mechanism import Mechanism, parse_mechanism_name
from fairveil.mechanisms.metrics.confusion import ErrorCosts
from fairveil.mechanisms.thresholds.constraints import (
    CONSTRAINTS,
    NONE,
    Constraint,
    resolve_constraint,
)
from fairveil.mechanisms.thresholds.randomised import LINEAR_CONSTRAINTS
from fairveil.scenarios.schema.compatibility import check_compatibility
from fairveil.scenarios.schema.fields import (
    MECHANISM_PATTERN,
    Acceptance,
    CaseInsensitive,
    CommaSeparated,
    Distinct,
    ErrorCost,
    Function,
    Integer,
    ListTag,
    MappingTag,
    MechanismName,
    Names,
    ScalarOrMapping,
    SettingsModel,
    ShapeDiscriminator,
    Share,
    Text,
    UserDefinedName,
    format_placeholder,
    parse_share,
)
from fairveil.scenarios.schema.policy import Direction, EconomicsSettings, RuleTexts


def _reject_nan(threshold: float) -> float:
    """Return `threshold`, which may be infinite but not NaN."""
    if math.isnan(threshold):
        raise ValueError("Input should be a number, inf or -inf")
    return threshold


Threshold = Annotated[float, Field(allow_inf_nan=True), AfterValidator(_reject_nan)]
Thresholds = ScalarOrMapping[Threshold, dict[Text, Threshold]]
Tolerance = Annotated[float, Field(ge=0, le=2)]
Tolerances = ScalarOrMapping[Tolerance, dict[MechanismName, Tolerance]]
CategoryCodes = Annotated[
    Annotated[tuple[Text, ...], Distinct, Field(min_length=1), ListTag]
    | Annotated[
        dict[Text, Annotated[float, Field(allow_inf_nan=True)]], Field(min_length=1), MappingTag
    ],
    ShapeDiscriminator,
]
SCORER_KEY = "decision_maker.scorer"
SCORERS_KEY = "decision_maker.scorers"
LOGISTIC, BOOSTING = LEARNERS = "logistic", "boosting"
UNFITTED_PREFIX = "<unfitted "
DEFAULT_NOISE = 0.1


def _parse_scorer(value: Any) -> Any:
    """Return a built-in learner's name, an absolute path, a model, or a model's stored `<name>`."""
    if isinstance(value, str | os.PathLike):
        name = str(value).strip()
        if name.lower() in LEARNERS:
            return name.lower()
        return name if name[:1] == "<" else Path(name).expanduser().absolute()
    methods = "decision_function", "predict_proba", "inplace_predict", "dump_model"
    if not any(hasattr(value, name) for name in methods):
        raise ValueError(
            "Input should be 'logistic', 'boosting', a model file, or a classifier with a "
            "decision_function or predict_proba"
        )
    return value


def _is_unfitted(scorer: Any) -> bool:
    """Return whether `scorer` is an unfitted estimator, or the stored name of one."""
    if isinstance(scorer, str):
        return scorer.startswith(UNFITTED_PREFIX)
    if hasattr(scorer, "is_fitted"):  # CatBoost
        return not scorer.is_fitted()
    if hasattr(scorer, "steps"):
        return _is_unfitted(scorer.steps[-1][1])
    # optbinning's Scorecard has no `classes_`.
    is_fitted = any(getattr(scorer, name, None) is not None for name in ("classes_", "estimator_"))
    return hasattr(scorer, "fit") and not is_fitted


def _serialize_scorer(scorer: Any) -> str:
    """Return the text that stands for `scorer` in a stored scenario."""
    if isinstance(scorer, str | Path):
        return str(scorer)
    return format_placeholder(scorer).replace("<", UNFITTED_PREFIX if _is_unfitted(scorer) else "<")


class ScorerSettings(SettingsModel):
    """The model that gives the scores, in a run or an audit."""

    scorer: Annotated[
        Any,
        AfterValidator(_parse_scorer),
        PlainSerializer(_serialize_scorer),
        WithJsonSchema({"type": "string"}),
    ] = LOGISTIC
    scorer_columns: Annotated[Names, Distinct, CommaSeparated] = ()
    scorer_categories: dict[Text, CategoryCodes] = Field(default_factory=dict)

    @property
    def category_codes(self) -> dict[str, dict[str, float]]:
        """`scorer_categories` with each list as a mapping from category to code."""
        return {
            column: codes
            if isinstance(codes, dict)
            else {name: float(i) for i, name in enumerate(codes)}
            for column, codes in self.scorer_categories.items()
        }

    @property
    def learner(self) -> Any:
        """The learner to fit to the training rows, or None if `scorer` is already fitted."""
        if isinstance(self.scorer, str) and self.scorer in LEARNERS:
            return self.scorer
        if isinstance(self.scorer, str) and _is_unfitted(self.scorer):
            raise InputError(
                f"{self.scorer} was given from Python.", key=SCORER_KEY, hint="Give it again."
            )
        return self.scorer if _is_unfitted(self.scorer) else None

    @property
    def has_probabilities(self) -> bool:
        """Whether the scores are log-odds, as far as that shows without opening a file."""
        has_margins = hasattr(self.scorer, "decision_function")
        return hasattr(self.scorer, "predict_proba") or not has_margins

    @property
    def scorer_key(self) -> Any:
        """A cache key that differs between any two scorers in use at the same time."""
        return id(self.scorer) if self.is_scorer_in_memory else self.scorer

    @property
    def is_scorer_in_memory(self) -> bool:
        """Whether `scorer` is a Python object, as opposed to a name or a path."""
        return not isinstance(self.scorer, str | Path)

    @model_validator(mode="after")
    def _check_scorer_combinations(self) -> Self:
        """Reject the keys that describe a fitted model, if `scorer` is not one."""
        check_compatibility("scorer", self)
        return self


def _parse_capacity(value: Any) -> float:
    """Return the share that `value` spells, as in 0.3 or "30%"."""
    if (share := parse_share(value)) is None:
        raise ValueError("Input should be the share to accept, between 0 and 1, as in 0.3")
    return share


class MechanismScorerSettings(ScorerSettings):
    """The model that one mechanism applies, under `enforce: scorer`."""

    higher_is: Annotated[Literal["better", "worse"], CaseInsensitive] = "better"

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        """Read a single `value` as the scorer."""
        return {"scorer": value}

    @model_validator(mode="after")
    def _check_score_direction(self) -> Self:
        """Reject `higher_is: worse` unless the model is fitted."""
        check_compatibility("mechanism_scorer", self)
        return self


@contextmanager
def qualify_scorer_errors(mechanism: str) -> Iterator[None]:
    """Re-raise an `InputError` under the key of `mechanism`'s entry in `scorers`."""
    try:
        yield
    except InputError as error:
        if mechanism == NONE:
            raise
        entry_key, field_name = f"{SCORERS_KEY}.{mechanism}", error.key.rpartition(".")[2]
        if field_name not in MechanismScorerSettings.model_fields:
            raise InputError(str(error), key=entry_key) from None
        key = entry_key if field_name == "scorer" else f"{entry_key}.{field_name}"
        raise error.with_key(key) from None


class ObjectiveSettings(ScorerSettings):
    """A policy's scorer, decline rules, costs and selection rate, which runs and audits share."""

    acceptance: Acceptance | None = None
    false_positive_cost: ErrorCost | None = None
    false_negative_cost: ErrorCost | None = None
    economics: EconomicsSettings | None = None
    decline_if: RuleTexts = ()
    monotone: dict[Text, Direction] = Field(default_factory=dict)

    @property
    def costs(self) -> ErrorCosts:
        """The cost of each error, per unit of any exposure. A wrong rejection loses the gain."""
        if self.economics:
            return ErrorCosts(self.economics.loss, self.economics.gain)
        return ErrorCosts(self.false_positive_cost or 1.0, self.false_negative_cost or 1.0)

    @property
    def has_error_costs(self) -> bool:
        """Whether any cost is set, in which case the costs decide the selection rate."""
        return bool(self.false_positive_cost or self.false_negative_cost or self.economics)

    @property
    def table_key(self) -> tuple[Any, ...]:
        """The settings that affect how a table is loaded."""
        return self.decline_if, self.economics and self.economics.exposure

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        """Reject two descriptions of the costs."""
        check_compatibility("objective", self)
        return self


class DecisionMakerSettings(ObjectiveSettings):
    """The mechanism that applies, and how it is fitted."""

    mechanism: MechanismName = "dp"
    enforce: Annotated[Literal["thresholds", "scorer"], CaseInsensitive] = "thresholds"
    scorers: dict[UserDefinedName, MechanismScorerSettings] = Field(
        default_factory=dict, max_length=MAX_CANDIDATES
    )
    tolerance: Tolerances | None = None
    thresholds: dict[MechanismName, Thresholds] = Field(default_factory=dict)
    # User-supplied thresholds are deterministic by default.
    noise: float = Field(
        default_factory=lambda fields: 0.0 if fields.get("thresholds") else DEFAULT_NOISE,
        ge=0,
        le=100,
    )
    use_sensitive: bool = False
    proxy_cut: Share = 0.1
    postprocess: bool = False
    training: Annotated[Literal["naive", "strategic", "retrain"], CaseInsensitive] = "naive"
    fit_weights: bool = False
    retrain_every: Integer = Field(default=5, ge=1)
    capacity: Annotated[float, BeforeValidator(_parse_capacity)] | None = None
    observes: Annotated[Literal["all", "accepted"], CaseInsensitive] = "all"
    random_acceptance: float = Field(default=0, ge=0, le=0.5)
    constraints: dict[UserDefinedName, Function] = Field(default_factory=dict)

    @property
    def selection_rate(self) -> float | str | None:
        """The share that rules are fitted to accept, "free" for any share, or None if unset."""
        return self.capacity or self.acceptance

    @property
    def has_mechanism_scorers(self) -> bool:
        """Whether each mechanism is its own scorer, so that no decision uses the group."""
        return self.enforce == "scorer"

    @property
    def uses_sensitive_features(self) -> bool:
        """Whether the sensitive columns are inputs of the scorer."""
        return self.use_sensitive and not self.has_mechanism_scorers

    @property
    def scorer_settings(self) -> dict[str, ScorerSettings]:
        """The settings of the base scorer, and of each entry in `scorers`, by mechanism."""
        return {NONE: self, **self.scorers}

    @property
    def available_constraints(self) -> dict[str, Constraint]:
        """The built-in constraints and the user's own, by name."""
        return CONSTRAINTS | {
            name: resolve_constraint(rate, name) for name, rate in self.constraints.items()
        }

    @property
    def fitted_mechanisms(self) -> list[str]:
        """The mechanisms that can be fitted without the user's own thresholds or scorers."""
        return (
            [NONE, *LINEAR_CONSTRAINTS]
            if self.has_mechanism_scorers
            else list(self.available_constraints)
        )

    @property
    def true_mechanism(self) -> Mechanism:
        """The mechanism that applies in the first round."""
        return self.get_mechanism(self.mechanism)

    def get_mechanism(self, name: str) -> Mechanism:
        """Return the mechanism `name`. A scalar `tolerance` applies to the true mechanism only."""
        constraint_name, tolerance = parse_mechanism_name(name)
        if tolerance is None and isinstance(self.tolerance, dict):
            tolerance = self.tolerance.get(name)
        elif tolerance is None and name == self.mechanism and isinstance(self.tolerance, float):
            tolerance = self.tolerance
        constraint = self.available_constraints.get(constraint_name)
        return Mechanism(name, constraint_name, constraint, tolerance)

    def resolve_mechanism_name(self, value: Any, user_names: Iterable[str]) -> str:
        """Return the name that `value` spells: of a fitted mechanism, or one of `user_names`."""
        name, names = str(value).strip().lower(), [*self.available_constraints, *user_names]
        if name in names or (
            re.fullmatch(MECHANISM_PATTERN, name) and self.get_mechanism(name).constraint
        ):
            return name
        raise InputError(
            f"{value!r} is unknown.", key="mechanism", hint=suggest_choice(value, names)
        )

    @model_validator(mode="after")
    def _check_decision_maker(self) -> Self:
        """Reject incompatible settings, and misuse of a built-in mechanism's name."""
        check_compatibility("decision_maker", self)
        if NONE in self.scorers:
            raise InputError(f"give the plain scorer as {SCORER_KEY}.", key=f"{SCORERS_KEY}.{NONE}")
        if isinstance(self.thresholds.get(NONE), dict):
            raise InputError(
                "give one number, for all groups.", key="decision_maker.thresholds.none"
            )
        if reserved_names := [name for name in self.constraints if name in CONSTRAINTS]:
            raise InputError(
                f"{reserved_names[0]!r} is taken.",
                key="decision_maker.constraints",
                hint="Rename it.",
            )
        return self
