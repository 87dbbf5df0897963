"""Types of the audit record, which is stored as ``audit.json``.

At run time these are plain dicts. JSON has no infinity or NaN, so a value that is annotated as a
float can be the string ``"Infinity"``, ``"-Infinity"`` or ``"NaN"``.
"""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from fairveil.simulation.results.record import ModelRecord, RepetitionRecord

FORMAT_VERSION = 3

Records = list[dict[str, Any]]  # the rows of a table that `AuditResults.table` returns


class RowCounts(TypedDict):
    """The number of rows in the table, and the number on which the methods were measured."""

    all: int
    measured: int


class SampleRecord(TypedDict):
    """The rows on which a method was measured."""

    rows: int
    small_groups: list[str]
    unknown_groups: NotRequired[list[str]]  # absent from older records
    # For "accepted" and "rejected": [labelled rows, all rows]. Absent if every row has a label.
    labelled: NotRequired[dict[str, list[int]]]


class MethodRecord(TypedDict):
    """A method's rule by group. Recorded decisions have neither `thresholds` nor `steps`."""

    uses_group: bool
    thresholds: NotRequired[dict[str, float]]
    steps: NotRequired[dict[str, list[Any]]]  # (threshold, probability increment) pairs


# `share` is None if each method has its own rate. `from` names the source of the rate: "asked",
# "baseline", "favourable rate" or "free".
SelectionRateRecord = TypedDict("SelectionRateRecord", {"share": float | None, "from": str})


class DeploymentRecord(TypedDict, total=False):
    """What a lender needs beside the alternative's model file. Formats 1 and 2 lack these keys."""

    cutoff: float  # on the probability of the favourable label
    inputs: list[str]
    categorical: list[str]
    monotone: dict[str, str]
    derived: dict[str, str]
    decline_if: list[str]
    files: list[str]


class AlternativeRecord(DeploymentRecord):
    """The model specification of the method ``alternative``."""

    scorer: str
    left_out: list[str]
    tolerance: float | None
    baseline: NotRequired[dict[str, list[float]]]  # format 1 only: [value, low, high] by metric


class HeldOutBaseline(TypedDict):
    """The baseline's rows of each table, measured on the held-out rows, as lists by column."""

    metrics: dict[str, list[Any]]
    groups: dict[str, list[Any]]
    classes: NotRequired[dict[str, list[Any]]]  # from format 3


class InferenceRecord(TypedDict):
    """How well a constrained scorer's difference from ``blind`` predicts the group."""

    group_auc: float
    leans_more_on: list[str]


class GroupCurves(TypedDict):
    """One group's rates at each threshold of the landscape."""

    accuracy: list[float]
    acceptance: list[float]
    size: float


class LandscapeRecord(TypedDict):
    """The rates of the protected and the reference group over a grid of thresholds."""

    thresholds: list[float]
    protected: GroupCurves
    reference: GroupCurves


class HistogramRecord(TypedDict):
    """The bootstrap distribution of one metric: bin centres, and relative frequencies by method."""

    middles: list[float]
    shares: dict[str, list[float]]


class MitigationRecord(TypedDict, total=False):
    """The keys that exist only if mitigations were fitted. Older records lack some of them."""

    loss: Records
    tolerance: float
    feature_frontier: Records
    penalty_frontier: Records
    alternative: AlternativeRecord
    methods: dict[str, MethodRecord]
    volume: SelectionRateRecord
    frontier: Records
    landscape: LandscapeRecord
    coefficients: Records
    inference: dict[str, InferenceRecord]
    proxies: Records
    predictability: dict[str, dict[str, float]]  # AUC by method, for "linear" and "trees"
    sensitivity: Records
    folds: Records
    held_out_baseline: HeldOutBaseline | None


class AuditRecord(MitigationRecord):
    """The contents of ``audit.json``."""

    format_version: int
    date: NotRequired[str]
    models: NotRequired[dict[str, ModelRecord]]  # under "scorer", if the user gave a model
    repetition: NotRequired[RepetitionRecord]
    settings: dict[str, Any]  # `AuditSettings.model_dump()` of the release that wrote the record
    data_sha256: str
    versions: dict[str, str]
    protected: str
    reference: str
    rows: RowCounts
    measured: NotRequired[dict[str, SampleRecord]]  # "baseline", "methods"; not in older records
    tables: NotRequired[list[str]]  # the fields of `AuditResults` that have a file; from format 3
    group_class: NotRequired[str | None]  # the class that has the groups and their reference
    has_log_odds: NotRequired[bool]  # whether the baseline's internal scores are log-odds
    calibration: dict[str, Mapping[str, list[float]]]  # the baseline's curve by group
    bootstrap: dict[str, HistogramRecord]  # by metric
    notes: list[str]
    warnings: NotRequired[list[str]]  # absent from older records
