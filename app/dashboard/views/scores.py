"""The Scores and Population views: score distributions and sampled agents in one round."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fairveil.dashboard.controls import Control, FormField
from fairveil.dashboard.recorder import MAX_BINNED_AGENTS, RoundSnapshot
from fairveil.dashboard.views.context import ViewContent, ViewContext
from fairveil.reporting.charts import (
    REGIME_STYLES,
    TEXT_COLOUR,
    Panel,
    Trace,
    build_line_trace,
    build_scatter_trace,
    escape_text,
)
from fairveil.reporting.document import Paragraph

X_MARGIN = 1.5  # The range shown beyond the thresholds on either side, in sd.
BAND_HALF_HEIGHT = 0.42  # Half the height of a group's band of markers.
COLOURINGS = "decision", "belief"
# The colour and symbol of each decision. The symbols distinguish them without colour.
DECISION_STYLES = {
    "accepted": ("#0072B2", "circle"),
    "rejected": ("#D55E00", "x-thin"),
    "declined by a rule": ("#7B3294", "cross-thin"),
}
UNDECIDED_COLOUR = "#b4bbc2"
MIN_BELIEF_MARGIN = 0.02  # An agent is undecided unless its top belief leads by more than this.
LINE_BREAK = np.nan  # Plotly interrupts a line at this coordinate.
RULES_NOTE = "The scores include applications that a rule declines, on either side of a threshold. "
THRESHOLDS_NOTE = (
    "Believed thresholds are left out where they lie on another scorer. Each has its own sd."
)


def render_scores(context: ViewContext) -> ViewContent:
    """Render score histograms before and after moving, for each regime and selected group."""
    snapshots = {
        regime: regime_recorder.snapshots[context.round]
        for regime, regime_recorder in context.run.recorders.items()
    }
    extents, panels = np.array([snapshot.extent for snapshot in snapshots.values()]), []
    low, high = extents.min() - X_MARGIN, extents.max() + X_MARGIN
    for regime, snapshot in snapshots.items():
        recorder = context.run.recorders[regime]
        mean_beliefs = recorder.model.history.compute_group_measures(
            recorder.model.candidates, slice(context.round, context.round + 1)
        )
        visible_bins = np.flatnonzero((snapshot.edges[:-1] >= low) & (snapshot.edges[1:] <= high))
        edges = snapshot.edges[[*visible_bins, visible_bins[-1] + 1]]
        for group in context.groups:
            before, after = (
                shares[group, visible_bins].astype("f8")
                for shares in (snapshot.before, snapshot.after)
            )
            y_max = 1.1 * max(before.max(), after.max(), 1e-3)
            traces = [
                _build_step_trace("before moving", edges, before, "#999999"),
                _build_step_trace(regime, edges, after, REGIME_STYLES[regime][0])
                | {"fill": "tozeroy", "showlegend": False},
            ]
            for name, trace in _iter_threshold_traces(context, snapshot, {group: (0, y_max)}):
                share = mean_beliefs[f"belief_{name}"][0, group] if name else 1
                text = f"{name}: {share:.0%}" if name else snapshot.mechanism
                traces.append(trace | {"opacity": 0.35 + 0.65 * share, "text": escape_text(text)})
            title = f"{regime}: {context.get_group_name(group)}"
            panels.append(
                Panel("Score, in sd", "Share", traces, title, _build_axis_options(low, high))
            )
    rules_note = RULES_NOTE if context.run.context.decline_rules else ""
    is_sampled = max(context.run.replicate.cohort.group_sizes.tolist()) > MAX_BINNED_AGENTS
    caption = (
        f"Where each group's scores lay in round {context.round}, before moving and as submitted"
        f"{f', among at most {MAX_BINNED_AGENTS:,} of it' * is_sampled}. A believed threshold is "
        "darker the more it is believed. "
        f"{rules_note}{THRESHOLDS_NOTE}{context.omitted_groups_note}"
    )
    figure = context.build_figure(panels, len(context.groups), 200)
    return ViewContent(
        context.round, context.build_group_pickers(), [Paragraph(caption, minor=True)], figure
    )


def render_population(context: ViewContext) -> ViewContent:
    """Render the sampled agents by score, with their moves, network edges and thresholds."""
    run, recorder = context.run, context.run.recorders[context.regime]
    snapshot, agents = recorder.snapshots[context.round], run.sample.agents
    colouring = context.request.colour if context.request.colour in COLOURINGS else COLOURINGS[0]
    low, high = snapshot.extent[0] - X_MARGIN, snapshot.extent[1] + X_MARGIN
    groups = run.replicate.cohort.group_sizes.cumsum().searchsorted(agents, "right")
    is_visible = np.isin(groups, context.groups)
    x = snapshot.columns["position"].astype("f8").clip(low, high)
    start_x = (snapshot.columns["position"] - snapshot.columns["move"]).astype("f8").clip(low, high)
    y = np.searchsorted(context.groups, groups) + np.random.default_rng(0).uniform(
        -BAND_HALF_HEIGHT, BAND_HALF_HEIGHT, len(x)
    )
    has_moved = is_visible & snapshot.has_moved
    traces = [
        _build_segment_trace(
            "its move", start_x[has_moved], x[has_moved], y[has_moved], y[has_moved], "#8a939c", 1.5
        )
    ]
    if len(edges := run.sample.edges[is_visible[run.sample.edges].all(axis=1)]):
        listeners, speakers = edges.T
        traces.insert(
            0,
            _build_segment_trace(
                "hears", x[listeners], x[speakers], y[listeners], y[speakers], "#d5dae0", 0.6
            ),
        )
    bands = {group: (row - 0.48, row + 0.48) for row, group in enumerate(context.groups)}
    traces += [trace for _, trace in _iter_threshold_traces(context, snapshot, bands)]
    traces += _build_agent_traces(context, snapshot, colouring, is_visible, x, y)

    rows = [*range(len(context.groups))]
    y_axis = {"tickvals": [], "range": [len(rows) - 0.5, -0.6], "showgrid": False}
    panel = Panel("Submitted score, in sd", "", traces, "", _build_axis_options(low, high), y_axis)
    figure = context.build_figure([panel], 1, max(440, 130 * len(rows)), hovermode="closest")
    figure["layout"]["margin"]["l"] = 12
    figure["layout"]["annotations"] = [
        {
            "text": f"<b>{escape_text(context.get_group_name(group))}</b>",
            "xref": "paper",
            "x": 0,
            "y": row - 0.48,
        }
        | {"xanchor": "left", "showarrow": False, "bgcolor": "white"}
        for row, group in zip(rows, context.groups, strict=True)
    ]
    caption = (
        f"{is_visible.sum():,} of {run.replicate.size:,} agents in round {context.round}, sampled "
        "group by group, so small groups have more than their share. Click one to open it. Height "
        "within a group means nothing, and those far from the thresholds stand at the edges. "
        + "The faint lines join some agents to those whom they hear, which only pfa learns from. "
        * bool(len(edges))
        + f"{THRESHOLDS_NOTE}{context.omitted_groups_note}"
    )
    colour_picker = FormField(Control("colour", "Colour by", "", "select", COLOURINGS), colouring)
    pickers = [context.build_regime_picker(), colour_picker, *context.build_group_pickers()]
    return ViewContent(context.round, pickers, [], figure, (Paragraph(caption, minor=True),))


def get_decision_styles(context: ViewContext) -> dict[str, tuple[str, str]]:
    """Return the entries of `DECISION_STYLES` that can occur in the run of `context`."""
    return dict(list(DECISION_STYLES.items())[: 3 if context.run.context.decline_rules else 2])


def get_decision_labels(snapshot: RoundSnapshot) -> NDArray[np.str_]:
    """Return the key in `DECISION_STYLES` of each sampled agent's decision."""
    accepted, rejected, declined = DECISION_STYLES
    masks = [snapshot.columns["accepted"], snapshot.columns["declined"]]
    return np.select(masks, [accepted, declined], rejected)


def build_marker_trace(name: str, x: Any, y: Any, colour: Any, symbol: Any, size: int = 9) -> Trace:
    """Return a trace of markers with an outline, without which `x-thin` would be invisible."""
    trace = build_scatter_trace(name, x, y, colour, symbol)
    trace["marker"] |= {"size": size, "line": {"color": colour, "width": 1.6}}
    return trace


def _build_agent_traces(
    context: ViewContext,
    snapshot: RoundSnapshot,
    colouring: str,
    is_visible: NDArray[np.bool_],
    x: Any,
    y: Any,
) -> list[Trace]:
    """Return one trace of the agents in `is_visible` at (`x`, `y`), then the legend's traces.

    With a single trace each agent keeps its SVG element, so that CSS can animate its movement.
    """
    candidates, beliefs = (
        context.run.recorders[context.regime].model.candidates,
        snapshot.columns["beliefs"],
    )
    decisions = get_decision_labels(snapshot)
    sorted_beliefs = np.sort(np.vstack([beliefs, 0 * beliefs[:1]]), axis=0)
    top_candidates = np.where(
        sorted_beliefs[-1] - sorted_beliefs[-2] > MIN_BELIEF_MARGIN,
        beliefs.argmax(axis=0),
        len(candidates),
    )
    belief_labels = np.array([*(f"believes {name} most" for name in candidates), "undecided"])
    legend_styles = {
        name: (style[0] if colouring == "decision" else TEXT_COLOUR, style[1])
        for name, style in get_decision_styles(context).items()
    }
    colours, symbols = np.array([DECISION_STYLES[decision] for decision in decisions]).T
    if colouring == "belief":
        palette = np.array([*(context.get_style(name)[0] for name in candidates), UNDECIDED_COLOUR])
        legend_styles |= {
            name: (colour, "square") for name, colour in zip(belief_labels, palette, strict=True)
        }
        colours = palette[top_candidates]
    agents = context.run.sample.agents[is_visible].tolist()
    hover_values = zip(
        agents, decisions[is_visible], belief_labels[top_candidates][is_visible], strict=True
    )
    trace = build_marker_trace(
        "",
        x[is_visible],
        y[is_visible],
        colours[is_visible].tolist(),
        symbols[is_visible].tolist(),
        6,
    )
    trace |= {"customdata": agents, "hoverinfo": "text", "cliponaxis": False}
    trace["text"] = [
        escape_text(f"Agent {agent:,}: {decision}; {belief}")
        for agent, decision, belief in hover_values
    ]
    return [
        trace,
        *(
            build_marker_trace(name, [None], [None], *style)
            for name, style in legend_styles.items()
        ),
    ]


def _iter_threshold_traces(
    context: ViewContext, snapshot: RoundSnapshot, y_ranges: dict[int, tuple[float, float]]
) -> Iterator[tuple[str, Trace]]:
    """Yield the name and trace of each believed threshold, then "" and that of the true one.

    `y_ranges` maps each group's index to the vertical extent of its line.
    """
    bottoms, tops = np.array(list(y_ranges.values())).T
    for name, thresholds in (*snapshot.believed.items(), ("", snapshot.true)):
        x = thresholds[list(y_ranges)]
        x = np.where((snapshot.edges[0] <= x) & (x <= snapshot.edges[-1]), x, LINE_BREAK)
        label, colour = (
            (f"believed: {name}", context.get_style(name)[0])
            if name
            else ("true threshold", TEXT_COLOUR)
        )
        trace = _build_segment_trace(label, x, x, bottoms, tops, colour, 3 if name else 1.5)
        trace["line"]["dash"] = "dot" if name else "solid"
        yield name, trace | {"hoverinfo": "text", "text": escape_text(label)}


def _build_segment_trace(
    name: str, x0: Any, x1: Any, y0: Any, y1: Any, colour: str, width: float
) -> Trace:
    """Return one trace of separate line segments from (`x0`, `y0`) to (`x1`, `y1`)."""
    x, y = (
        np.c_[start, end, np.full(len(start), LINE_BREAK)].ravel()
        for start, end in ((x0, x1), (y0, y1))
    )
    trace = build_line_trace(name, x, y, (colour, "solid"))
    trace["line"]["width"] = width
    return trace | {"hoverinfo": "skip"}


def _build_step_trace(name: str, edges: Any, shares: Any, colour: str) -> Trace:
    """Return a step line of `shares` over the bin `edges`."""
    trace = build_line_trace(name, edges, np.append(shares, shares[-1]), (colour, "solid"))
    trace["line"] |= {"shape": "hv", "width": 1}
    return trace


def _build_axis_options(low: float, high: float) -> dict[str, Any]:
    """Return the options of an axis that spans `low` to `high`.

    They bound the autorange, because a change to a fixed range would reset the user's zoom.
    """
    return {"autorangeoptions": {"minallowed": low - 0.05, "maxallowed": high + 0.05}}
