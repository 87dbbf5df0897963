"""The audit's verdict on whether a method without the group is less discriminatory."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import pandas as pd

from fairveil.auditing.results import AuditResults
from fairveil.auditing.safeguards import (
    ACCURACY,
    PROFIT,
    ClassHarm,
    compute_allowance,
    find_class_harms,
    is_same_rate,
)
from fairveil.mechanisms.metrics.intervals import get_simultaneous_factor
from fairveil.mechanisms.metrics.verdicts import MATERIAL_ACCURACY, MATERIAL_GAP, Effect, Verdict

# From the baseline's selection rate, in addition to the share of two rows.


class Outcome(StrEnum):
    """The three answers to whether there is a less discriminatory alternative."""

    FOUND = "found"
    RULED_OUT = "ruled out"
    INCONCLUSIVE = Verdict.INCONCLUSIVE.value


class Candidate(NamedTuple):
    """A method without the group, with its paired differences from the baseline."""

    method: str
    gap_change: Effect  # Its interval is simultaneous over all candidates.
    objective_change: Effect | None  # in accuracy or profit; None if the labels cannot show it
    has_same_rate: bool
    allowance: float = MATERIAL_ACCURACY  # the largest acceptable loss in the objective
    class_harms: Sequence[ClassHarm] = ()

    @property
    def narrows_gap(self) -> bool:
        """Whether it clearly and materially narrows the gap."""
        return self.gap_change.judge(MATERIAL_GAP) is Verdict.LOWER

    @property
    def is_worse(self) -> bool:
        """Whether it clearly widens the gap, harms a class or costs more than the allowance."""
        change = self.objective_change
        return (
            self.gap_change.judge(MATERIAL_GAP) is Verdict.HIGHER
            or bool(self.class_harms)
            or (change is not None and change.judge(self.allowance) is Verdict.LOWER)
        )

    @property
    def outcome(self) -> Outcome:
        """The verdict on this candidate alone."""
        if not self.has_same_rate:
            return Outcome.INCONCLUSIVE
        if self.gap_change.compare_with(-MATERIAL_GAP) > 0 or self.class_harms:
            return Outcome.RULED_OUT
        if self.objective_change is None:
            return Outcome.INCONCLUSIVE
        if self.objective_change.compare_with(-self.allowance) < 0:
            return Outcome.RULED_OUT
        return Outcome.FOUND if self.narrows_gap else Outcome.INCONCLUSIVE


class Harm(NamedTuple):
    """A clear fall in one group's rate under a method."""

    group: str
    before: float
    after: float


def get_objective(results: AuditResults) -> str:
    """Return the metric in which an alternative's cost is measured."""
    return PROFIT if results.record["settings"].get("economics") else ACCURACY


def list_candidates(results: AuditResults) -> list[Candidate]:
    """Return the methods that never use the group, in ascending order of their gap change."""
    results = results.get_paired_results()
    if not (gap_changes := _get_gap_changes(results)):
        return []
    # Methods that make the same decisions are one candidate.
    factor = get_simultaneous_factor(len(set(gap_changes.values())))
    objective = get_objective(results)
    has_objective = bool(results.filter_available_metrics([f"{objective}_change"]))
    allowance = compute_allowance(objective, results.estimate("baseline", objective).value)
    candidates = [
        Candidate(
            method,
            change.widen(factor),
            results.estimate(method, f"{objective}_change") if has_objective else None,
            has_comparable_rate(results, method),
            allowance,
            find_class_harms(results.classes, method),
        )
        for method, change in gap_changes.items()
    ]
    return sorted(
        candidates, key=lambda entry: (entry.gap_change.value, entry.method != "alternative")
    )


def has_comparable_rate(results: AuditResults, method: str) -> bool:
    """Return whether `method` accepts as many as the baseline, if it was fitted to do so."""
    results, record = results.get_paired_results(), results.record
    if record["volume"]["from"] in ("asked", "free"):
        return True
    rate, baseline_rate = (
        results.estimate(name, "acceptance").value for name in (method, "baseline")
    )
    return is_same_rate(rate, baseline_rate, record["rows"]["measured"])


def _get_gap_changes(results: AuditResults) -> dict[str, Effect]:
    """Return each candidate's change in the constraint's gap."""
    record, gap = results.record, results.relevant_gaps[-1]
    if "alternative" in record and (baseline := record["alternative"].get("baseline")):
        # Format 1 has no paired differences, so the two separate intervals bound this one.
        value, low, high = map(float, baseline[gap])
        after = results.estimate("alternative", gap)
        return {"alternative": Effect(after.value - value, after.low - high, after.high - low)}
    rows = results.metrics[results.metrics["metric"] == f"{gap}_change"]
    return {
        method: results.estimate(method, f"{gap}_change")
        for method in rows["method"]
        if not record["methods"][method]["uses_group"]
    }


def judge_candidates(candidates: list[Candidate]) -> Outcome:
    """Return `FOUND` if any candidate is better, and `RULED_OUT` only if every one is."""
    outcomes = {candidate.outcome for candidate in candidates}
    if Outcome.FOUND in outcomes:
        return Outcome.FOUND
    return Outcome.RULED_OUT if outcomes == {Outcome.RULED_OUT} else Outcome.INCONCLUSIVE


def get_group_changes(results: AuditResults, method: str, rate: str) -> dict[str, Effect]:
    """Return each known group's change in `rate` under `method`, with simultaneous intervals."""
    table = results.get_group_metrics(method)
    changes: pd.DataFrame = table[table.index.get_level_values("metric") == f"{rate}_change"]
    changes = changes.droplevel("metric").drop(
        results.get_sample_record().get("unknown_groups", []), errors="ignore"
    )
    factor = get_simultaneous_factor(max(len(changes), 1))
    return {group: Effect(*estimate).widen(factor) for group, *estimate in changes.itertuples()}


def find_harms(results: AuditResults, method: str, rate: str = "acceptance") -> Iterator[Harm]:
    """Yield the groups whose `rate` clearly falls under `method`, from the largest fall."""
    changes, values = (
        get_group_changes(results, method, rate),
        results.get_group_metrics(method)["value"],
    )
    for group in sorted(changes, key=lambda name: changes[name].value):
        if changes[group].judge(MATERIAL_GAP) is Verdict.LOWER:
            yield Harm(group, values[group, rate] - changes[group].value, values[group, rate])
