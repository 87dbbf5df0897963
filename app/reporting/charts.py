"""Colours, panel layout and trace builders shared by all figures."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairveil.reporting.document import Figure

Trace = dict[str, Any]
Style = tuple[str, str]  # colour and dash

# A colour from Okabe and Ito's palette, which is safe for colour-blind readers, and a dash style.
REGIME_STYLES = {
    "unconstrained": ("#555555", "dot"),
    "public": ("#0072B2", "solid"),
    "private": ("#D55E00", "dash"),
    "pfa": ("#009E73", "solid"),
    "rawlsian": ("#CC79A7", "dashdot"),
}
# Paul Tol's palette, for series other than regimes.
COLOURS = ("#332288", "#DDAA33", "#33BBEE", "#882255", "#999933", "#44AA99", "#AA4499", "#777777")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
TEXT_COLOUR = "#1d2329"
# The buttons are listed because the default toolbar offers to upload the chart.
PLOTLY_CONFIG = {
    "displaylogo": False,
    "responsive": True,
    "modeBarButtons": [["toImage", "zoom2d", "resetScale2d"]],
}


@dataclass(frozen=True)
class Panel:
    """One subplot of a figure. `x_axis` and `y_axis` override Plotly's axis settings."""

    x_label: str
    y_label: str
    traces: list[Trace]
    title: str = ""
    x_axis: dict[str, Any] = field(default_factory=dict)
    y_axis: dict[str, Any] = field(default_factory=dict)


def escape_text(text: object) -> str:
    """Escape `text`, since Plotly interprets HTML tags and names come from the user's data."""
    return html.escape(str(text), quote=False)


def get_series_style(index: int) -> Style:
    """Return the colour and dash of the series at `index`."""
    return COLOURS[index % len(COLOURS)], DASHES[index % len(DASHES)]


def build_figure(
    panels: Sequence[Panel], columns: int = 2, height: int = 280, **layout: Any
) -> Figure:
    """Arrange `panels` in a grid of up to `columns` columns, with rows of `height` pixels.

    Traces of the same name share a legend entry, and each heat map has a separate colour bar.
    `layout` overrides Plotly's layout settings.
    """
    columns = min(columns, len(panels))
    row_count = -(-len(panels) // columns)
    has_titles = any(panel.title for panel in panels)
    has_colour_bars = any(
        trace.get("type") == "heatmap" for panel in panels for trace in panel.traces
    )
    x_spacing = (0.12 + 0.09 * has_colour_bars) * (columns > 1)
    y_spacing = (70 + 25 * has_titles) / (height * row_count)
    panel_width = (1 - x_spacing * (columns - 1)) / columns
    panel_height = (1 - y_spacing * (row_count - 1)) / row_count
    traces, legend_names, titles = [], set(), []
    for index, panel in enumerate(panels):
        left = index % columns * (panel_width + x_spacing)
        top = 1 - index // columns * (panel_height + y_spacing)
        suffix = str(index + 1) if index else ""
        for axis, other_axis, title, overrides, domain in (
            ("x", "y", panel.x_label, panel.x_axis, [left, min(left + panel_width, 1)]),
            ("y", "x", panel.y_label, panel.y_axis, [max(top - panel_height, 0), top]),
        ):
            layout[f"{axis}axis{suffix}"] = {
                "title": {"text": escape_text(title), "standoff": 6},
                "domain": domain,
                "anchor": other_axis + suffix,
                "zeroline": False,
                "automargin": True,
            } | overrides
        if panel.title:
            position = {"x": left + panel_width / 2, "y": top, "xref": "paper", "yref": "paper"}
            anchors = {"xanchor": "center", "yanchor": "bottom", "showarrow": False}
            titles.append({"text": escape_text(panel.title), **position, **anchors})
        for trace in panel.traces:
            name = trace.get("name")
            placement = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "legendgroup": name}
            if trace.get("type") == "heatmap":
                colour_bar = {
                    "x": left + panel_width,
                    "y": top - panel_height / 2,
                    "len": panel_height,
                    "thickness": 12,
                }
                placement["colorbar"] = colour_bar | trace.get("colorbar", {})
            traces.append(
                {"showlegend": bool(name) and name not in legend_names} | trace | placement
            )
            legend_names.add(name if traces[-1]["showlegend"] else None)
    full_height = height * row_count + 50
    legend = {
        "orientation": "h",
        "x": 0,
        "y": 1 + (8 + 20 * has_titles) / full_height,
        "yanchor": "bottom",
    }
    defaults = {
        "height": full_height,
        "margin": {"l": 60, "r": 20, "t": 40 + 20 * has_titles, "b": 50},
        "legend": legend | {"itemwidth": 40, "tracegroupgap": 0},
        "annotations": titles,
        # `split_panels` reads this entry.
        "meta": {"titles": [escape_text(panel.title) for panel in panels], "height": height},
        "font": {"family": "system-ui, sans-serif", "color": TEXT_COLOUR},
    }
    return {"data": traces, "layout": defaults | layout}


def build_line_trace(
    name: str, x: ArrayLike, y: ArrayLike, line_style: Style, mode: str = "lines"
) -> Trace:
    """Return a line through `x` and `y`. An empty `name` leaves it out of the legend."""
    return {
        "name": escape_text(name),
        "x": x,
        "y": y,
        "mode": mode,
        "line": {"color": line_style[0], "dash": line_style[1], "width": 2},
        "yhoverformat": ".4f",
    }


def build_band_traces(
    name: str,
    x: NDArray[Any],
    mean: NDArray[np.float64],
    margin: NDArray[np.float64] | None,
    line_style: Style,
) -> list[Trace]:
    """Return a line through `mean`, in a band of ± `margin` wherever that is finite."""
    margin = np.full(len(mean), np.nan) if margin is None else margin
    finite_indices = np.flatnonzero(np.isfinite(margin))
    band = {
        "name": escape_text(name),
        "x": np.append(x[finite_indices], x[finite_indices[::-1]]),
        "y": np.append((mean + margin)[finite_indices], (mean - margin)[finite_indices[::-1]]),
        "mode": "lines",
        "fill": "toself",
        "fillcolor": line_style[0],
        "opacity": 0.12,
        "line": {"width": 0},
        "hoverinfo": "skip",
        "showlegend": False,
    }
    return [band] * bool(len(finite_indices)) + [
        build_line_trace(name, x, mean, line_style, "lines+markers" if len(x) < 12 else "lines")
    ]


def build_scatter_trace(
    name: str, x: ArrayLike, y: ArrayLike, colour: str, symbol: Any = "circle"
) -> Trace:
    """Return markers at `x` and `y`."""
    marker = {"color": colour, "size": 11, "symbol": symbol, "line": {"color": "white", "width": 1}}
    return {"name": escape_text(name), "x": x, "y": y, "mode": "markers", "marker": marker}


def build_error_bars(value: Any, low: Any, high: Any) -> dict[str, Any]:
    """Return Plotly's settings for error bars from `low` to `high` around `value`."""
    below, above = np.subtract(value, low), np.subtract(high, value)
    return {"array": above, "arrayminus": below, "thickness": 1.2, "width": 3, "color": TEXT_COLOUR}


def build_heat_map_trace(x: ArrayLike, y: ArrayLike, z: ArrayLike, **options: Any) -> Trace:
    """Return a heat map of `z`, of shape (len(y), len(x)). `options` override its settings."""
    return {"type": "heatmap", "x": x, "y": y, "z": z, "colorscale": "Cividis"} | options


def to_plotly(figure: Figure) -> Any:
    """Convert `figure` to a `plotly.graph_objects.Figure`."""
    import plotly.graph_objects as go

    return go.Figure(figure).update_layout(template="none")
