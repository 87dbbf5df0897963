"""Measure labels, and the sentences and small tables that summarise a run."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from fairveil.mechanisms.mechanism import parse_mechanism_name
from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.reporting import small_groups
from fairveil.reporting.criteria import LENDER_MEASURES
from fairveil.reporting.document import TextTable
from fairveil.reporting.effects import format_effect
from fairveil.reporting.formatting import format_by_group, format_count
from fairveil.reporting.header import format_group_name
from fairveil.scenarios.regimes import REGIMES
from fairveil.scenarios.schema.network import NetworkSettings
from fairveil.simulation.results.record import EventRecord, FitRecord, RunRecord, ScenarioRecord

if TYPE_CHECKING:
    from fairveil.simulation.results.results import Results
    from fairveil.simulation.results.run_tables import Period

MAIN_LABELS = {
    "dp_gap": "DP gap",
    "dp_signed": "DP, signed",
    "eo_gap": "EO gap",
    "pp_gap": "PP gap",
    "impact_ratio": "Impact ratio",
    "acceptance": "Acceptance",
    "welfare": "Welfare",
    "net_welfare": "Net welfare",
    "cost": "Cost",
    "accuracy": "Accuracy",
    "bad_rate": "Bad rate",
    "moved": "Share moved",
    "belief_true": "True belief",
}
# A run has these only under a capacity, with outcomes or with economics.
OPTIONAL_LABELS = {
    "threshold_shift": "Threshold shift",
    "score_change": "Lasting change",
    "profit": "Profit",
}
LABELS = (
    MAIN_LABELS
    | OPTIONAL_LABELS
    | {
        "accuracy_gap": "Accuracy gap",
        "base_rate": "Qualified",
        "cumulative_cost": "Cost so far",
        "disparate_impact": "Disparate impact",
        "eo_max": "EO, larger side",
        "fnr": "FNR",
        "fpr": "FPR",
        "precision": "Precision",
        "recall": "Recall",
        "tpr": "TPR",
        "tpr_gap": "TPR gap",
        "worst_off": "Worst-off group",
        "worst_regret": "Worst regret",
    }
)
# The gap that each constraint bounds, where that is not `dp_gap`.
GAP_BY_CONSTRAINT = {"eop": "tpr_gap", "pp": "pp_gap", "eo": "eo_gap", "maximin_tpr": "tpr_gap"}
SCORER_KINDS = {"linear": "linear", "trees": "made of trees", "opaque": "known only by its answers"}
COMPARED_MEASURES = ("dp_gap", "acceptance", "welfare", "cost", "accuracy")
OPTIONAL_COMPARED_MEASURES = ("score_change", *LENDER_MEASURES)
CONTRASTS = [(name, other) for name, regime in REGIMES.items() for other in regime.compared_with]


def get_mechanism_gap(mechanism: str) -> str:
    """Return the gap that judges `mechanism`. A run has no `tpr_gap`, so `eo_max` replaces that."""
    return GAP_BY_CONSTRAINT.get(parse_mechanism_name(mechanism)[0], "dp_gap").replace(
        "tpr_gap", "eo_max"
    )


def select_regime_pairs(regimes: list[str]) -> list[tuple[str, str]]:
    """Return the (regime, baseline) pairs in `CONTRASTS`, and others for any unpaired `regimes`."""
    pairs = [pair for pair in CONTRASTS if set(pair) <= set(regimes)]
    paired_regimes = {regime for pair in pairs for regime in pair}
    return pairs + [
        pair[::-1] for pair in combinations(regimes, 2) if not set(pair) <= paired_regimes
    ]


def select_displayed_groups(record: RunRecord, max_groups: int) -> tuple[list[str], str]:
    """Return up to `max_groups` groups, and a sentence on any that are omitted.

    The protected and the reference group come first, and then the others by descending size.
    """
    by_size = sorted(record["groups"], key=lambda name: -record["groups"][name]["agents"])
    groups = list(dict.fromkeys([record["protected"], record["reference"], *by_size]))
    return groups[:max_groups], describe_omitted_groups(len(groups) - max_groups)


def describe_omitted_groups(group_count: int, adjective: str = "smaller") -> str:
    """Return a sentence on `group_count` omitted groups, or "" if that is not positive."""
    return f" This leaves out {format_count(group_count, f'{adjective} group')}." * (
        group_count > 0
    )


def format_inline_label(measure: str) -> str:
    """Return the label of `measure` in lower case, unless it starts with an acronym."""
    label = LABELS.get(measure, measure)
    return label if label[:2].isupper() else label.lower()


def format_subject(measure: str) -> str:
    """Return the phrase for `measure` in a sentence, such as "welfare" or "the DP gap"."""
    if measure == "profit":
        return "profit per applicant"
    label = format_inline_label(measure)
    return label if measure in ("welfare", "net_welfare", "acceptance") else f"the {label}"


def describe_setup(results: Results) -> list[str]:
    """Return paragraphs on the agents, events and action models, averaged over the replicates."""
    record = results.record
    scenario, groups = record["scenario"], record["groups"]
    sizes = {
        format_group_name(scenario["population"], name): f"{group['agents']:,}"
        for name, group in groups.items()
    }
    paragraphs = [
        f"{sum(group['agents'] for group in groups.values()):,} agents ({format_by_group(sizes)}), "
        f"{format_count(scenario['rounds'], 'round')}, "
        f"{format_count(scenario['replicates'], 'replicate')}."
    ]
    if results.regimes != ["unconstrained"]:
        paragraphs[0] += f" The true mechanism is {scenario['decision_maker']['mechanism']}."
    if events := scenario.get("events"):
        paragraphs.append(
            " ".join(map(_describe_event, events[:6]))
            + " There are more events." * (len(events) > 6)
        )
    for scorer in ("full", "blinded"):
        if fits := [fit for fit in record["fits"] if fit["scorer"] == scorer]:
            paragraphs.append(_describe_action_model(scorer, fits))
    return paragraphs


def collect_small_group_notes(results: Results) -> list[str]:
    """Return the notes on the groups that the four-fifths verdict excludes."""
    comparison = results.get_comparison()
    if comparison.numerators.all():
        return []
    format_name = partial(format_group_name, results.record["scenario"]["population"])
    rates = results.estimate_acceptance_given_rules("last")
    rates["judged"] = np.tile(comparison.numerators, len(results.regimes))
    rates = rates.rename(format_name, level="group")
    first_regime, *other_regimes = results.regimes
    notes = small_groups.describe_small_groups(
        rates.loc[first_regime], f"{first_regime} in the last round"
    )
    return notes + [
        note
        for regime in other_regimes
        for note in small_groups.warn_of_excluded_failures(rates.loc[regime], regime)
    ]


def describe_interactions(scenario: ScenarioRecord) -> Iterator[str]:
    """Yield sentences on the network, turnover, capacity, outcomes and selective labels.

    A `scenario` from an older format can lack any of those keys.
    """
    agents, decision_maker = scenario["agents"], scenario["decision_maker"]
    network = agents.get("network")
    if network and not network["trust"]:
        yield "Agents do not trust their neighbours, and so learn alone."
    elif network and network["edges"]:
        yield "Under pfa, agents also learn from their neighbours in your network."
    elif network:
        neighbour_count, _ = NetworkSettings(**network).generator_parameters
        yield f"Under pfa, each agent also learns from {format_count(neighbour_count, 'other')}."
    if any(shares := list(agents.get("turnover", {}).values())):
        accepted, rejected = (f"{100 * share:g}%" for share in shares)
        replaced_agents = (
            "agents" if accepted == rejected else f"accepted and {rejected} of the rejected"
        )
        yield f"After each round, newcomers replace {accepted} of the {replaced_agents}."
    if capacity := decision_maker.get("capacity"):
        yield f"There are places for {100 * capacity:g}%. All thresholds shift alike to fill them."
    if outcomes := agents.get("outcomes"):
        yield (
            f"Each acceptance changes a score for good, by {outcomes['success']:+g} sd if the "
            f"agent was qualified and {outcomes['failure']:+g} if not."
        )
    if decision_maker.get("observes") == "accepted":
        yield "Refits see the labels of the accepted only."
    if random_rate := decision_maker.get("random_acceptance"):
        yield f"Of those who would be rejected, {100 * random_rate:g}% are accepted at random."


def _describe_event(event: EventRecord) -> str:
    """Return a sentence on what `event` changes."""
    factor = event["cost_factor"]
    parts = [
        event["mechanism"] and f"the true mechanism is {event['mechanism']}",
        "the thresholds are public" if event["reveal"] else None,
        f"costs are times {format_by_group(factor) if isinstance(factor, dict) else factor}"
        if factor
        else None,
    ]
    return f"From round {event['round']}, {' and '.join(filter(None, parts))}."


def _describe_action_model(scorer: str, fits: list[FitRecord]) -> str:
    """Return a sentence on how agents move on `scorer`, from its `fits` in all replicates."""
    kind = SCORER_KINDS[fits[0].get("kind", "linear")]
    if fits[0].get("moves") == "feasible":
        return f"The {scorer} scorer is {kind}, and moves on it keep within each feature's limits."
    reach = {
        group: fmean(fit["reach_in_sd"][group] for fit in fits) for group in fits[0]["reach_in_sd"]
    }
    if not any(reach.values()):
        return f"Nobody can move on the {scorer} scorer: it weighs no mutable feature."
    formatted = {group: f"{value:.3g} sd" for group, value in reach.items()}
    distinct_values = set(formatted.values())
    reach_text = distinct_values.pop() if len(distinct_values) == 1 else format_by_group(formatted)
    return f"Moves are free of limits. Reach on the {scorer} scorer: {reach_text}."


def build_difference_table(results: Results, over: Period) -> TextTable:
    """Return a table of the differences between regimes in the period `over`, with margins."""
    effects = {}
    for row in results.differences(over).itertuples():
        effects[row.regime, row.baseline, row.measure] = effect = Effect(
            row.difference, row.low, row.high
        )
        effects[row.baseline, row.regime, row.measure] = effect.negate()
    rows, measures = (
        [],
        [
            *COMPARED_MEASURES,
            *(name for name in OPTIONAL_COMPARED_MEASURES if name in results.measures),
        ],
    )
    for regime, baseline in select_regime_pairs(results.regimes):
        cells = [
            format_effect(effects[regime, baseline, measure], measure).partition("±")
            for measure in measures
        ]
        rows.append([f"{regime} - {baseline}", *(value for value, _, _ in cells)])
        if any(sign for _, sign, _ in cells):
            rows.append([" ", *(sign + margin for _, sign, margin in cells)])
    return TextTable(
        f"Paired differences, {describe_period(results, over)}",
        ["", *(LABELS[measure] for measure in measures)],
        rows,
        "± is the 95% interval for another sample of people." * results.has_intervals,
    )


def describe_period(results: Results, over: Period) -> str:
    """Return a phrase for the rounds that `over` selects."""
    last_round = results.record["scenario"]["rounds"]
    return f"last round ({last_round})" if over == "last" else f"mean over rounds 1 to {last_round}"
