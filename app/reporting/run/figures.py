"""Figures of a run, in all of which a regime has the same colour and dash."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from fairveil.mechanisms.typing import Floats
from fairveil.reporting.charts import REGIME_STYLES, Panel, build_band_traces, build_figure
from fairveil.reporting.document import Figure
from fairveil.reporting.header import format_group_name
from fairveil.reporting.run.summary import LABELS, select_displayed_groups
from fairveil.scenarios.names import resolve_name
from fairveil.simulation.results.results import Results

MAIN_MEASURES = ("dp_gap", "eo_gap", "welfare", "cost", "accuracy", "belief_true")
MAX_PANELS = 12


def build_round_panel(
    label: str, by_regime: Mapping[str, tuple[Floats, Floats | None]], title: str = ""
) -> Panel:
    """Return a panel with a line for each regime, from its means and any margins by round."""
    traces = [
        trace
        for regime, (means, margins) in by_regime.items()
        for trace in build_band_traces(
            regime, np.arange(len(means)), means, margins, REGIME_STYLES[regime]
        )
    ]
    return Panel("Round", label, traces, title)


def _build_measure_panel(
    results: Results, measure: str, group: str | None = None, title: str = ""
) -> Panel:
    """Return a panel of `measure` by round, for `group` or for all agents."""
    by_regime = {
        regime: results.estimate_statistic(
            partial(Results.get_trajectories, regime=regime, measure=measure, group=group)
        )
        for regime in results.regimes
    }
    return build_round_panel(LABELS.get(measure, measure), by_regime, title)


def plot_trajectories(results: Results, measures: Sequence[str]) -> Figure:
    """Return a figure with a panel by round for each of `measures`."""
    resolved_measures = [
        resolve_name(name, results.measures, "plot", "measure") for name in measures
    ]
    return build_figure(
        [_build_measure_panel(results, measure) for measure in resolved_measures],
        hovermode="x unified",
    )


def plot_by_group(results: Results, measure: str) -> tuple[Figure, str]:
    """Return a figure of `measure` in up to `MAX_PANELS` groups, and a note on omitted groups."""
    groups, omission_note = select_displayed_groups(results.record, MAX_PANELS)
    population = results.record["scenario"]["population"]
    panels = [
        _build_measure_panel(results, measure, group, format_group_name(population, group))
        for group in groups
    ]
    for panel in panels[1:]:
        panel.y_axis["matches"] = "y"
    return build_figure(panels, hovermode="x unified"), omission_note
