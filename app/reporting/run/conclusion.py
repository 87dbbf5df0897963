"""The conclusion of a run: what the constraint does, and whether to publish it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.metrics.verdicts import MATERIAL_GAP, Effect
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.reporting.charts import (
    REGIME_STYLES,
    TEXT_COLOUR,
    Panel,
    build_error_bars,
    build_figure,
    build_scatter_trace,
    escape_text,
)
from fairveil.reporting.criteria import LENDER_MEASURES, Criterion
from fairveil.reporting.document import Chart, Paragraph
from fairveil.reporting.effects import describe_effects
from fairveil.reporting.formatting import format_count
from fairveil.reporting.header import format_group_name, is_fitted_by_fairveil
from fairveil.reporting.run.summary import (
    LABELS,
    format_inline_label,
    format_subject,
    get_mechanism_gap,
    select_regime_pairs,
)
from fairveil.reporting.standings import (
    WITHHOLDING_REGIMES,
    Standing,
    combine_standings,
    judge_standing,
)
from fairveil.reporting.today import describe_today
from fairveil.scenarios.regimes import REGIMES, TODAY, find_baseline
from fairveil.simulation.results.record import RunRecord
from fairveil.simulation.results.results import Results
from fairveil.simulation.results.sampling import Sampling

REGIME_PHRASES = {
    "unconstrained": "Having no constraint",
    "public": "Publishing it",
    "private": "Hiding it (private)",
    "pfa": "Naming only candidates (pfa)",
    "rawlsian": "Blinding the model (rawlsian)",
}
UNCONSTRAINED_SUBJECT = "the same rule once applicants adapt (unconstrained)"
HEADLINES = {
    Standing.BETTER: "Holding the constraint back does better than publishing it, under {}.",
    Standing.TRADE_OFF: "Whether to publish the constraint is a trade-off between the gap and "
    "welfare, under {}.",
    Standing.POSSIBLE_TRADE_OFF: "Whether to publish the constraint matters, and may be a "
    "trade-off between the gap and welfare, under {}.",
    Standing.WORSE: "Publishing the constraint does better than {}.",
    Standing.INCONCLUSIVE: "This run cannot tell whether publishing the constraint matters.",
    Standing.NEGLIGIBLE: "Whether you publish the constraint hardly matters here.",
    Standing.SAME: "Whether you publish the constraint cannot matter here.",
}
INTERVAL_SOURCES = {
    Sampling.FRESH: "fresh samples",
    Sampling.RANDOM_SPLITS: "splits",
    Sampling.ROTATED_SPLITS: "splits",
    Sampling.BOOTSTRAP: "resamples",
    Sampling.FIXED: "resamples",
}


def describe_no_movement(costs: pd.Series, record: Mapping[str, Any]) -> list[Paragraph]:
    """Return the headline for `costs` that are 0 in every regime and round, or else nothing.

    If `record` names a subclass of the model, disclosure can matter even though nobody moves.
    """
    text = (
        "Nobody moves here, so what applicants are told cannot matter. List what they can change "
        "under population.mutable, or check its limits and the costs."
    )
    return [Paragraph(text, strong=True)] * (not costs.any() and "model" not in record)


def describe_protected_advantage(record: RunRecord, regime: str, location: str = "") -> str:
    """Return the warning for a DP gap under `regime` that favours the protected group.

    `location` is a clause that names the cells of a sweep to which it applies.
    """
    protected, reference = (
        format_group_name(record["scenario"]["population"], group)
        for group in (record["protected"], record["reference"])
    )
    return (
        f"Under {regime}, {protected} is accepted more often than {reference}{location}. "
        f"So a smaller gap can mean a lower rate for {protected}."
    )


def get_gap(results: Results) -> str:
    """Return the gap by which a run, or one cell of a sweep, is judged."""
    return get_mechanism_gap(results.record["scenario"]["decision_maker"]["mechanism"])


def judge_withholding(
    results: Results, gap: str, objective: str = "welfare"
) -> dict[str, Standing]:
    """Return the standing of each of `WITHHOLDING_REGIMES` against `public`, if both were run."""
    criteria = [
        Criterion.from_measure(key, results.record.get("today")) for key in (gap, objective)
    ]
    return {
        name: judge_standing(
            results.compare_regimes(name, "public", gap),
            results.compare_regimes(name, "public", objective),
            criteria,
        )
        for name in WITHHOLDING_REGIMES
        if {name, "public"} <= set(results.regimes)
    }


def has_constraint(results: Results) -> bool:
    """Return whether any mechanism other than `none` ever applies."""
    scenario = results.record["scenario"]
    mechanisms = [event["mechanism"] for event in scenario.get("events", ())]
    mechanisms.append(scenario["decision_maker"]["mechanism"])
    return any(mechanism not in (NONE, None) for mechanism in mechanisms)


def is_protected_favoured(results: Results, regime: str) -> bool:
    """Return whether the DP gap under `regime` is material and favours the protected group."""
    signed_gap = results.estimate_effect(lambda sample: sample.get_means(regime, "dp_signed"))
    return get_gap(results) == "dp_gap" and signed_gap.get_sign(MATERIAL_GAP) > 0


class RunConclusion:
    """A comparison of a run's regimes by their means over the rounds, in `gap` and in welfare."""

    def __init__(self, results: Results) -> None:
        self._results, self._scenario = results, results.record["scenario"]
        self.gap, self._pairs = get_gap(results), select_regime_pairs(results.regimes)
        self._labels = {self.gap: f"the {format_inline_label(self.gap)}", "welfare": "welfare"}

    def build_paragraphs(self, groups: Sequence[str] = ()) -> Iterator[Paragraph]:
        """Yield today's verdict, the headline, and the effect of each regime.

        The constraint's effect is stated for each of `groups`: by default, the protected group.
        """
        results, regimes = self._results, self._results.regimes
        yield from describe_today(results.record.get("today"), self._scenario["population"])
        standings = judge_withholding(results, self.gap)
        yield from describe_no_movement(
            results.rounds["cost"], results.record
        ) or self._create_headline(standings)
        yield from map(Paragraph, self._describe_same_regimes())
        pairs = [pair for pair in self._pairs if not results.is_equivalent(*pair)]
        for regime, baseline in sorted(pairs, key=lambda pair: pair[0] not in standings):
            if baseline == "public" or (regime not in standings and regime != "public"):
                baseline_clause = "" if regime in standings else f", against {baseline},"
                yield Paragraph(
                    f"{REGIME_PHRASES[regime]}{baseline_clause} "
                    f"{self._describe_effects(regime, baseline)}."
                    + " That includes a change of model."
                    * self._has_substitute_model(regime)
                )
        if standings and is_protected_favoured(results, "public"):
            yield Paragraph(describe_protected_advantage(results.record, "public"))
        if ("public", "unconstrained") in pairs:
            yield Paragraph(
                self._describe_constraint_effects(groups or [results.record["protected"]])
            )
        if "today" in results.record and not results.is_equivalent(find_baseline(regimes), TODAY):
            yield Paragraph(self._describe_change_from_today(find_baseline(regimes)))
        if not self._pairs:
            means = results.summary("mean").iloc[0]
            clauses = [
                f"{format_inline_label(name)} is {_format_share(means[name])}"
                for name in (self.gap, "welfare", "acceptance")
            ]
            yield Paragraph(f"Under {regimes[0]}, the {join_with_and(clauses)}.")

    def describe_uncertainty(self) -> Paragraph:
        """Return a paragraph on what the intervals cover, or on why there are none."""
        replicate_count = self._scenario["replicates"]
        rounds = format_count(self._scenario["rounds"], "round")
        if self._results.has_intervals:
            basis = (
                f"That is at 95% for another sample of people, from {replicate_count:,} "
                f"{INTERVAL_SOURCES[self._results.sampling]} of {rounds}. It leaves out"
            )
        else:
            source = "one replicate" if replicate_count == 1 else "a fixed split without resamples"
            basis = f"These are means over {rounds} of {source}, with no interval. They rest on"
        return Paragraph(
            f"{basis} the assumptions, such as costs: `fairveil explore` varies them.", minor=True
        )

    def build_charts(self) -> list[Chart]:
        """Return the chart of paired differences in a list, which is empty for one regime."""
        panels = []
        for measure, better_direction in (
            ((self.gap, "lower"), ("welfare", "higher")) if self._pairs else ()
        ):
            traces = []
            for regime, baseline in self._pairs:
                effect = self._results.compare_regimes(regime, baseline, measure)
                value, low, high = 100 * np.array(effect)[:, None]
                marker = build_scatter_trace(
                    "", value, [escape_text(f"{regime} − {baseline}")], REGIME_STYLES[regime][0]
                )
                traces.append(marker | {"error_x": build_error_bars(value, low, high)})
            x_axis = {"zeroline": True, "zerolinecolor": TEXT_COLOUR, "rangemode": "tozero"}
            title = f"{LABELS[measure]}: {better_direction} is better"
            panels.append(
                Panel("Difference, in points", "", traces, title, x_axis, {"autorange": "reversed"})
            )
        caption = (
            "Each regime less another, with 95% intervals. One that crosses 0 shows no direction."
        )
        return [Chart(build_figure(panels, height=220), caption)] if panels else []

    def _create_headline(self, standings: dict[str, Standing]) -> list[Paragraph]:
        """Return the headline for `standings` in a list, which is empty if there are none."""
        if not standings:
            return []
        if not has_constraint(self._results):
            return [
                Paragraph("The mechanism is none, so there is no constraint to hide.", strong=True)
            ]
        standing = combine_standings(standings.values())
        names = [name for name in standings if standings[name] is standing]
        return [Paragraph(HEADLINES[standing].format(join_with_and(names)), strong=True)]

    def _describe_same_regimes(self) -> Iterator[str]:
        """Yield a sentence for each set of regimes that are equivalent by construction."""
        same_as = self._results.record.get("same_as", {})
        for representative in dict.fromkeys(same_as.values()):
            names = [representative, *(name for name in same_as if same_as[name] == representative)]
            yield f"These regimes are the same by construction: {join_with_and(names)}."

    def _has_substitute_model(self, regime: str) -> bool:
        """Return whether `regime` replaces the user's scores or model by one that fairveil fits."""
        fits = self._results.record["fits"]
        return (
            REGIMES[regime].blind
            and not is_fitted_by_fairveil(
                self._scenario["population"], self._scenario["decision_maker"]
            )
            and any(fit.get("is_substitute") for fit in fits)
        )

    def _describe_change_from_today(self, regime: str) -> str:
        """Return how `regime` changes today's acceptance, gap and `LENDER_MEASURES`."""
        labels = {"acceptance": "acceptance", self.gap: self._labels[self.gap]}
        effects = {name: self._results.compare_regimes(regime, TODAY, name) for name in labels}
        subject = UNCONSTRAINED_SUBJECT if regime == "unconstrained" else regime
        text = f"Against today, {subject} {describe_effects(effects, labels)}."
        if labels := {
            name: format_subject(name) for name in LENDER_MEASURES if name in self._results.measures
        }:
            effects = {name: self._results.compare_regimes(regime, TODAY, name) for name in labels}
            today = self._results.record["today"]
            text += f" It {describe_effects(effects, labels, with_intervals=True, today=today)}."
        verdict = self._results.four_fifths("mean")[regime]
        is_new_verdict = verdict != self._results.record["today"]["four_fifths"]
        if is_new_verdict and regime == "unconstrained" and self._results.rounds["cost"].any():
            text += (
                f" Its verdict, {verdict}, assumes that applicants know the model and act on it."
            )
        return text

    def _describe_effects(self, regime: str, baseline: str) -> str:
        """Return a predicate on the gap and welfare under `regime`, relative to `baseline`."""
        effects = {
            name: self._results.compare_regimes(regime, baseline, name) for name in self._labels
        }
        return describe_effects(effects, self._labels)

    def _describe_constraint_effects(self, groups: Sequence[str]) -> str:
        """Return the effects of `public` against `unconstrained`: overall, and for `groups`."""
        effects = self._describe_effects("public", "unconstrained")
        sentences = [f"The constraint itself, if published, {effects}."]
        labels = {"acceptance": "acceptance", "welfare": "welfare"}
        for group in groups:
            rows = self._group_effects.loc["public", group]
            changes = {name: Effect(*rows.loc[name]) for name in labels}
            name = format_group_name(self._scenario["population"], group)
            sentences.append(f"For {name}, it {describe_effects(changes, labels)}.")
        return " ".join(sentences)

    @cached_property
    def _group_effects(self) -> pd.DataFrame:
        """The `difference`, `low` and `high` for each regime, group and measure."""
        differences = self._results.group_differences().set_index(["regime", "group", "measure"])
        return differences[["difference", "low", "high"]].sort_index()


def _format_share(value: float) -> str:
    """Format `value` as a percentage, or as "undefined" if it is NaN."""
    return "undefined" if math.isnan(value) else f"{value:.1%}"
