"""Today's decisions: the unconstrained rule, without noise and before any agent acts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from fairveil.mechanisms.metrics.confusion import (
    Metrics,
    compute_gaps,
    compute_rates,
    safe_divide,
    split_cells,
    tabulate_decisions,
)
from fairveil.mechanisms.metrics.intervals import (
    compute_rate_and_effective_size,
    estimate_impact_ratio,
)
from fairveil.mechanisms.metrics.resampling import Bootstrap
from fairveil.mechanisms.metrics.verdicts import judge_four_fifths
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.mechanisms.typing import Bools, Floats
from fairveil.scenarios.groups import create_comparison
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.calibration import build_context
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.replicate import Replicate
from fairveil.simulation.results.classes import PROTECTED, measure_classes
from fairveil.simulation.results.economics import (
    LOAN_PROFIT,
    compute_profit,
    has_profit,
)
from fairveil.simulation.results.io import to_json_compatible
from fairveil.simulation.results.record import ClassVerdictRecord, TodayRecord

RATE_NAMES = ("acceptance", "welfare", "accuracy", "bad_rate")


class TodayTotals(TypedDict):
    """One replicate's decisions today. A job stores the arrays as lists."""

    counts: ArrayLike  # group × qualified × accepted
    profits: ArrayLike | None  # per applicant, by group; None if the scenario has no profit


def count_today(replicate: Replicate) -> TodayTotals:
    """Return today's confusion counts and profits for `replicate`."""
    context, rule = replicate.context, replicate.get_rule_set(blind=False).get_rule(NONE)
    counts, exposures = np.zeros((2, len(rule.thresholds), 4))
    for batch in replicate.cohort.iter_batches():
        scores = batch.get_scores(rule.score_model.scorer)
        scores = context.decline_rules.override_scores(batch.features, scores)
        is_accepted = rule.policy.decide(scores, np.broadcast_to(batch.group, len(scores)))
        cells = 2 * (batch.qualification >= 0) + is_accepted
        counts[batch.group] += np.bincount(cells, batch.copies, 4)
        if context.exposure:
            copies = 1 if batch.copies is None else batch.copies
            amounts = copies * batch.features[context.exposure].to_numpy()
            exposures[batch.group] += np.bincount(cells, amounts, 4)
    totals = split_cells((exposures if context.exposure else counts).reshape(-1, 2, 2))
    profits = compute_profit(context.scenario, totals["tp"], totals["fp"]) / counts.sum(axis=1)
    return {
        "counts": counts.astype(np.int64).reshape(-1, 2, 2),
        "profits": profits if has_profit(context.scenario) else None,
    }


def measure_today(context: ScenarioContext, totals: Sequence[TodayTotals]) -> Metrics:
    """Return each measure by replicate. `totals` holds each replicate's `count_today`."""
    counts = np.array([entry["counts"] for entry in totals])
    measures = compute_gaps(counts, context.comparison) | compute_rates(
        counts.sum(axis=1), RATE_NAMES
    )
    if has_profit(context.scenario):
        profits = np.array([entry["profits"] for entry in totals])
        measures["profit"] = np.average(profits, axis=1, weights=counts.sum(axis=(2, 3)))
    return measures


def summarise_today(
    context: ScenarioContext, totals: Sequence[TodayTotals], effective_sizes: Floats
) -> TodayRecord:
    """Return a record's `today` entry. `effective_sizes` is each group's effective sample size.

    The user's own rule is measured on the same rows as in an audit, so the verdicts agree.
    """
    by_replicate = measure_today(context, totals)
    measures = {name: float(values.mean()) for name, values in by_replicate.items()}
    by_group = compute_rates(np.array([entry["counts"] for entry in totals]), RATE_NAMES)
    if has_profit(context.scenario):
        by_group["profit"] = np.array([entry["profits"] for entry in totals])
        measures[LOAN_PROFIT] = _compute_loan_profit(context)
    group_rates = {name: values.mean(axis=0) for name, values in by_group.items()}
    comparison, other_classes = context.comparison, []
    if context.has_user_rule:
        rows, is_accepted = _apply_user_rule(context)
        other_classes = _judge_other_classes(context, rows, is_accepted)
        measures["acceptance"] = rows.compute_share(is_accepted)
        group_rates["acceptance"], effective_sizes = _estimate_acceptance(rows, is_accepted)
        source = context.scenario.population
        comparison = create_comparison(
            source, context.groups, group_rates["acceptance"], rows.find_compared_groups(source)
        )
        for name, (overall, values) in _measure_labelled_rows(context, rows, is_accepted).items():
            measures[name], group_rates[name] = overall, values
    impact_ratio = estimate_impact_ratio(group_rates["acceptance"], effective_sizes, comparison)
    ratio_groups = comparison.find_ratio_groups(group_rates["acceptance"])
    return to_json_compatible({
        "is_users_rule": context.has_user_rule,
        "four_fifths": judge_four_fifths(impact_ratio, measures["acceptance"]),
        "impact_ratio": list(impact_ratio),
        "ratio_groups": [context.groups[index] for index in ratio_groups],
        "dp_gap": np.ptp(group_rates["acceptance"][comparison.compared]),
        "measures": measures,
        "groups": {
            name: dict(zip(context.groups, rates, strict=True))
            for name, rates in group_rates.items()
        },
        "replicates": by_replicate,
        "other_classes": other_classes,
    })  # fmt: skip


def estimate_today(context: ScenarioContext) -> TodayRecord:
    """Return the `today` entry that a run of `context` would have, without running any round."""
    # Strategic training requires the calibrated cost weight.
    if context.scenario.decision_maker.training == "strategic":
        context = build_context(context.scenario, context.cache)
    totals, inverse_sizes = [], []
    for index in range(context.replicate_count):
        replicate = Replicate(context, index)
        totals.append(count_today(replicate))
        inverse_sizes.append(1 / replicate.cohort.effective_sizes)
    return summarise_today(context, totals, 1 / np.mean(inverse_sizes, axis=0))


def _compute_loan_profit(context: ScenarioContext) -> float:
    """Return the profit on one good loan of the table's mean exposure."""
    rows, gain = context.table, context.scenario.decision_maker.costs.false_negative
    if not rows or rows.exposures is None:
        return gain
    return gain * float(np.average(rows.exposures, weights=rows.weights))


def _apply_user_rule(context: ScenarioContext) -> tuple[Table, Bools]:
    """Return the table, or its held-out rows if it has any, and the user's decisions on those."""
    rows, extracted = context.table, context.extracted_scorer
    assert rows
    scores = extracted.scores if extracted else rows.features[rows.score].to_numpy()
    is_accepted = (scores >= context.user_thresholds[NONE][rows.groups]) & ~rows.declined
    if rows.held_out is None:
        return rows, is_accepted
    return rows.select_rows(rows.held_out), is_accepted[rows.held_out]


def _judge_other_classes(
    context: ScenarioContext, rows: Table, is_accepted: Bools
) -> list[ClassVerdictRecord]:
    """Return the verdicts of an audit on the classes whose groups are not those of the run."""
    classes = [entry for entry in rows.classes if not np.array_equal(entry.groups, rows.groups)]
    table = measure_classes(
        replace(rows, classes=tuple(classes)),
        {NONE: is_accepted},
        context.scenario.population,
        0,
        np.random.default_rng(0),
    )
    protected = table[table["role"] == PROTECTED].sort_values("ratio")
    return protected[list(ClassVerdictRecord.__annotations__)].to_dict("records")


def _estimate_acceptance(rows: Table, is_accepted: Bools) -> tuple[Floats, Floats]:
    """Return each group's selection rate and effective sample size, as an audit computes them."""
    bootstrap = Bootstrap(
        rows.groups,
        rows.outcomes,
        [is_accepted],
        rows.weights,
        rows.person_ids,
        0,
        np.random.default_rng(0),
    )
    return compute_rate_and_effective_size(bootstrap.counts[0], bootstrap.products[0], "acceptance")


def _measure_labelled_rows(
    context: ScenarioContext, rows: Table, is_accepted: Bools
) -> dict[str, tuple[float, Floats]]:
    """Return the bad rate and any profit among the labelled `rows`, overall and by group."""
    weights = np.ones(len(is_accepted)) if rows.weights is None else rows.weights
    counts, exposures = (
        tabulate_decisions(rows.groups, rows.outcomes, is_accepted, len(context.groups), values)[
            :, :2
        ]
        for values in (weights, weights if rows.exposures is None else weights * rows.exposures)
    )
    pooled, by_group = (
        compute_rates(table, ["bad_rate"]) for table in (counts.sum(axis=0), counts)
    )
    measures = {"bad_rate": (float(pooled["bad_rate"]), by_group["bad_rate"])}
    if has_profit(context.scenario):
        cells, sizes = split_cells(exposures), counts.sum(axis=(1, 2))
        profits = compute_profit(context.scenario, cells["tp"], cells["fp"])
        overall = float(safe_divide(profits.sum(), sizes.sum()))
        measures["profit"] = overall, safe_divide(profits, sizes)
    return measures
