"""The Rounds, Answer and Beliefs views."""

import numpy as np

from fairveil.agents.stages.decision import MIN_MOVE
from fairveil.dashboard.views.context import ViewContent, ViewContext, get_trace_mode
from fairveil.reporting.charts import Panel, build_line_trace
from fairveil.reporting.document import Block, Notes, Paragraph, TextTable
from fairveil.reporting.formatting import format_by_group, format_measure
from fairveil.reporting.header import describe_scenario
from fairveil.reporting.overview import Overview
from fairveil.reporting.run import figures, group_impact, summary
from fairveil.reporting.run.conclusion import RunConclusion
from fairveil.scenarios.regimes import REGIMES

TABLE_METRICS = (
    "dp_gap",
    "eo_gap",
    "acceptance",
    "welfare",
    "cost",
    "accuracy",
    "moved",
    "belief_true",
)
INTERVALS_HINT = "For intervals, download the scenario, raise its replicates and use fairveil run."


def render_rounds(context: ViewContext) -> ViewContent:
    """Render each regime's metrics by round, and a table of those of the current round."""
    run, round_slice = context.run, slice(context.round + 1)
    metrics = {
        regime: recorder.model.history.compute_measures(round_slice)
        for regime, recorder in run.recorders.items()
    }
    extra_metrics = [
        name for name in ("bad_rate", *summary.OPTIONAL_LABELS) if name in metrics[run.main_regime]
    ]
    panels = [
        figures.build_round_panel(
            summary.LABELS[name],
            {regime: (values[name], None) for regime, values in metrics.items()},
        )
        for name in (*figures.MAIN_MEASURES, *extra_metrics)
    ]
    rows = [
        [
            summary.LABELS[name],
            *(format_measure(name, values[name][-1]) for values in metrics.values()),
        ]
        for name in (*TABLE_METRICS, *extra_metrics)
    ]
    sizes = zip(run.context.groups, run.replicate.cohort.group_sizes, strict=True)
    caption = (
        f"{run.replicate.size:,} agents "
        f"({format_by_group({group: f'{size:,}' for group, size in sizes})}), in "
        f"one replicate. Round 0 is before anyone moves. A gain under {MIN_MOVE:g} sd does "
        f"not count as having moved. {INTERVALS_HINT}"
    )
    figure = context.build_figure(
        context.set_round_range(panels), height=210, hovermode="x unified"
    )
    table = TextTable(f"Round {context.round}", ["", *metrics], rows, caption)
    return ViewContent(context.round, [], [], figure, (table,))


def render_answer(context: ViewContext) -> ViewContent:
    """Render the conclusion that `fairveil run` would print for a run ending at this round."""
    if not context.round:
        return ViewContent(0, [], [Paragraph("Nobody has moved yet. Play a round for an answer.")])
    results, scenario_context = context.run.collect_results(context.round), context.run.context
    conclusion, scenario = RunConclusion(results), results.record["scenario"]
    groups = [scenario_context.groups[group] for group in context.groups]
    blocks: list[Block] = [
        Paragraph(f"{conclusion.describe_uncertainty().text} {INTERVALS_HINT}", minor=True),
        *conclusion.build_paragraphs(groups),
        describe_scenario(scenario, " ".join(summary.describe_interactions(scenario))),
        Overview(results, "mean").create_brief_table(conclusion.gap, groups),
        *group_impact.build_group_impact_tables(results),
        Notes([
            *summary.collect_small_group_notes(results),
            *(note for note in results.notes if note not in scenario_context.population.notes),
        ]),
    ]  # fmt: skip
    return ViewContent(context.round, context.build_group_pickers(), blocks)


def render_beliefs(context: ViewContext) -> ViewContent:
    """Render each group's mean beliefs by round, for all agents and for those who move."""
    recorder, rounds, panels = (
        context.run.recorders[context.regime],
        np.arange(context.round + 1),
        [],
    )
    mean_beliefs = recorder.model.history.compute_group_measures(
        recorder.model.candidates, slice(context.round + 1)
    )
    for group in context.groups:
        for prefix, subset_label in (("", "everyone"), ("mover_", "those who move")):
            traces = [
                build_line_trace(
                    name,
                    rounds,
                    mean_beliefs[f"{prefix}belief_{name}"][:, group],
                    context.get_style(name),
                    get_trace_mode(rounds),
                )
                for name in recorder.model.candidates
            ]
            title = f"{context.get_group_name(group)}: {subset_label}"
            panels.append(Panel("Round", "Mean belief", traces, title, y_axis={"range": [0, 1.03]}))
    caption = (
        f"{context.regime}: {REGIMES[context.regime].description} Under it, the mechanism in round "
        f"{context.round} is {recorder.snapshots[context.round].mechanism}. Beliefs are those held "
        "after each round. An agent far from every threshold learns nothing."
        f"{context.omitted_groups_note}"
    )
    pickers = [context.build_regime_picker(), *context.build_group_pickers()]
    figure = context.build_figure(context.set_round_range(panels))
    return ViewContent(context.round, pickers, [Paragraph(caption, minor=True)], figure)
