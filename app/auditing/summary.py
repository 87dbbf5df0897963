"""The sentences that summarise an audit."""

import math
from collections.abc import Iterator

from fairveil.auditing import class_report, comparisons, driver_report, economics_report
from fairveil.auditing.results import AuditResults
from fairveil.mechanisms.errors import format_list
from fairveil.mechanisms.metrics.intervals import Z_CRITICAL
from fairveil.mechanisms.thresholds.selection_rate import DEGENERATE_RULE_REASON
from fairveil.reporting import small_groups
from fairveil.reporting.document import Paragraph
from fairveil.reporting.effects import describe_effects, format_estimate
from fairveil.reporting.formatting import format_number
from fairveil.reporting.header import LEARNER_DESCRIPTIONS, describe_subject, is_fitted_by_fairveil
from fairveil.reporting.run.summary import GAP_BY_CONSTRAINT, LABELS

SUSPICIOUS_ACCURACY_GAIN = 0.1  # A larger gain suggests label leakage.
RATE_SOURCE_PHRASES = {
    "asked": "as asked",
    "baseline": "as the baseline does",
    "favourable rate": DEGENERATE_RULE_REASON,
}


def describe_conclusion(results: AuditResults) -> Iterator[Paragraph]:
    """Yield the baseline's verdict, the comparison with the methods, and the audit's subject."""
    record, settings = results.record, results.record["settings"]
    baseline_name = (
        "A model fitted here" if is_fitted_by_fairveil(settings, settings) else "Your rule"
    )
    verdict = class_report.describe_verdict(results, "baseline")
    yield Paragraph(f"{baseline_name} (the baseline) {verdict}.", strong=True)
    lowest_ratio = record.get("group_class") and class_report.describe_lowest_ratio(results)
    yield Paragraph(
        (lowest_ratio or _describe_baseline(results))
        + _describe_constraint_gap(results)
        + economics_report.describe_baseline(results)
    )
    if settings.get("classes") or settings.get("decline_if"):
        yield from map(Paragraph, driver_report.describe_main_drivers(results))
    yield from comparisons.describe_alternatives(results)
    yield from map(
        Paragraph, [*comparisons.describe_harms(results), *_describe_suspected_leakage(results)]
    )
    constraint_text = ""
    if "tolerance" in record:
        gap = LABELS[GAP_BY_CONSTRAINT.get(settings["constraint"], "dp_gap")]
        constraint_text = (
            f" Constraint: {settings['constraint']}, which holds the {gap} within "
            f"{record['tolerance']:g} in fitting."
        )
    yield describe_subject(settings, settings, _describe_sample(results) + constraint_text)


def describe_caveats(results: AuditResults) -> Iterator[str]:
    """Yield the caveats: small groups, missing labels, and a baseline that was fitted here."""
    yield from _describe_small_groups(results)
    yield from class_report.warn_of_small_groups(results)
    yield from _describe_missing_labels(results)
    yield from filter(None, [_describe_fitted_baseline(results)])


def describe_methods(results: AuditResults) -> Iterator[str]:
    """Yield the selection rate that the methods share, and each method's effects."""
    yield from filter(None, [_describe_largest_groups(results)])
    if selection_rate := results.record.get("volume"):
        yield (
            "Each method accepts whatever share is most accurate, so compare their acceptance "
            "before their gaps."
            if selection_rate["share"] is None
            else f"Each method is fitted to accept {selection_rate['share']:.1%}, "
            f"{RATE_SOURCE_PHRASES[selection_rate['from']]}."
            + " Its thresholds are then shifted to one selection rate on the held-out rows."
            * (
                results.record["settings"]["tune_on"] == "training"
                and results.record["format_version"] > 1
            )
        )
    for uses_group, prefix in ((False, "Without the group"), (True, "With the group")):
        methods = [
            name
            for name in results.methods[1:]
            if results.record["methods"][name]["uses_group"] == uses_group
        ]
        yield from [f"{prefix} in each decision:"] * bool(methods)
        yield from (
            _describe_method(results, method) + _describe_inference(results, method)
            for method in methods
        )
    yield from _describe_alternative(results)
    omitted_groups = [
        group
        for group in results.get_sample_record("methods")["small_groups"]
        if group not in results.get_sample_record()["small_groups"]
    ]
    if omitted_groups:
        yield (
            f"The methods' gaps and verdicts leave out {format_list(omitted_groups)} too: few are "
            "held out."
        )


def _describe_sample(results: AuditResults) -> str:
    """Return the sentence on which rows measure the baseline and the methods."""
    rows = results.record["rows"]
    held_out = f"{rows['measured']:,} held-out rows"
    if "methods" not in results.record:
        return f"Measured on all {rows['all']:,} rows."
    if results.get_sample_record()["rows"] < rows["all"]:
        return f"Measured on {held_out} of {rows['all']:,}."
    return f"The baseline is measured on all {rows['all']:,} rows, and the methods on {held_out}."


def _describe_fitted_baseline(results: AuditResults) -> str:
    """Return the caveat for a baseline that was fitted here, or else an empty string."""
    settings = results.record["settings"]
    if not is_fitted_by_fairveil(settings, settings):
        return ""
    return (
        f"The baseline was fitted "
        f"{'with' if settings['use_sensitive'] else 'without'} the group as an input. To audit a "
        "model or decisions of your own, give it as the scorer, or name their column as the score "
        "or the decision."
    )


def _describe_largest_groups(results: AuditResults) -> str:
    """Return the two largest groups' selection rates, unless they are the compared pair."""
    values = results.get_group_metrics("baseline")["value"].unstack()
    largest, second_largest = values["size"].nlargest(2).index
    if {largest, second_largest} == {results.record["protected"], results.record["reference"]}:
        return ""
    rates = values["acceptance"]
    return (
        f"Of the two largest groups, the baseline accepts {rates[largest]:.1%} of "
        f"{results.format_group(largest)} and {rates[second_largest]:.1%} of "
        f"{results.format_group(second_largest)}."
    )


def _describe_constraint_gap(results: AuditResults) -> str:
    """Return the sentence on the baseline's value of the constraint's gap, unless that is DP."""
    return "".join(
        f" Its {LABELS[gap]} is {format_estimate(results.estimate('baseline', gap))}."
        for gap in results.relevant_gaps[1:]
    )


def _describe_suspected_leakage(results: AuditResults) -> Iterator[str]:
    """Yield a warning if ``blind`` clearly gains more than `SUSPICIOUS_ACCURACY_GAIN`."""
    if (
        "blind" in results.methods
        and results.estimate("blind", "accuracy_change")[1] > SUSPICIOUS_ACCURACY_GAIN
    ):
        yield (
            "Do not rely on the blinded methods yet. A plain refit seldom beats a model in "
            "use by so much, unless some columns were recorded after the outcome. Drop any such."
        )


def _describe_baseline(results: AuditResults) -> str:
    """Return the sentences on the baseline's selection rates, impact ratio and DP gap."""
    pair = results.record["protected"], results.record["reference"]
    accepted = results.get_group_metrics("baseline").xs("acceptance", level="metric")["value"]
    compared = accepted.drop(results.get_omitted_groups())
    gap, ratio = (results.estimate("baseline", name) for name in ("dp_gap", "impact_ratio"))
    null_gap, p_value = (
        results.estimate("baseline", f"dp_gap_{suffix}")[0] for suffix in ("chance", "p")
    )
    extreme_groups = compared.idxmin(), compared.idxmax()
    if results.has_named_groups:
        indexes = results.get_comparison().find_ratio_groups(accepted.to_numpy())
        pair = accepted.index[indexes[0]], accepted.index[indexes[1]]

    def format_rates(*groups: str) -> str:
        return " and ".join(
            f"{accepted[group]:.1%} of {results.format_group(group)}" for group in groups
        )

    ratio_text = f"The impact ratio is {format_estimate(ratio)}, where the rule asks for 0.8."
    gap_text = (
        f"The DP gap is {format_estimate(gap)}, where chance alone would give "
        f"{format_number(null_gap)} "
        f"(p = {p_value:.3f})."
    )
    if set(extreme_groups) <= set(pair):
        parts = [ratio_text, gap_text]
    elif results.has_named_groups:
        parts = [
            ratio_text,
            f"Among all groups, the extremes are {format_rates(*extreme_groups)}.",
            gap_text,
        ]
    else:
        extremes = (
            "The extremes, which the ratio and the gap compare, are "
            f"{format_rates(*extreme_groups)}."
        )
        parts = [extremes, ratio_text, gap_text]
    return " ".join([f"It accepts {format_rates(*pair)}.", *parts])


def _describe_small_groups(results: AuditResults) -> Iterator[str]:
    """Yield the notes on the groups that are too small for the gaps, for each method."""
    for method in results.methods:
        table, comparison = results.get_group_metrics(method), results.get_comparison(method)
        groups = table.xs("acceptance", level="metric")
        groups = groups.assign(
            people=table.xs("people", level="metric")["value"]
            if "people" in table.index.levels[1]
            else 0,
            compared=comparison.compared,
            judged=comparison.numerators,
            unknown=groups.index.isin(results.get_sample_record(method).get("unknown_groups", ())),
        ).rename(results.format_group)
        if method == "baseline":
            yield from small_groups.describe_small_groups(groups, "the baseline")
        else:
            yield from small_groups.warn_of_excluded_failures(groups, method)


def _describe_missing_labels(results: AuditResults) -> Iterator[str]:
    """Yield the label counts, and whether missing labels depend on the decision (a z-test)."""
    if not (label_counts := results.get_sample_record().get("labelled")):
        return
    (labelled_rejected, rejected_count), (labelled_accepted, accepted_count) = (
        label_counts["rejected"],
        label_counts["accepted"],
    )
    if not labelled_rejected + labelled_accepted:
        yield "There are no labels, so nothing is said about errors."
        return
    text = (
        f"The label is known for {labelled_accepted:,} of the {accepted_count:,} accepted rows and "
        f"{labelled_rejected:,} of the {rejected_count:,} rejected ones. Acceptance counts "
        "every row, and error rates only the labelled ones."
    )
    row_count, labelled_count = (
        rejected_count + accepted_count,
        labelled_rejected + labelled_accepted,
    )
    variance = (
        rejected_count
        * accepted_count
        * labelled_count
        * (row_count - labelled_count)
        / row_count**3
    )
    if abs(
        labelled_rejected - rejected_count * labelled_count / row_count
    ) > Z_CRITICAL * math.sqrt(variance):
        text += (
            " So labels depend on the decision, and those rates cannot show how many good "
            "applicants were turned down, nor how a rule would do on them."
        )
    yield text


def _describe_method(results: AuditResults, method: str) -> str:
    """Return the sentence on `method`'s selection rate, gaps, cost and four-fifths verdict."""
    parts = [f"{method} accepts {results.estimate(method, 'acceptance').value:.1%}"]
    gaps = " and ".join(
        f"{'an' if gap == 'eo_gap' else 'a'} {LABELS[gap]} of "
        f"{format_number(results.estimate(method, gap).value)}"
        for gap in results.relevant_gaps
    )
    parts.append(f"leaves {gaps}")
    if results.filter_available_metrics(["accuracy_change"]):
        change = results.estimate(method, "accuracy_change")
        parts.append(describe_effects({"accuracy": change}, {"accuracy": "accuracy"}))
    if results.filter_available_metrics(["error_cost_change"]):
        cost = format_estimate(results.estimate(method, "error_cost_change"))
        parts.append(f"changes the mean cost of errors by {cost}")
    parts += economics_report.describe_changes(results, method)
    return f"{', '.join(parts)}, and {class_report.describe_verdict(results, method)}."


def _describe_inference(results: AuditResults, method: str) -> str:
    """Return the sentence on how far `method`'s scorer infers the group, if that is recorded."""
    if not (inference := results.record.get("inference", {}).get(method)):
        return ""
    reliance_text = (
        f", and it leans more on {format_list(names)}"
        if (names := inference["leans_more_on"])
        else ""
    )
    return (
        " Its change from blind's scores picks out "
        f"{results.format_group(results.record['protected'])} "
        f"against {results.format_group(results.record['reference'])} with an AUC of "
        f"{inference['group_auc']:.2f} (0.5 is chance){reliance_text}."
    )


def _describe_alternative(results: AuditResults) -> Iterator[str]:
    """Yield the sentence on the model of the method ``alternative``, if there is one."""
    if not (spec := results.record.get("alternative")):
        return
    gap, dropped_features = results.relevant_gaps[-1], spec["left_out"]
    model = f"{LEARNER_DESCRIPTIONS[spec['scorer']]} without the sensitive columns" + (
        f" or {format_list(dropped_features)}" * bool(dropped_features)
        if spec["tolerance"] is None
        else f", trained to {LABELS[gap]} {spec['tolerance']:.3f}"
    )
    files = ", ".join(spec.get("files", ["alternative.scorer"]))
    yield f"alternative, the best on the training rows, is {model} ({files})."
    yield from comparisons.describe_retained_policy(spec)
