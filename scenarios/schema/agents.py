"""The `agents` section of a scenario: how applicants move and learn."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, PlainSerializer, Tag, model_validator

from fairveil.agents.actions.cost_coefficients import CostShape
from fairveil.agents.engine.layout import MAX_CANDIDATES
from fairveil.agents.stages.policy import POLICIES
from fairveil.mechanisms.errors import InputError, format_list, suggest_choice
from fairveil.scenarios.schema.compatibility import check_compatibility
from fairveil.scenarios.schema.fields import (
    CaseInsensitive,
    CommaSeparated,
    Distinct,
    Function,
    ListTag,
    MappingTag,
    Matrix,
    MechanismName,
    Names,
    NonNegative,
    Positive,
    ScalarOrMapping,
    ScalarTag,
    SettingsModel,
    Share,
    Text,
    classify_shape,
    format_placeholder,
)
from fairveil.scenarios.schema.network import NetworkSettings

WEIGHT_LIMITS, RATE_LIMITS = (1e-6, 1e6), (0, 1000)
CostWeight = Annotated[float, Field(ge=WEIGHT_LIMITS[0], le=WEIGHT_LIMITS[1])]
UpdateRate = Annotated[float, Field(ge=RATE_LIMITS[0], le=RATE_LIMITS[1])]
CostFactor = Annotated[float, Field(ge=1e-3, le=1e3)]


class OneOf(SettingsModel):
    """A section that takes exactly one of its keys."""

    @model_validator(mode="before")
    @classmethod
    def _check_single_key(cls, settings: Any) -> Any:
        """Require exactly one key that is not null, and that is a field."""
        if isinstance(settings, Mapping):
            keys = [key for key, value in settings.items() if value is not None]
            if len(keys) != 1 or keys[0] not in cls.model_fields:
                raise ValueError(f"Input should have one key, of {format_list(cls.model_fields)}")
        return settings


class FromColumn(OneOf):
    """A per-agent value, read from a column of the agent's row."""

    column: Text | None = None


class Distribution(FromColumn):
    """A per-agent number, drawn from a distribution or read from a column."""

    uniform: tuple[NonNegative, Positive] | None = None  # minimum and maximum
    lognormal: tuple[Positive, NonNegative] | None = None  # median, and the sd of its logarithm
    gamma: tuple[Positive, Positive] | None = None  # mean and sd


class CostWeightDistribution(Distribution):
    """A per-agent cost weight, or one calibrated so that a share of the rejected gets accepted."""

    crossing: float | None = Field(default=None, gt=0, le=1)


class PriorSettings(OneOf):
    """A per-agent prior, with one entry for each candidate."""

    dirichlet: tuple[Annotated[float, Field(ge=1e-3)], ...] | None = None
    columns: Names | None = None


def _classify_prior(value: Any) -> str:
    """Return the tag of the branch of `Prior` that `value` belongs to."""
    has_lists = isinstance(value, Mapping) and "<list>" in {
        classify_shape(entry) for entry in value.values() if entry
    }
    return "<each>" if has_lists or isinstance(value, PriorSettings) else classify_shape(value)


Prior = Annotated[
    Annotated[Literal["uniform", "random"], CaseInsensitive, ScalarTag]
    | Annotated[dict[MechanismName, NonNegative], MappingTag]
    | Annotated[tuple[NonNegative, ...], ListTag]
    | Annotated[PriorSettings, Tag("<each>")],
    Discriminator(_classify_prior),
]


def _parse_policy(value: Any) -> Any:
    """Return a built-in policy's name, or the Python function behind a callable `value`."""
    if callable(value):
        return getattr(value, "py_func", value)
    if (name := str(value).strip().lower()) not in POLICIES:
        raise InputError(
            f"{value!r} is unknown.", key="agents.policy", hint=suggest_choice(value, POLICIES)
        )
    return name


def _validate_policy_mixture(shares: dict[Any, float]) -> dict[Any, float]:
    """Return `shares`, which need a positive sum and at most one function among their keys."""
    if not sum(shares.values()) or sum(map(callable, shares)) > 1:
        raise ValueError("Input should have some share above 0, and at most one function")
    return shares


def _classify_policies(value: Any) -> str:
    """Return the tag of the branch of `Policies` that `value` belongs to."""
    is_column = isinstance(value, FromColumn) or (isinstance(value, Mapping) and "column" in value)
    return "<each>" if is_column else classify_shape(value)


Policy = Annotated[
    Any,
    AfterValidator(_parse_policy),
    PlainSerializer(lambda policy: format_placeholder(policy) if callable(policy) else policy),
]
Policies = Annotated[
    Annotated[Policy, ScalarTag]
    | Annotated[dict[Policy, NonNegative], AfterValidator(_validate_policy_mixture), MappingTag]
    | Annotated[FromColumn, Tag("<each>")],
    Discriminator(
        _classify_policies,
        custom_error_type="shape",
        custom_error_message="This value has the wrong form",
    ),
]


class CostSettings(SettingsModel):
    """The cost of changing features."""

    shape: Annotated[CostShape, CaseInsensitive] = "quadratic"
    p: float | None = Field(default=None, ge=1, le=8)
    weight: ScalarOrMapping[CostWeight, CostWeightDistribution] = 8
    by_group: dict[Text, CostFactor] = Field(default_factory=dict)
    actions: Matrix | None = None
    covariance: Matrix | None = None

    @property
    def crossing(self) -> float | None:
        """The share of the rejected to which the weight is calibrated, if it is calibrated."""
        return getattr(self.weight, "crossing", None)

    @model_validator(mode="after")
    def _check_cost(self) -> Self:
        """Reject `p` unless the shape is `lp`."""
        check_compatibility("cost", self)
        return self


class BeliefSettings(SettingsModel):
    """The applicants' prior beliefs, and how they update them."""

    candidates: Annotated[tuple[MechanismName, ...], Distinct, CommaSeparated] | None = Field(
        default=None, min_length=1, max_length=MAX_CANDIDATES
    )
    prior: Prior = "uniform"
    rate: ScalarOrMapping[UpdateRate, Distribution] = 0.5
    forgetting: Share = 0
    shared: bool = False
    likelihood: Annotated[Literal["feedback", "gaussian"], CaseInsensitive] = "feedback"
    leak: ScalarOrMapping[Share, dict[Text, Share]] = 0
    update: Function | None = None


class TurnoverSettings(SettingsModel):
    """The probability that an applicant is replaced, by its decision."""

    accepted: Share = 0
    rejected: Share = 0

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        """Read a single `value` as the probability after either decision."""
        return {"accepted": value, "rejected": value}


class DelayedImpactSettings(SettingsModel):
    """The persistent changes in an accepted applicant's score, in standard deviations."""

    success: float = Field(default=0, ge=-10, le=10)
    failure: float = Field(default=0, ge=-10, le=10)


class AgentSettings(SettingsModel):
    """The applicants' costs, policies and beliefs."""

    moves: Annotated[Literal["feasible", "free"], CaseInsensitive] | None = None
    improvement: Share = 0.5
    carryover: Share = 0
    policy: Policies = "expected"
    cost: CostSettings = CostSettings()
    belief: BeliefSettings = BeliefSettings()
    network: NetworkSettings | None = None
    turnover: TurnoverSettings = TurnoverSettings()
    outcomes: DelayedImpactSettings | None = None

    @property
    def turnover_rates(self) -> tuple[float, float]:
        """The probability of being replaced if accepted, and if rejected."""
        return self.turnover.accepted, self.turnover.rejected

    @property
    def columns(self) -> dict[str, str]:
        """The columns that hold per-agent parameters, each mapped to the key that names it."""
        columns_by_key = {
            "agents.cost.weight": [getattr(self.cost.weight, "column", None)],
            "agents.belief.rate": [getattr(self.belief.rate, "column", None)],
            "agents.belief.prior": getattr(self.belief.prior, "columns", None) or [],
            "agents.policy": [getattr(self.policy, "column", None)],
        }
        return {name: key for key, names in columns_by_key.items() for name in names if name}

    @property
    def user_policy(self) -> Any:
        """The user's function under `policy`, or None."""
        policies = self.policy if isinstance(self.policy, dict) else [self.policy]
        return next(filter(callable, policies), None)

    @model_validator(mode="after")
    def _check_agents(self) -> Self:
        """Reject reversed uniform ranges and incompatible settings."""
        for key, value in (("cost.weight", self.cost.weight), ("belief.rate", self.belief.rate)):
            if (
                isinstance(value, Distribution)
                and value.uniform
                and value.uniform[0] > value.uniform[1]
            ):
                raise InputError("give the lowest value first.", key=f"agents.{key}.uniform")
        check_compatibility("agents", self)
        return self
