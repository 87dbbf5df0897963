"""The input and output types of the view functions."""

import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fairveil.dashboard.controller import ScenarioPreset
from fairveil.dashboard.controls import Control, FormField
from fairveil.dashboard.run import InteractiveRun
from fairveil.dashboard.view_request import ViewRequest
from fairveil.reporting.charts import Panel, Style, build_figure, get_series_style
from fairveil.reporting.document import Block, Figure
from fairveil.reporting.header import format_group_name
from fairveil.reporting.run import summary

DEFAULT_GROUP_COUNT, MAX_GROUPS = 4, 12
MIN_PANEL_WIDTH = 310  # In pixels.


class ViewContent(NamedTuple):
    """A rendered view: its controls, its figure, and the blocks above and below the figure."""

    round: int
    pickers: list[FormField]
    above: list[Block]
    figure: Figure | None = None
    below: tuple[Block, ...] = ()


@dataclass
class ViewContext:
    """A run at one round, with the page's selections. An unavailable selection gets a default."""

    preset: ScenarioPreset
    run: InteractiveRun
    request: ViewRequest
    round: int = field(init=False)

    def __post_init__(self) -> None:
        """Advance the run towards the requested round, and store the round that can be shown."""
        self.round = self.run.run_until(self.request.round)

    @property
    def regime(self) -> str:
        return (
            self.request.regime
            if self.request.regime in self.run.recorders
            else self.run.main_regime
        )

    @cached_property
    def groups(self) -> list[int]:
        """The indices of the selected groups, or else of the protected, reference and largest."""
        scenario_context = self.run.context
        if selected := [
            index
            for index, name in enumerate(scenario_context.groups)
            if name in self.request.groups
        ]:
            return selected[:MAX_GROUPS]
        by_size = np.argsort(-self.run.replicate.cohort.group_sizes, kind="stable").tolist()
        by_priority = dict.fromkeys(
            [scenario_context.protected, scenario_context.reference, *by_size]
        )
        return sorted(list(by_priority)[:DEFAULT_GROUP_COUNT])

    @property
    def omitted_groups_note(self) -> str:
        """The sentence that counts the groups not shown, or an empty string."""
        return summary.describe_omitted_groups(
            len(self.run.context.groups) - len(self.groups), "other"
        )

    def get_group_name(self, group: int) -> str:
        """Return the display name of the group with index `group`."""
        population = self.run.context.scenario.population.model_dump(include={"group", "gaussian"})
        return format_group_name(population, self.run.context.groups[group])

    def get_style(self, mechanism: str) -> Style:
        """Return the line style of `mechanism`, which is the same in every view."""
        return get_series_style(self.run.mechanisms.index(mechanism))

    def build_regime_picker(self) -> FormField:
        """Return the field that selects the regime."""
        return FormField(
            Control("regime", "Regime", "", "select", tuple(self.run.recorders)), self.regime
        )

    def build_group_pickers(self) -> list[FormField]:
        """Return a list with the field that selects groups, which is empty for two groups."""
        names = tuple(self.run.context.groups)
        help_text = f"At most {MAX_GROUPS} at a time." * (len(names) > MAX_GROUPS)
        control = Control("groups", "Groups", help_text, "multiselect", names)
        return [FormField(control, [names[group] for group in self.groups])] * (len(names) > 2)

    def set_round_range(self, panels: list[Panel]) -> list[Panel]:
        """Set the x-axis of each of `panels` to span all rounds of the run, and return `panels`."""
        round_count = self.run.context.scenario.rounds
        for panel in panels:
            panel.x_axis["range"] = [-0.02 * round_count, 1.02 * round_count]
        return panels

    def build_figure(
        self, panels: list[Panel], columns: int = 2, height: int = 260, **layout: Any
    ) -> Figure:
        """Lay out `panels` in at most `columns` columns, each row `height` pixels high.

        `uirevision` and the trace IDs make Plotly keep zooms and hidden traces between rounds.
        """
        request = self.request
        columns = max(1, min(columns, request.width // MIN_PANEL_WIDTH))
        revision = (
            self.run.name,
            request.view,
            self.regime,
            self.groups,
            request.agent,
            request.pick_count,
        )
        figure = build_figure(panels, columns, height, uirevision=repr(revision), **layout)
        for trace in figure["data"]:
            trace["uid"] = f"t{zlib.crc32((trace['xaxis'] + trace['name']).encode())}"
        return figure


def get_trace_mode(rounds: Any) -> str:
    """Return the Plotly mode for a series over `rounds`. A single point needs a marker."""
    return "lines" if len(rounds) > 1 else "markers"
