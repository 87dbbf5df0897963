"""The root model of a scenario. `docs/scenarios.md` describes every key."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fairveil.agents.engine.layout import MIN_NOISE
from fairveil.mechanisms.errors import InputError, format_list, suggest_choice
from fairveil.mechanisms.thresholds.constraints import CONSTRAINTS, NONE
from fairveil.mechanisms.thresholds.randomised import LINEAR_CONSTRAINTS
from fairveil.scenarios.regimes import REGIMES
from fairveil.scenarios.schema.agents import AgentSettings, CostFactor, PriorSettings
from fairveil.scenarios.schema.compatibility import check_compatibility
from fairveil.scenarios.schema.decision_maker import (
    DEFAULT_NOISE,
    DecisionMakerSettings,
    ObjectiveSettings,
)
from fairveil.scenarios.schema.fields import (
    CaseInsensitive,
    CommaSeparated,
    Distinct,
    Function,
    Integer,
    MechanismName,
    ScalarOrMapping,
    SettingsModel,
    Text,
    UserDefinedName,
)
from fairveil.scenarios.schema.population import PopulationSettings
from fairveil.scenarios.schema.uncertainty import ParameterRange

RegimeName: Any = Literal[*REGIMES]
DEFAULT_CANDIDATES: tuple[str, ...] = (NONE, "dp", "eo", "pp")
MAX_SWEEP_CELLS = 20_000
UNSWEEPABLE_KEYS = ("sweep", "uncertain", "trace", "measures", "description", "population.data")


class Event(SettingsModel):
    """A change that applies from the start of one round onwards."""

    round: Integer = Field(ge=1)
    mechanism: MechanismName | None = None
    reveal: bool = False
    cost_factor: ScalarOrMapping[CostFactor, dict[Text, CostFactor]] | None = None

    @model_validator(mode="after")
    def _check_has_effect(self) -> Self:
        """Require at least one change."""
        if not (self.mechanism or self.reveal or self.cost_factor):
            raise InputError(
                "give each a 'mechanism', 'reveal: true' or a 'cost_factor'.", key="events"
            )
        return self


def _parse_traced_count(agents: Any) -> Any:
    """Convert "all" to None, and leave any other value of `agents` as it is."""
    return None if str(agents).lower() == "all" else agents


class TraceSettings(SettingsModel):
    """The agents whose trajectories are recorded."""

    agents: Annotated[
        Annotated[Integer, Field(ge=1)] | None, BeforeValidator(_parse_traced_count)
    ] = None
    features: bool = False


def _parse_sweep_values(value: Any) -> Any:
    """Convert an array or a comma-separated string to a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.split(",") if isinstance(value, str) else value


class Scenario(SettingsModel):
    """A validated, immutable description of what to simulate.

    Create one with :func:`load_scenario`, which also makes a modified copy. The attributes are the
    top-level keys of a scenario file, and each section has its own keys as attributes.

    Attributes
    ----------
    description : str
        Text that the report shows.
    seed : int
        The seed of every split and random draw.
    rounds : int
        The number of rounds after round 0.
    replicates : int or None
        The number of repetitions, each with its own draws. None selects a default for the data.
    regimes : tuple of str or None
        The disclosure regimes to compare. None selects all that apply.
    population : PopulationSettings
        The data, the roles of their columns, and the features that applicants can change.
    decision_maker : DecisionMakerSettings
        The scorer, the fairness mechanism, and how they are fitted.
    agents : AgentSettings
        The applicants' costs, policies and beliefs.
    events : tuple of Event
        Changes that apply from a given round.
    trace : TraceSettings or None
        The agents whose trajectories are recorded.
    measures : dict of str to callable
        Additional measures, by column name.
    sweep : dict of str to tuple
        The values of each dotted key. A run simulates every combination.
    uncertain : dict of str to ParameterRange
        The range of each dotted key that :func:`explore` varies.

    Examples
    --------
    >>> import fairveil
    >>> scenario = fairveil.load_scenario("german", rounds=10)
    >>> scenario.rounds, scenario.decision_maker.mechanism, scenario.candidates
    (10, 'dp', ('none', 'dp', 'eo', 'pp'))
    """

    description: Text = ""
    seed: Integer = Field(default=0, ge=0)
    rounds: Integer = Field(default=40, ge=1, le=100_000)
    replicates: Integer | None = Field(default=None, ge=1, le=10_000)
    regimes: (
        Annotated[tuple[Annotated[RegimeName, CaseInsensitive], ...], Distinct, CommaSeparated]
        | None
    ) = Field(default=None, min_length=1)
    population: PopulationSettings
    decision_maker: DecisionMakerSettings = DecisionMakerSettings()
    agents: AgentSettings = AgentSettings()
    events: tuple[Event, ...] = Field(default=(), max_length=1000)
    trace: TraceSettings | None = None
    measures: dict[UserDefinedName, Function] = Field(default_factory=dict)
    sweep: dict[
        str, Annotated[tuple[Any, ...], BeforeValidator(_parse_sweep_values), Field(min_length=1)]
    ] = Field(default_factory=dict)
    uncertain: dict[str, ParameterRange] = Field(default_factory=dict, max_length=64)

    @property
    def true_mechanisms(self) -> tuple[str, ...]:
        """The mechanisms that the decision-maker applies, in the order of their first rounds."""
        event_mechanisms = [
            event.mechanism for event in sorted(self.events, key=lambda event: event.round)
        ]
        return tuple(
            dict.fromkeys(filter(None, [self.decision_maker.mechanism, *event_mechanisms]))
        )

    @property
    def candidates(self) -> tuple[str, ...]:
        """The mechanisms that applicants can believe in, in the order of their beliefs."""
        decision_maker, defaults = self.decision_maker, DEFAULT_CANDIDATES
        if decision_maker.has_mechanism_scorers:
            defaults = (NONE, *(decision_maker.scorers or LINEAR_CONSTRAINTS))
        return self.agents.belief.candidates or tuple(
            dict.fromkeys([*defaults, *self.true_mechanisms])
        )

    @property
    def score_column(self) -> str | None:
        """The column that gives the scores. Beside a fitted model, `score` only checks it."""
        return None if self.decision_maker.learner is None else self.population.score

    @property
    def audit_options(self) -> dict[str, Any]:
        """The options for auditing this scenario: its table, seed, scorer, costs and threshold."""
        decision_maker = self.decision_maker
        options = self.population.table_settings | {
            key: getattr(decision_maker, key) for key in ObjectiveSettings.model_fields
        }
        options |= {"acceptance": decision_maker.selection_rate, "seed": self.seed}
        if decision_maker.learner is not None and not self.score_column:
            options["use_sensitive"] = decision_maker.uses_sensitive_features
        threshold, population = decision_maker.thresholds.get(NONE), self.population
        options |= {} if self.score_column else {"score_kind": None}
        if not (isinstance(threshold, float) and math.isfinite(threshold)):
            return options
        if self.score_column or population.score_kind == "probability":
            return options | {"threshold": threshold}
        # An audit takes a model's threshold as a probability.
        return options | (
            {"threshold": (1 + math.tanh(threshold / 2)) / 2}
            if decision_maker.has_probabilities
            else {}
        )

    def get_audit_constraint(self, requested: str | None = None) -> dict[str, Any]:
        """Return the ``constraint`` and ``tolerance`` options of an audit of this scenario.

        Parameters
        ----------
        requested : str, optional
            The constraint. The default is the true mechanism's, or else ``"dp"``.

        Returns
        -------
        dict
            The constraint's name, and its tolerance in this scenario or None.
        """
        decision_maker = self.decision_maker
        is_auditable = (
            decision_maker.true_mechanism.constraint_name in CONSTRAINTS
            and decision_maker.true_mechanism.constraint_name != NONE
        )
        name = (
            (requested or (decision_maker.true_mechanism.constraint_name if is_auditable else "dp"))
            .strip()
            .lower()
        )
        mechanism = (
            decision_maker.mechanism
            if name == decision_maker.true_mechanism.constraint_name
            else name
        )
        return {
            "constraint": name,
            "tolerance": decision_maker.get_mechanism(mechanism).requested_tolerance,
        }

    @model_validator(mode="before")
    @classmethod
    def _set_noise_for_likelihood(cls, settings: Any) -> Any:
        """Keep the default noise beside `thresholds` if a Gaussian likelihood needs its width."""
        match settings:
            case {
                "agents": {"belief": {"likelihood": str(likelihood)}},
                "decision_maker": {"thresholds": _} as section,
            } if likelihood.strip().lower() == "gaussian" and section.get("noise") is None:
                return {**settings, "decision_maker": {**section, "noise": DEFAULT_NOISE}}
        return settings

    @model_validator(mode="after")
    def _check_mechanisms(self) -> Self:
        """Reject undefined mechanism names, then incompatible settings across sections."""
        decision_maker = self.decision_maker
        defined_names = [
            *decision_maker.fitted_mechanisms,
            *decision_maker.thresholds,
            *decision_maker.scorers,
        ]
        used_names = [
            *decision_maker.available_constraints,
            *decision_maker.scorers,
            *self.candidates,
            *self.true_mechanisms,
        ]
        tolerance_names = (
            decision_maker.tolerance if isinstance(decision_maker.tolerance, Mapping) else ()
        )
        for key, names, choices in (
            ("decision_maker.mechanism", [decision_maker.mechanism], defined_names),
            ("events", self.true_mechanisms, defined_names),
            ("agents.belief.candidates", self.candidates, defined_names),
            ("decision_maker.thresholds", decision_maker.thresholds, used_names),
            (
                "decision_maker.tolerance",
                tolerance_names,
                list(decision_maker.available_constraints)[1:],
            ),
        ):
            for name in names:
                if name not in choices and not (
                    choices is defined_names and decision_maker.get_mechanism(name).constraint
                ):
                    raise InputError(
                        f"{name!r} is not a mechanism in use.",
                        key=key,
                        hint=suggest_choice(name, choices),
                    )
        check_compatibility("scenario", self)
        return self

    @model_validator(mode="after")
    def _check_noise_and_prior(self) -> Self:
        """Require a noise that the kernel can resolve, and a prior weight for each candidate."""
        belief, noise = self.agents.belief, self.decision_maker.noise
        if 0 < noise < MIN_NOISE:
            raise InputError(f"give 0, or at least {MIN_NOISE:g}.", key="decision_maker.noise")
        if isinstance(prior := belief.prior, str):
            return self
        if isinstance(prior, PriorSettings):
            if len(prior.dirichlet or prior.columns or ()) == len(self.candidates):
                return self
            prior = ()
        names = set(prior) if isinstance(prior, dict) else set(self.candidates)
        weights = list(prior.values() if isinstance(prior, dict) else prior)
        if names != set(self.candidates) or len(weights) != len(names) or not sum(weights):
            raise InputError(
                f"give one weight for each of {format_list(self.candidates, 16)}, not all zero.",
                key="agents.belief.prior",
            )
        return self

    @model_validator(mode="after")
    def _check_sweep(self) -> Self:
        """Reject a sweep with too many cells, or over a key that cannot vary."""
        if (cell_count := math.prod(map(len, self.sweep.values()))) > MAX_SWEEP_CELLS:
            raise InputError(
                f"it has {cell_count:,} cells, and the limit is {MAX_SWEEP_CELLS:,}.", key="sweep"
            )
        for key in self.sweep:
            if any(f"{key}.".startswith(f"{prefix}.") for prefix in UNSWEEPABLE_KEYS):
                raise InputError(f"{key!r} cannot be swept.", key="sweep")
        return self
