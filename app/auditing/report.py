"""The audit's reports: a brief one for the terminal, and a full one for ``report.html``."""

import math
from collections.abc import Iterator

import pandas as pd

from fairveil.auditing import class_report, driver_report, economics_report, figures, summary
from fairveil.auditing.results import AuditResults
from fairveil.mechanisms.estimators.threshold_rule import describe_steps
from fairveil.reporting import html
from fairveil.reporting.document import Block, Chart, Heading, Notes, Paragraph, TextTable
from fairveil.reporting.formatting import format_interval, format_money, format_number
from fairveil.reporting.run.summary import LABELS, describe_omitted_groups

MAIN_METRICS = (
    "acceptance",
    "accuracy",
    "precision",
    "recall",
    "dp_gap",
    "impact_ratio",
)  # Rawls Table 4
OTHER_GAPS = (
    "acceptance",
    "dp_signed",
    "disparate_impact",
    "eo_gap",
    "eo_max",
    "pp_gap",
    "accuracy_gap",
)
HELD_OUT_LABEL = "  held out"
MAX_GROUPS, MAX_COEFFICIENTS = 12, 20
GLOSSARY = {
    "baseline": "Your decisions, your scores or model at one threshold, or a model fitted here.",
    "blind": "A model fitted here without the sensitive columns: boosted trees if the baseline "
    "is trees, your own kind if you gave one to fit, and otherwise a logistic regression.",
    "blind_proxies": "The same, with their proxies dropped, residualised or coarsened.",
    "fair_scorer": "A model without the sensitive columns, trained so that one threshold for all "
    "keeps the gap within the tolerance.",
    "alternative": "Of the models tried that never see the group, the one with the smallest gap "
    "for at most 0.01 of accuracy, or with economics 1% of profit, on the training rows. It keeps "
    "the baseline's inputs, monotone directions and decline rules.",
    "thresholds": "The baseline's scores, under the best group thresholds within the tolerance.",
    "randomised": "The best lottery over thresholds within the tolerance.",
    "maximin": "The highest rate for the worst-off group, for at most 0.01 of accuracy. At a "
    "free volume, no group's is lowered.",
}
SECTIONS = {
    "groups": ("Each group under the baseline", "With 95% intervals."),
    "calibration": ("Calibration", "The baseline's probabilities in ten bins, by group."),
    "methods": ("The methods compared", "Each method on the held-out rows, with 95% intervals."),
    "landscape": (
        "The threshold landscape",
        "Every pair of thresholds for the protected and the reference group, on the rows that "
        "the search saw. Lighter is higher.",
    ),
    "frontier": (
        "Accuracy against the gap",
        "Each point is chosen in the first panel. The second shows how much of it holds on new "
        "rows. Compare the curves there: the broken ones are fitted to at most 10,000 of the "
        "rows.",
    ),
    "proxies": ("Proxies", "Corrected for chance, so an identifier scores 0."),
    "sensitivity": ("Where to cut", "Held out, as the strongest proxies are dropped one by one."),
    "bootstrap": (
        "The bootstrap",
        "A resampled gap is biased upwards, so the tables' intervals for gaps do not come from "
        "these curves.",
    ),
    "loss": ("The momentum solver", "Validation is on the held-out rows, and decides nothing."),
}


def build_brief_report(results: AuditResults) -> Iterator[Block]:
    """Yield the conclusion, any adverse impact table, the overview table and the notes."""
    yield from summary.describe_conclusion(results)
    if len(results.classes):
        yield class_report.build_impact_table(results, is_brief=True)
    yield _build_overview_table(results)
    yield Notes([*summary.describe_caveats(results), *results.notes])


def list_rows(results: AuditResults) -> list[tuple[str, AuditResults, str]]:
    """Return each table row's label, results and method.

    A baseline that is measured on all rows is repeated on the held-out rows.
    """
    paired = results.get_paired_results()
    rows = [(method, paired, method) for method in results.methods]
    if paired is results:
        return rows
    return [("baseline", results, "baseline"), (HELD_OUT_LABEL, paired, "baseline"), *rows[1:]]


def _build_overview_table(results: AuditResults) -> TextTable:
    """Return each method's acceptance, accuracy or profit, gaps and four-fifths verdict."""
    has_profit = results.filter_available_metrics(["profit_change"])
    outcomes = ["bad_rate", "profit"] if has_profit else ["accuracy"]
    metrics = results.filter_available_metrics(["acceptance", *outcomes, *results.relevant_gaps])
    rules = results.record.get("methods", {})
    rows = [
        [
            label + "*" * (label in rules and rules[label]["uses_group"]),
            *(
                (format_money if metric == "profit" else format_number)(
                    row_results.estimate(method, metric).value
                )
                for metric in metrics
            ),
            format_interval(*row_results.estimate(method, metrics[-1])[1:]),
            row_results.four_fifths[method],
        ]
        for label, row_results, method in list_rows(results)
    ]
    labels = LABELS | economics_report.HEADINGS
    header = ["", *(labels[metric] for metric in metrics), "95% interval", "Four-fifths"]
    caption = "* uses the group in each decision. A lower gap is better." * any(
        "*" in row[0] for row in rows
    )
    caption += " The verdict covers every class." * bool(len(results.classes))
    return TextTable("", header, rows, (caption + _explain_rows(results)).strip())


def _build_methods_table(
    results: AuditResults, requested: tuple[str, ...], title: str
) -> TextTable:
    """Return each method's `requested` metrics, with a row of intervals under each row."""
    rows, metrics = [], results.filter_available_metrics(requested)
    for label, row_results, method in list_rows(results):
        estimates = [row_results.estimate(method, metric) for metric in metrics]
        rows.append([label, *(format_number(value) for value, _, _ in estimates)])
        rows.append([" ", *(format_interval(low, high) for _, low, high in estimates)])
    header = ["", *(LABELS.get(metric, metric) for metric in metrics)]
    return TextTable(
        title, header, rows, f"Under each value is its 95% interval.{_explain_rows(results)}"
    )


def _explain_rows(results: AuditResults) -> str:
    """Return the caption on the baseline's held-out row, or an empty string if it has none."""
    text = " Compare the methods with the baseline's held-out row."
    return text * bool(results.record.get("held_out_baseline"))


def build_full_report(results: AuditResults) -> Iterator[Block]:
    """Yield the blocks of ``report.html``."""
    yield from summary.describe_conclusion(results)
    if len(results.classes):
        yield class_report.build_impact_table(results)
    plotters = figures.get_available_plotters(results)
    main_figure = "methods" if results.methods[1:] else "groups"
    yield Chart(plotters[main_figure](results), _format_caption(results, main_figure))
    yield _build_overview_table(results)
    yield Notes([*summary.describe_caveats(results), *results.notes])
    yield from driver_report.build_section(results)
    yield Heading("Results")
    yield from map(Paragraph, summary.describe_methods(results))
    yield _build_methods_table(results, MAIN_METRICS, "Accuracy and parity")
    yield from economics_report.build_tables(results)
    yield from class_report.build_method_tables(results)
    # With two groups, or a named one, disparate impact repeats the impact ratio.
    redundant = "disparate_impact" * (
        results.has_named_groups or int(results.get_comparison().compared.sum()) == 2
    )
    yield _build_methods_table(
        results, tuple(name for name in OTHER_GAPS if name != redundant), "Other gaps"
    )
    if by_column := tuple(name for name in results.summary() if name.startswith("dp_gap[")):
        yield _build_methods_table(
            results, ("acceptance", *by_column), "The DP gap over each column's own groups"
        )
    table_builders = {
        "groups": _build_groups_table,
        "landscape": _build_rules_table,
        "proxies": _build_predictability_table,
    }
    for name, (title, _) in SECTIONS.items():
        if name in plotters and name != "methods":
            yield Heading(title)
            yield from (
                [Chart(plotters[name](results), _format_caption(results, name))]
                if name != main_figure
                else ()
            )
            yield from [table_builders[name](results)] if name in table_builders else ()
    if results.record.get("folds"):
        yield Heading("Cross-validation")
        yield _build_folds_table(results)
    if "coefficients" in results.record:
        yield Heading("The baseline's coefficients")
        yield _build_coefficients_table(results)


def render_html(results: AuditResults) -> str:
    """Return the text of ``report.html``."""
    record = results.record
    return html.render_page(
        "Fairness audit",
        build_full_report(results),
        record["settings"],
        record["versions"],
        GLOSSARY,
    )


def _format_caption(results: AuditResults, figure: str) -> str:
    """Return `figure`'s caption, with the number of groups that it omits."""
    group_count = results.get_group_metrics("baseline").index.levshape[0] * (
        figure in ("groups", "calibration")
    )
    return SECTIONS[figure][1] + describe_omitted_groups(group_count - figures.MAX_GROUPS)


def _build_groups_table(results: AuditResults) -> TextTable:
    """Return the sizes and baseline rates of the `MAX_GROUPS` largest groups."""
    values = results.get_group_metrics("baseline")["value"]
    rates = results.filter_available_metrics(
        ["base_rate", "acceptance", "accuracy", "precision", "tpr", "fpr"]
    )
    rows = [
        [
            results.format_group(group),
            f"{values[group, 'size']:,.0f}",
            *(format_number(values[group, rate]) for rate in rates),
        ]
        for group in results.list_largest_groups(MAX_GROUPS)
    ]
    caption = f"These are the largest of {values.index.levshape[0]:,} groups."
    return TextTable(
        "Groups under the baseline",
        ["", "Rows", *(LABELS[rate] for rate in rates)],
        rows,
        caption * (values.index.levshape[0] > MAX_GROUPS),
    )


def _build_rules_table(results: AuditResults) -> TextTable:
    """Return each method's thresholds as text, by group if they differ."""
    rows, groups = [], results.list_largest_groups(MAX_GROUPS)
    is_higher_worse = results.record["settings"]["higher_is"] == "worse"
    for method, rule in results.record["methods"].items():
        if not rule.keys() & {"steps", "thresholds"}:
            rows.append([method, "all", "your recorded decisions"])
            continue
        direction = (
            "up to"
            if is_higher_worse and not method.startswith(("blind", "fair_scorer", "alternative"))
            else "from"
        )
        steps = rule.get("steps") or {
            name: [(score, 1)] for name, score in rule["thresholds"].items()
        }
        descriptions = {
            name: describe_steps(
                [(float(score), increment) for score, increment in steps[name]], direction
            )
            for name in groups
        }
        is_common = len(set(descriptions.values())) == 1
        rows += (
            [[method, "all", descriptions[groups[0]]]]
            if is_common
            else [
                [method, results.format_group(group), rule] for group, rule in descriptions.items()
            ]
        )
    caption = describe_omitted_groups(
        results.get_group_metrics("baseline").index.levshape[0] - MAX_GROUPS
    )
    return TextTable("The rules", ["", "Group", "Rule"], rows, caption.strip(), labels=3)


def _build_predictability_table(results: AuditResults) -> TextTable:
    """Return the AUC for predicting the group from each blinded method's features."""
    rows = [
        [method, format_number(aucs["linear"]), format_number(aucs["trees"])]
        for method, aucs in results.record["predictability"].items()
    ]
    caption = (
        f"Held-out AUC for telling {results.format_group(results.record['protected'])} from "
        f"{results.format_group(results.record['reference'])} by the features that are left: 0.5 "
        "is "
        "chance. Trees can read the group back from a residualised feature, where a linear "
        "scorer cannot."
    )
    return TextTable("Can the group still be told?", ["", "Linear", "Trees"], rows, caption)


def _build_folds_table(results: AuditResults) -> TextTable:
    """Return the mean and standard deviation of each method's metrics and thresholds over folds."""

    def format_mean_and_std(values: pd.Series) -> str:
        """Format `values` as mean ± standard deviation, if all are finite."""
        if not values.map(math.isfinite).all():
            return "undefined"
        return f"{values.mean():.3f} ± {values.std():.3f}"

    rows, pair, folds = [], results.list_largest_groups(2), results.table("folds")
    metrics = results.filter_available_metrics(
        name for name in ("acceptance", "accuracy", "dp_gap") if name in folds
    )
    for method, method_folds in folds.groupby("method", sort=False):
        thresholds = pd.DataFrame(method_folds["thresholds"].dropna().tolist()).astype(float)
        stability = [
            format_mean_and_std(thresholds[group]) if len(thresholds) else "" for group in pair
        ]
        rows.append(
            [method, *(format_mean_and_std(method_folds[name]) for name in metrics), *stability]
        )
    title = f"Mean ± standard deviation over {results.record['settings']['folds']} stratified folds"
    return TextTable(
        title,
        [
            "",
            *(LABELS[name] for name in metrics),
            *(f"Threshold: {results.format_group(group)}" for group in pair),
        ],
        rows,
    )


def _build_coefficients_table(results: AuditResults) -> TextTable:
    """Return the baseline's largest standardised coefficients, without the intercept."""
    table = results.table("coefficients")[1:]
    largest = table.sort_values("standardised", key=abs, ascending=False)[:MAX_COEFFICIENTS]
    rows = [
        [row.feature, row.category, format_number(row.standardised, "+")]
        for row in largest.itertuples()
    ]
    caption = "In logits: per standard deviation of a number, or for being in a category."
    return TextTable("The largest", ["Feature", "Category", "Coefficient"], rows, caption, labels=2)
