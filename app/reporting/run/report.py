"""The document of a run: its conclusion, the uncertainty, a figure, and then the details."""

from collections.abc import Iterator

from fairveil.reporting import html
from fairveil.reporting.document import Block, Chart, Heading, Notes, Paragraph, TableGroup
from fairveil.reporting.header import describe_scenario, describe_subclass
from fairveil.reporting.overview import Overview
from fairveil.reporting.run import figures, group_impact, summary
from fairveil.reporting.run.conclusion import RunConclusion
from fairveil.reporting.run.feature_changes import build_feature_change_tables
from fairveil.reporting.sweep.report import build_brief_sweep_report, build_full_sweep_report
from fairveil.simulation.results.results import Results
from fairveil.simulation.results.run_tables import Period

PERIODS: tuple[Period, ...] = ("mean", "last")
BAND_CAPTION = (
    "Means over the replicates, with their 95% intervals shaded. Round 0 is before anyone moves, "
    "under the hard rule."
)


def build_brief_report(results: Results) -> Iterator[Block]:
    """Yield the blocks of the terminal summary of a run or a sweep."""
    if results.swept:
        yield from build_brief_sweep_report(results)
        return
    conclusion = RunConclusion(results)
    yield from _build_introduction(results, conclusion)
    yield Overview(results, "mean").create_brief_table(conclusion.gap)
    yield Notes([*summary.collect_small_group_notes(results), *results.notes])


def build_full_report(results: Results) -> Iterator[Block]:
    """Yield the blocks of the full report of a run or a sweep."""
    if results.swept:
        yield from build_full_sweep_report(results)
        return
    conclusion = RunConclusion(results)
    yield from _build_introduction(results, conclusion)
    yield from conclusion.build_charts()
    yield Overview(results, "mean").create_brief_table(conclusion.gap)
    yield Notes([*summary.collect_small_group_notes(results), *results.notes])
    if len(results.regimes) > 1:
        yield Heading("Who gains and who pays")
        yield from group_impact.build_group_impact_tables(results)
    if change_tables := build_feature_change_tables(results):
        yield Heading("What people did")
        yield from change_tables
    yield Heading("The regimes side by side")
    yield from map(Paragraph, summary.describe_setup(results))
    periods = PERIODS if results.record["scenario"]["rounds"] > 1 else PERIODS[-1:]
    yield TableGroup([Overview(results, over).create_full_table() for over in periods])
    if len(results.regimes) > 1:
        yield TableGroup([summary.build_difference_table(results, over) for over in periods])
    optional_measures = [
        name for name in ("bad_rate", *summary.OPTIONAL_LABELS) if name in results.measures
    ]
    yield Heading("Round by round")
    yield Chart(
        figures.plot_trajectories(results, [*figures.MAIN_MEASURES, *optional_measures]),
        BAND_CAPTION,
    )
    for measure in ("acceptance", *(name for name in optional_measures if name == "score_change")):
        figure, omission_note = figures.plot_by_group(results, measure)
        yield Heading(f"{summary.LABELS[measure]} by group")
        yield Chart(figure, BAND_CAPTION + omission_note)


def render_report(results: Results) -> str:
    """Return the content of `report.html` for `results`."""
    record = results.record
    return html.render_page(
        "Disclosure regimes compared",
        build_full_report(results),
        record["scenario"],
        record["versions"],
    )


def _build_introduction(results: Results, conclusion: RunConclusion) -> Iterator[Block]:
    """Yield the conclusion, its uncertainty and a description of the scenario."""
    scenario, groups = results.record["scenario"], results.record["groups"]
    yield from conclusion.build_paragraphs()
    yield conclusion.describe_uncertainty()
    sentences = [
        f"{sum(group['agents'] for group in groups.values()):,} agents.",
        *describe_subclass(results.record.get("model")),
        *summary.describe_interactions(scenario),
        scenario["description"],
    ]
    yield describe_scenario(scenario, " ".join(sentences))
