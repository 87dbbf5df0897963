"""Types of the study records, which are stored as ``study.json``.

At run time these are plain dicts. A file holds the keys of `StudyMetadata`, followed by those of
one kind of study.
"""

from typing import Any, NotRequired, TypedDict

from fairveil.reporting.standings import Standing
from fairveil.simulation.results.record import FailureRecord, TodayRecord

FORMAT_VERSION = 1


class StudyMetadata(TypedDict):
    """The versions, and the list of the study's other files."""

    format_version: int
    versions: dict[str, str]
    tables: dict[str, list[str]]  # the text columns of each CSV file, by its stem
    texts: list[str]  # the names of the text files


class StudyRecord(TypedDict):
    """The keys that all kinds of study share."""

    settings: dict[str, Any]  # the scenario; for `reproduce`, the scenarios by data set
    model: NotRequired[str]  # the name of the user's subclass of `StrategicModel`


class DesignRecord(StudyRecord):
    """The record of `design`. Older records lack the `NotRequired` keys."""

    gap: str
    objective: str
    limit: float | None  # as the user gave it
    bound: float  # the limit that was applied
    winner: str
    rival: NotRequired[str]  # the runner-up if "everything" won, and otherwise "everything"
    today: NotRequired[TodayRecord]
    standings: NotRequired[dict[str, Standing]]  # against "everything", by option
    measurable: NotRequired[bool]
    behind_the_veil: str  # the best option for the worst-off group
    points: NotRequired[int | None]
    not_tried: dict[str, str]  # the error message of each option that could not be run
    notes: NotRequired[list[str]]
    warnings: NotRequired[list[str]]


class ExplorationRecord(StudyRecord):
    """The record of `explore`. Older records lack the `NotRequired` keys."""

    data_sha256: str | None
    today: NotRequired[TodayRecord]
    ranges: dict[str, dict[str, Any]]  # by scenario key
    fixed: list[str]  # the keys with a default range that the scenario fixes
    points: int  # the number that finished
    replicates: int  # at each point
    gap: str
    objective: str
    failures: list[FailureRecord]
    notes: list[str]
    warnings: NotRequired[list[str]]


class ClaimsRecord(StudyRecord):
    """The record of `judge_claims`."""

    data_sha256: str | None


class ReproductionRecord(StudyRecord):
    """The record of `reproduce`."""

    skipped: list[str]  # one message for each data set that was unavailable
