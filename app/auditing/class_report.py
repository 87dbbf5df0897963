"""The sentences and tables on an audit's protected classes."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from fairveil.auditing.results import AuditResults
from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.metrics.verdicts import (
    FAIL,
    FOUR_FIFTHS,
    INCONCLUSIVE,
    NO_VERDICT,
    PASS,
    Effect,
)
from fairveil.mechanisms.notes import WarningNote
from fairveil.reporting.document import TextTable
from fairveil.reporting.effects import FOUR_FIFTHS_PHRASES, format_estimate
from fairveil.reporting.formatting import format_interval, format_number
from fairveil.reporting.header import format_class_group
from fairveil.simulation.results.classes import PROTECTED, REFERENCE, SMALL, UNKNOWN

MAX_BRIEF_ROWS = 10
ROLE_LABELS = {REFERENCE: "reference", SMALL: "too small", UNKNOWN: "unknown"}


def describe_verdict(results: AuditResults, method: str) -> str:
    """Return the predicate on `method`'s four-fifths verdict, which names the groups behind it."""
    verdict = results.four_fifths[method]
    if results.classes.empty or verdict == NO_VERDICT:
        return FOUR_FIFTHS_PHRASES[verdict]
    if verdict == PASS:
        has_small_groups = (_select_rows(results, method)["role"] == SMALL).any()
        scope = "for every group that is large enough" if has_small_groups else "in every class"
        return f"{FOUR_FIFTHS_PHRASES[PASS]} {scope}"
    text = f"{FOUR_FIFTHS_PHRASES[verdict]} for {_list_groups(results, method, verdict)}"
    if verdict == FAIL and (undecided := _list_groups(results, method, INCONCLUSIVE)):
        text += f", and is inconclusive for {undecided}"
    return text


def _list_groups(results: AuditResults, method: str, verdict: str) -> str:
    """Return the names of all groups that have `verdict` under `method`, by ascending ratio."""
    rows = _select_rows(results, method).query("verdict == @verdict").sort_values("ratio")
    names = _format_names(rows)
    if not results.record.get("group_class") and results.judge_groups(method) == verdict:
        names.append(f"the groups by {' and '.join(results.record['settings']['group'])}")
    return join_with_and(names)


def _select_rows(results: AuditResults, method: str) -> pd.DataFrame:
    """Return the rows of `results.classes` for `method`."""
    return results.classes[results.classes["method"] == method]


def describe_lowest_ratio(results: AuditResults) -> str:
    """Return the sentence on the baseline's lowest ratio in any class, or "" if there is none."""
    rows = _select_rows(results, "baseline")
    if (
        ranked := rows[rows["role"] == PROTECTED].dropna(subset="ratio").sort_values("ratio")
    ).empty:
        return ""
    row = ranked.iloc[0]
    reference = rows[(rows["class"] == row["class"]) & (rows["role"] == REFERENCE)].iloc[0]
    rates = (
        f"{entry['acceptance']:.1%} of {format_class_group(entry['class'], entry['group'])}"
        for entry in (row, reference)
    )
    ratio = format_estimate(Effect(row["ratio"], row["ratio_low"], row["ratio_high"]))
    return (
        f"It accepts {' and '.join(rates)}. That is the lowest ratio, {ratio}, where the rule asks "
        "for 0.8."
    )


def warn_of_small_groups(results: AuditResults) -> Iterator[str]:
    """Yield warnings on the groups that are too small for a verdict, where that can hide a fail."""
    # The notes of `small_groups` cover the groups of `population.group`.
    rows, held_out_rows = (
        table[table["class"] != results.record.get("group_class")]
        for table in (
            _select_rows(source, "baseline") for source in (results, results.get_paired_results())
        )
    )
    is_failing = (rows["role"] == SMALL) & (rows["ratio_high"] < FOUR_FIFTHS)
    if names := _format_names(rows[is_failing]):
        yield WarningNote(
            "Among the groups that are too small for a verdict, the baseline clearly fails the "
            f"four-fifths rule for {join_with_and(names)}."
        )
    judged_names = _format_names(held_out_rows[held_out_rows["role"] == PROTECTED])
    protected_names = _format_names(rows[rows["role"] == PROTECTED])
    if names := [name for name in protected_names if name not in judged_names]:
        yield WarningNote(
            f"Too few rows of {join_with_and(names)} are held out, so the methods' verdicts and "
            "the check for harm to a class leave that out."
        )


def _format_names(rows: pd.DataFrame) -> list[str]:
    """Return `format_class_group` for each of `rows`."""
    return list(map(format_class_group, rows["class"], rows["group"], strict=True))


def build_impact_table(results: AuditResults, is_brief: bool = False) -> TextTable:
    """Return the baseline's adverse impact table, with the change under any ``alternative``."""
    changes = {
        (row["class"], row["group"]): format_number(row["ratio_change"], "+")
        + "*" * (row["ratio_change_low"] > 0 or row["ratio_change_high"] < 0)
        for row in _select_rows(results, "alternative").to_dict("records")
        if not math.isnan(row["ratio_change"])
    }
    rows, table = [], _select_rows(results, "baseline")
    group_count = len(table)
    if is_brief and group_count > MAX_BRIEF_ROWS:
        table = table[table["role"] == PROTECTED].nsmallest(MAX_BRIEF_ROWS, "ratio")
    for row in table.to_dict("records"):
        has_ratio = row["role"] != REFERENCE
        rows.append([
            " " * (row["role"] != PROTECTED) + format_class_group(row["class"], row["group"]),
            *[f"{row['size']:,}"] * (not is_brief),
            f"{row['acceptance']:.1%}",
            format_number(row["ratio"]) * has_ratio,
            format_interval(row["ratio_low"], row["ratio_high"]),
            _format_p_value(row["p_value"]),
            ROLE_LABELS.get(row["role"], row["verdict"]),
            *[changes.get((row["class"], row["group"]), "")] * bool(changes),
        ])  # fmt: skip
    header = ["", *["Rows"] * (not is_brief), "Accepted", "Ratio", "95% interval", "p"]
    caption = (
        "Each group's acceptance under the baseline, over that of its class's reference group. "
        "The rule asks for 0.8. p is the chance of so large a difference if the group did not "
        "matter. Each interval and p is for that group alone. "
    ) * (not is_brief)
    if len(table) < group_count:
        caption += f"The {len(table)} lowest ratios among {group_count:,} groups. "
    caption += "alternative: its change in the ratio on the held-out rows (* if clear)." * bool(
        changes
    )
    header += ["Four-fifths", *["alternative"] * bool(changes)]
    return TextTable("Adverse impact" * (not is_brief), header, rows, caption.strip())


def build_method_tables(results: AuditResults) -> Iterator[TextTable]:
    """Yield, for each class, every method's ratios on the same rows, and their changes."""
    table = results.get_paired_results().classes
    table = table[table["role"] == PROTECTED] if results.methods[1:] else table[:0]
    for name, rows in table.groupby("class", sort=False):
        cells = [
            [
                format_class_group(row["class"], row["group"]) * (row["method"] == "baseline"),
                row["method"],
                f"{row['acceptance']:.1%}",
                format_number(row["ratio"]),
                row["verdict"],
                *_format_change(row),
            ]
            for _, group_rows in rows.groupby("group", sort=False)
            for row in group_rows.to_dict("records")
        ]
        reference = format_class_group(str(name), rows["reference"].iloc[0])
        yield TextTable(
            f"Each method, against {reference}",
            ["", "Method", "Accepted", "Ratio", "Four-fifths", "Change in ratio", "95% interval"],
            cells,
            "On the held-out rows. A positive change favours the group.",
            labels=2,
        )


def _format_change(row: dict[Any, Any]) -> list[str]:
    """Return the cells for the change in the ratio of `row`, which are empty for the baseline."""
    if row["method"] == "baseline":
        return ["", ""]
    interval = format_interval(row["ratio_change_low"], row["ratio_change_high"])
    return [format_number(row["ratio_change"], "+"), interval]


def _format_p_value(p_value: float) -> str:
    """Format `p_value` to three decimals, or return "" if it is NaN."""
    return "" if math.isnan(p_value) else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
