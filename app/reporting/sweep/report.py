"""The document of a sweep, for the terminal and for its HTML report."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import join_with_and
from fairveil.reporting.document import Block, Chart, Heading, Notes, Paragraph, TextTable
from fairveil.reporting.formatting import format_count, format_measure
from fairveil.reporting.header import describe_scenario, describe_subclass
from fairveil.reporting.run.conclusion import describe_no_movement
from fairveil.reporting.run.figures import MAIN_MEASURES
from fairveil.reporting.run.summary import LABELS, OPTIONAL_COMPARED_MEASURES
from fairveil.reporting.sweep.comparison import SweepComparison
from fairveil.reporting.sweep.figures import (
    abbreviate_keys,
    estimate_levels,
    format_swept_value,
    plot_level_lines,
)
from fairveil.reporting.today import describe_today
from fairveil.simulation.results.results import Results

MAX_TERMINAL_CELLS, MAX_HTML_CELLS, MAX_NOTES = 10, 200, 20


def build_brief_sweep_report(results: Results) -> Iterator[Block]:
    """Yield the blocks of the terminal summary of a sweep."""
    comparison = SweepComparison(results)
    yield from _build_introduction(comparison)
    yield from (
        comparison.build_table(measure, MAX_TERMINAL_CELLS) for measure in comparison.main_measures
    )
    yield _build_notes(results)


def build_full_sweep_report(results: Results) -> Iterator[Block]:
    """Yield the blocks of the full report of a sweep."""
    comparison = SweepComparison(results)
    yield from _build_introduction(comparison)
    if comparison.other_regimes and len(results.swept) <= 2:
        yield from map(comparison.build_chart, comparison.main_measures)
    yield _build_notes(results)
    yield Heading("Cell by cell")
    yield from (comparison.build_table(measure, MAX_HTML_CELLS) for measure in comparison.measures)
    summary = results.summary("mean")
    for measure in (
        "acceptance",
        *(name for name in OPTIONAL_COMPARED_MEASURES if name in summary),
    ):
        yield _build_level_table(
            summary[measure].unstack("regime", sort=False), measure, comparison.keys
        )
    levels = estimate_levels(results, MAIN_MEASURES)
    for key in results.swept:
        caption = "Means over the rounds, with 95% intervals shaded."
        caption += " The other swept keys are averaged over, where every value of this one ran." * (
            len(results.swept) > 1
        )
        yield Heading(f"Over {key}")
        yield Chart(plot_level_lines(results, key, levels), caption)


def _build_introduction(comparison: SweepComparison) -> Iterator[Block]:
    """Yield the conclusion, its uncertainty and a description of the sweep."""
    results = comparison.results
    scenario, failure_count = results.record["scenario"], len(results.failures)
    yield from _describe_today(comparison)
    yield from (
        describe_no_movement(results.rounds["cost"], results.record) or comparison.build_headline()
    )
    yield from map(
        Paragraph, [*comparison.describe_differences(), *comparison.describe_protected_advantages()]
    )
    thresholds = " or ".join(
        f"{comparison.format_material_size(name)} in {comparison.get_inline_label(name)}"
        for name in comparison.main_measures
    )
    uncertainty = (
        f"A difference counts if it is over {thresholds}, and clear at 95% for another sample of "
        "people. A few in many cells are chance."
        if any(cell.has_intervals for cell in comparison.cells.values())
        else "There are no intervals, so no difference can be clear."
    )
    yield Paragraph(
        f"A sweep of {format_count(len(results.record['cells']) + failure_count, 'cell')} over "
        f"{', '.join(results.swept)}"
        + f", of which {failure_count:,} failed" * bool(failure_count)
        + f". {uncertainty * bool(comparison.other_regimes)}",
        minor=bool(comparison.other_regimes),
    )
    yield describe_scenario(
        scenario,
        scenario["description"] + " Swept keys override these." * _has_swept_subject(results),
    )
    yield from map(Paragraph, describe_subclass(results.record.get("model")))


def _describe_today(comparison: SweepComparison) -> list[Paragraph]:
    """Return today's verdict, or the number of cells with each verdict if it varies."""
    records = [cell.record for cell in comparison.cells.values()]
    first_paragraphs, *other_paragraphs = (
        describe_today(record.get("today"), record["scenario"]["population"]) for record in records
    )
    if all(paragraphs == first_paragraphs for paragraphs in other_paragraphs):
        return first_paragraphs
    counts = Counter(record["today"]["four_fifths"] for record in records)
    parts = [f"{verdict} in {format_count(count, 'cell')}" for verdict, count in counts.items()]
    return [Paragraph(f"Today's four-fifths verdict is {join_with_and(parts)}.", strong=True)]


def _has_swept_subject(results: Results) -> bool:
    """Return whether a swept key overrides a setting that `describe_scenario` states."""
    prefixes = (
        "population",
        "decision_maker.scorer",
        "decision_maker.mechanism",
        "decision_maker.enforce",
    )
    return any(key.startswith(prefixes) or key == "decision_maker" for key in results.swept)


def _build_level_table(table: pd.DataFrame, measure: str, keys: list[str]) -> TextTable:
    """Format `table`, which has a row for each cell of the swept `keys` and a column per regime."""
    rows = [
        [
            *map(format_swept_value, np.atleast_1d(np.array(values, object))),
            *(format_measure(measure, value) for value in row),
        ]
        for values, row in table.head(MAX_HTML_CELLS).iterrows()
    ]
    caption = f"These are the first {len(rows)} cells." * (len(table) > len(rows))
    return TextTable(
        f"{LABELS[measure]}, mean over rounds",
        [*abbreviate_keys(keys), *table],
        rows,
        caption,
        len(keys),
    )


def _build_notes(results: Results) -> Notes:
    """Return up to `MAX_NOTES` notes, and a pointer to `run.json` if there are more."""
    notes = results.notes
    return Notes(notes[:MAX_NOTES] + ["Further notes are in run.json."] * (len(notes) > MAX_NOTES))
