"""The sentences, tables and figure on the drivers of an audit's gaps."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from fairveil.auditing import drivers
from fairveil.auditing.drivers import ACCEPTANCE, SCORE
from fairveil.auditing.results import AuditResults
from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.metrics.intervals import CONFIDENCE_LEVEL
from fairveil.reporting.charts import COLOURS, Panel, build_error_bars, build_figure, escape_text
from fairveil.reporting.document import Block, Chart, Figure, Heading, Paragraph, TextTable
from fairveil.reporting.formatting import format_count, format_number
from fairveil.reporting.header import format_group_name

MAX_PAIRS, MAX_DRIVERS, MAX_NAMED_DRIVERS = 6, 10, 3
MIN_NAMED_SHARE = 0.02
PAIR_KEYS = ["class", "group", "reference"]
DRIVER_PHRASES = {
    drivers.INPUT: "{}",
    drivers.CUT_OFF: "the cut-off",
    drivers.RULE: "the rule {}",
    drivers.OTHER: "other declines",
}
ESTIMATOR_CAPTIONS = {
    drivers.CLOSED_FORM: "They are exact: each input's weight times its difference in means.",
    drivers.TREE_SHAP: "They are the differences in mean TreeSHAP values, from the model's own "
    "library on all rows.",
    drivers.SAMPLED_TREE_SHAP: "They are an estimate, from the TreeSHAP values of the model's own "
    "library on a sample of rows.",
    drivers.PERMUTATION: "They are an estimate, from swapping inputs between sampled applicants of "
    "the two groups.",
}
ACCEPTANCE_CAPTION = (
    "In percentage points. An applicant who is declined for several reasons counts equally towards "
    "each, so the parts add up to the gap."
)


def has_drivers(results: AuditResults) -> bool:
    """Return whether any gap of `results` is split, other than wholly to the cut-off."""
    return bool((results.drivers["kind"] != drivers.CUT_OFF).any())


class _Pair(NamedTuple):
    """The displayed names of a group and its reference, and their rows of `drivers` by measure."""

    group: str
    reference: str
    by_measure: dict[str, pd.DataFrame]
    is_significant: bool  # whether the gap in acceptance is unlikely to be chance


def _list_pairs(results: AuditResults) -> list[_Pair]:
    """Return the pairs of `results.drivers`, in ascending order of their gap."""
    table, pairs = results.drivers, []
    gaps = table.groupby(PAIR_KEYS, sort=False)["gap"].transform("first")
    table = table.loc[gaps.sort_values(kind="stable").index]
    classes = results.classes.query("method == 'baseline'")
    p_values = classes.set_index(PAIR_KEYS[:2])["p_value"].to_dict()
    for (name, group, reference), rows in table.groupby(PAIR_KEYS, sort=False):
        if classes.empty:
            settings = results.record["settings"]
            is_significant = bool(results.estimate("baseline", "dp_signed").get_sign())
        else:
            settings = {"group": [name]}
            is_significant = p_values[name, group] < 1 - CONFIDENCE_LEVEL
        by_measure = {
            str(measure): part
            for measure, part in rows.groupby("measure", sort=False)
            if (part["kind"] != drivers.CUT_OFF).any()
        }
        names = format_group_name(settings, group), format_group_name(settings, reference)
        pairs.append(_Pair(*names, by_measure, is_significant))
    return pairs


def _label_drivers(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` indexed by label, with those beyond `MAX_DRIVERS` summed into one."""
    labels = [DRIVER_PHRASES[row.kind].format(row.driver) for row in rows.itertuples()]
    table = rows[["contribution", "share", "margin"]].set_axis(labels)
    if len(table) <= MAX_DRIVERS:
        return table
    remainder = table[MAX_DRIVERS - 1 :]
    total = remainder[["contribution", "share"]].sum(skipna=False)
    return pd.concat([table[: MAX_DRIVERS - 1], total.to_frame(f"{len(remainder)} others").T])


def describe_main_drivers(results: AuditResults) -> Iterator[str]:
    """Yield the sentences on the drivers of the most negative gap that is significant."""
    pairs = _list_pairs(results) if has_drivers(results) else []
    if pair := next((pair for pair in pairs if pair.is_significant), None):
        yield from filter(None, [_describe_pair(results, pair)])


def _describe_pair(results: AuditResults, pair: _Pair) -> str:
    """Return a sentence for each measure of `pair`, on the largest drivers of its gap."""
    group, reference, by_measure, is_significant = pair
    if not is_significant:
        return f"The gap in acceptance between {group} and {reference} could be chance."
    sentences: list[str] = []
    for measure, rows in by_measure.items():
        if not (gap := rows["gap"].iloc[0]) or not (terms := _describe_terms(rows, measure)):
            continue
        subject = f"For {group}, " * (not sentences)
        comparison = ("lower" if gap < 0 else "higher") + f" than for {reference}" * (not sentences)
        sentence = (
            f"{subject}acceptance is {100 * abs(gap):.1f} points {comparison}, with {terms}."
            if measure == ACCEPTANCE
            else f"{subject}the mean score is {abs(gap):.2f} {comparison} in "
            f"{_get_score_unit(results)}, with {terms}."
        )
        sentences.append(sentence[0].upper() + sentence[1:])
    return " ".join(sentences)


def _describe_terms(rows: pd.DataFrame, measure: str) -> str:
    """Return the phrase on the largest of `rows` that widen their gap, and that offset it."""
    factor, decimals = (100, 1) if measure == ACCEPTANCE else (1, 2)
    phrases = []
    for sign in (1, -1):
        table = _label_drivers(rows[sign * rows["share"] >= MIN_NAMED_SHARE][:MAX_NAMED_DRIVERS])
        amounts = (factor * table["contribution"].abs()).round(decimals)
        terms = [f"{value:.{decimals}f} from {label}" for label, value in amounts.items() if value]
        phrases.append(join_with_and(terms) if terms else "")
    widening, offsetting = phrases
    prefix = "an estimated " * bool(rows["margin"].any())
    return widening and prefix + widening + f", offset by {offsetting}" * bool(offsetting)


def build_section(results: AuditResults) -> Iterator[Block]:
    """Yield the report's section on the drivers, if there are any."""
    if not has_drivers(results):
        return
    pairs = _list_pairs(results)
    yield Heading("What drives the gaps")
    yield Paragraph(
        "Each gap is split into parts that add up to it. A negative part counts against the group. "
        "The parts show how the baseline produces a gap. They do not show that an input is unfair, "
        "or that the gap would close without it, since other inputs can stand in for it."
    )
    omitted_text = f" drivers.csv has {format_count(len(pairs) - MAX_PAIRS, 'more group')}."
    caption = "The group with the largest shortfall comes first."
    yield Chart(plot_drivers(results), caption + omitted_text * (len(pairs) > MAX_PAIRS))
    for index, pair in enumerate(pairs[:MAX_PAIRS]):
        yield from map(Paragraph, filter(None, [_describe_pair(results, pair)]))
        for measure, rows in pair.by_measure.items():
            yield _build_table(pair, measure, _format_caption(results, measure, rows) * (not index))


def _get_score_unit(results: AuditResults) -> str:
    """Return the unit of the baseline's scores."""
    return "log-odds" if results.record.get("has_log_odds") else "the model's own units"


def _format_caption(results: AuditResults, measure: str, rows: pd.DataFrame) -> str:
    """Return the caption on the unit and the estimator of `rows`, the terms of one gap."""
    if measure == ACCEPTANCE:
        return ACCEPTANCE_CAPTION
    return (
        f"In {_get_score_unit(results)}, where higher is better for the applicant. The parts are "
        f"Shapley values. {ESTIMATOR_CAPTIONS[rows['estimator'].iloc[0]]}"
    )


def _build_table(pair: _Pair, measure: str, caption: str) -> TextTable:
    """Return the table of the terms of `pair`'s gap in `measure`, with their total."""
    rows = pair.by_measure[measure]
    table, gap = _label_drivers(rows), rows["gap"].iloc[0]
    # A share is uninformative if the gap is noise, or if terms of opposite signs nearly cancel.
    has_shares = pair.is_significant and bool(abs(gap) > table["contribution"].abs().max() / 2)
    has_margins = bool(rows["margin"].any())

    def format_cells(label: str, value: float, share: float, margin: float) -> list[str]:
        return [
            label,
            f"{100 * value:+z.1f}" if measure == ACCEPTANCE else format_number(value, "+"),
            *[f"±{margin:.3f}" * (margin > 0)] * has_margins,
            *[f"{share:z.0%}"] * has_shares,
        ]

    subject = "mean score" if measure == SCORE else measure
    return TextTable(
        f"The gap in {subject}: {pair.group} against {pair.reference}",
        ["", "Part of the gap", *["Margin"] * has_margins, *["Share"] * has_shares],
        [*(format_cells(*row) for row in table.itertuples()), format_cells("Total", gap, 1, 0)],
        caption,
    )


def plot_drivers(results: AuditResults) -> Figure:
    """Plot the terms of each pair's gaps as bars, with one row of panels for each pair."""
    pairs, panels, bar_count = _list_pairs(results)[:MAX_PAIRS], [], 1
    labels = {
        ACCEPTANCE: "Part of the gap in acceptance, in points",
        SCORE: f"Part of the gap in mean score, in {_get_score_unit(results)}",
    }
    # The panels of one measure share a range, so that a small gap does not look large.
    extents: dict[str, list[float]] = {}
    for pair in pairs:
        for measure, rows in pair.by_measure.items():
            extents.setdefault(measure, [0]).extend(_label_drivers(rows)["contribution"])
    for group, reference, by_measure, _ in pairs:
        for measure, rows in by_measure.items():
            factor = 100 if measure == ACCEPTANCE else 1
            table, gap = factor * _label_drivers(rows), factor * rows["gap"].iloc[0]
            values, margins = table["contribution"].to_numpy(), table["margin"].fillna(0).to_numpy()
            bars = {
                "type": "bar",
                "orientation": "h",
                "x": values,
                "y": [escape_text(label) for label in table.index],
                "marker": {"color": [COLOURS[3 if value < 0 else 5] for value in values]},
                "xhoverformat": ".3f",
            }
            if margins.any():
                bars["error_x"] = build_error_bars(values, values - margins, values + margins)
            low, high = factor * min(extents[measure]), factor * max(extents[measure])
            padding = 0.12 * (high - low) or 1
            gap_text = f"{gap:+z.1f} points" if measure == ACCEPTANCE else f"{gap:+z.2f}"
            x_axis = {"zeroline": True, "range": [low - padding, high + padding]}
            y_axis = {"type": "category", "autorange": "reversed", "dtick": 1}
            title = f"{group} against {reference}: {gap_text}"
            panels.append(Panel(labels[measure], "", [bars], title, x_axis, y_axis))
            bar_count = max(bar_count, len(table))
    return build_figure(panels, columns=len(extents), height=110 + 20 * bar_count)
