"""Static types of a run's record, which is stored as `run.json` and is a plain dict at run time.

A key is `NotRequired` if an older format lacks it, or if only some runs have it. JSON has no NaN or
infinity, so a value typed `float` can be the string "NaN", "Infinity" or "-Infinity".
"""

from typing import Any, NotRequired, TypedDict, final


class EventRecord(TypedDict):
    """A scheduled change of settings, which applies from `round` on."""

    round: int
    mechanism: str | None
    reveal: bool
    cost_factor: float | dict[str, float] | None


class ScenarioRecord(TypedDict):
    """A serialised `Scenario`. The pydantic schema defines the keys within each section."""

    description: str
    seed: int
    rounds: int
    replicates: int
    regimes: list[str]
    population: dict[str, Any]
    decision_maker: dict[str, Any]
    agents: dict[str, Any]
    events: NotRequired[list[EventRecord]]
    trace: NotRequired[dict[str, Any] | None]
    measures: NotRequired[dict[str, str]]
    sweep: NotRequired[dict[str, Any]]
    uncertain: NotRequired[dict[str, Any]]


class ExecutionRecord(TypedDict):
    """The backend, and any cluster worker, that ran one replicate."""

    backend: str
    worker: NotRequired[str]


class GroupRecord(TypedDict):
    """The size of one group, and whether it enters the gaps."""

    agents: int
    distinct: int  # rows behind the agents, in the last replicate
    people: NotRequired[int]
    effective: NotRequired[float]  # effective sample size: the harmonic mean over replicates
    compared: NotRequired[bool]
    unknown: NotRequired[bool]


class TodaySamplesRecord(TypedDict):
    """Today's measures in each replicate or resample, keyed by measure."""

    replicates: dict[str, list[float]]


ClassVerdictRecord = TypedDict(
    "ClassVerdictRecord", {"class": str, "group": str, "ratio": float, "verdict": str}
)


class TodayRecord(TodaySamplesRecord):
    """The measures of the unconstrained rule, without noise and before any agent moves."""

    is_users_rule: bool
    four_fifths: str
    impact_ratio: list[float]  # value, low, high
    ratio_groups: list[str]  # the groups in the impact ratio's numerator and denominator
    dp_gap: float
    measures: dict[str, float]
    groups: dict[str, dict[str, float]]  # keyed by measure, then by group
    # For the user's rule: the protected groups of the classes that the run does not simulate.
    other_classes: NotRequired[list[ClassVerdictRecord]]


class SwitchRecord(TypedDict):
    """The share of each group whose last decision differs from that under the baseline regime."""

    newly_accepted: list[float]
    newly_rejected: list[float]


class ResamplesRecord(TypedDict):
    """The per-replicate entries of a record, for the bootstrap resamples of a fixed split."""

    today: TodaySamplesRecord
    switches: list[dict[str, SwitchRecord]]


class ScorerRecord(TypedDict):
    """A scorer, with the mean and standard deviation of its scores."""

    kind: NotRequired[str]
    inputs: list[str]
    intercept: NotRequired[float]
    weights: NotRequired[dict[str, float | dict[str, float]]]  # a dict for a categorical feature
    mean: float
    sd: float


class MechanismRecord(TypedDict):
    """A mechanism's thresholds by group and, if it was fitted, its measures on training rows."""

    thresholds: dict[str, float]
    scorer: NotRequired[ScorerRecord]
    tolerance: NotRequired[float]
    relaxed: NotRequired[bool]
    training_gap: NotRequired[float]
    training_accuracy: NotRequired[float]
    training_acceptance: NotRequired[float]


class SearchRecord(TypedDict):
    """The share of `exact` frontiers, and the utility lost on a sample of the inexact ones."""

    exact: float
    sampled: NotRequired[int]
    mean: NotRequired[float]
    most: NotRequired[float]


class InferenceRecord(TypedDict):
    """How well a constrained scorer's difference from the base scorer predicts the group."""

    group_auc: float
    leans_more_on: list[str]


class FitRecord(ScorerRecord):
    """One replicate's full or blinded scorer, with its action model and mechanisms."""

    replicate: int
    scorer: str  # "full" or "blinded"
    is_substitute: NotRequired[bool]
    proxies: dict[str, float]
    acceptance: NotRequired[float | None]
    moves: NotRequired[str]  # "free" or "feasible"
    kappa: NotRequired[float]
    reach_in_sd: NotRequired[dict[str, float]]
    move_per_sd: NotRequired[dict[str, float]]
    mechanisms: dict[str, MechanismRecord]
    search: NotRequired[SearchRecord]
    inference: NotRequired[dict[str, InferenceRecord]]


@final
class SuccessfulRefitRecord(FitRecord):
    """A fit from retraining, which applies from `round` on."""

    regime: str
    round: int


@final
class FailedRefitRecord(TypedDict):
    """A retraining that raised the error `failed`, so that the previous rule stayed in force."""

    replicate: int
    regime: str
    round: int
    failed: str


type RefitRecord = SuccessfulRefitRecord | FailedRefitRecord


class FeatureChangeRecord(TypedDict):
    """The share of a group that changed a feature, with the quartiles or mode of the changes."""

    regime: str
    group: str
    feature: str  # "" stands for any feature
    share: float
    low: NotRequired[float]
    median: NotRequired[float]
    high: NotRequired[float]
    commonest: NotRequired[str]


class NetworkRecord(TypedDict):
    """The edge counts and mean degrees of a user's network, before and after the split."""

    edges: float
    kept: float
    heard_in_table: float
    heard: float


class FailureRecord(TypedDict):
    """A cell of a sweep that raised an error."""

    values: dict[str, Any]
    message: str
    bad_input: bool


class ModelRecord(TypedDict, total=False):
    """The identity of a user's model. An unfitted estimator has only `versions`."""

    file_sha256: str
    scores_sha256: str  # of its scores on the table, in single precision
    # Only in an audit, whose own `data_sha256` also covers the scores: that of the table alone.
    data_sha256: str
    versions: dict[str, str]  # of the libraries that the model uses


class DifferenceRecord(TypedDict):
    """One number that differs between a repeated result and its original."""

    table: str
    row: dict[str, Any]  # by key column
    column: str
    original: float
    repeated: float


class RepetitionRecord(TypedDict):
    """The comparison of a repeated run or audit with its original."""

    original_date: str | None
    overrides: list[str]  # the keys that were given for the repetition
    unchanged: list[str]
    changes: list[str]
    is_same: bool  # whether every number in the original's tables was reproduced
    numbers: dict[str, int]  # how many are "compared", "different" and "missing"
    largest_differences: list[DifferenceRecord]


class ConditionalEntries(TypedDict):
    """The entries of a record that are written only under certain settings."""

    model: NotRequired[str]  # the name of the user's subclass of the model
    resamples: NotRequired[ResamplesRecord]
    cost_weight: NotRequired[float]
    network: NotRequired[NetworkRecord]
    edges_sha256: NotRequired[str]


class BaseRecord(ConditionalEntries):
    """The entries that describe one scenario. A sweep has the `NotRequired` ones in its cells."""

    scenario: ScenarioRecord
    data_sha256: NotRequired[str | None]
    models: NotRequired[dict[str, ModelRecord]]  # by scenario key
    backend: NotRequired[str]
    ran_on: NotRequired[list[ExecutionRecord]]
    groups: NotRequired[dict[str, GroupRecord]]
    protected: NotRequired[str]
    reference: NotRequired[str]
    sampling: NotRequired[str]
    today: NotRequired[TodayRecord]
    same_as: NotRequired[dict[str, str]]
    unused_settings: NotRequired[list[str]]
    fits: NotRequired[list[FitRecord]]
    refits: NotRequired[list[RefitRecord]]
    limits: NotRequired[dict[str, dict[str, Any]]]  # keyed by feature, as in `population.mutable`
    moves: NotRequired[list[FeatureChangeRecord]]
    switches: NotRequired[list[dict[str, SwitchRecord]]]  # by replicate, then keyed by regime
    notes: list[str]
    warnings: NotRequired[list[str]]


class CellRecord(BaseRecord):
    """The record of one finished cell of a sweep, with the `values` of its swept keys."""

    values: dict[str, Any]


class RunRecord(BaseRecord):
    """The content of `run.json`. Only a sweep has `swept`, `cells` and `failures`."""

    format_version: int
    date: NotRequired[str]
    repetition: NotRequired[RepetitionRecord]
    versions: dict[str, str]
    swept: NotRequired[dict[str, list[Any]]]
    cells: NotRequired[list[CellRecord]]
    failures: NotRequired[list[FailureRecord]]
