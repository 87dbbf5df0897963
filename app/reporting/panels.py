"""Splitting of a figure into separate panels and a legend, so that a page can reflow them."""

from html import unescape
from typing import Any, NamedTuple

import numpy as np

from fairveil.reporting.document import Figure

SVG_DASH_ARRAYS = {"dash": "6 4", "dot": "2 3", "dashdot": "7 3 2 3", "longdash": "10 4"}
GLYPHS = {
    "circle": "●", "square": "■", "diamond": "◆", "cross": "✚", "x": "✖", "triangle-up": "▲",
    "star": "★", "hexagon": "⬢", "circle-open": "○",
}  # fmt: skip


class LegendEntry(NamedTuple):
    """An entry of a legend: a line with the SVG dash array `dashes`, or else a marker `glyph`."""

    name: str
    colour: str
    dashes: str
    glyph: str


def build_legend(figure: Figure) -> list[LegendEntry]:
    """Return an entry for each trace of `figure` that appears in its legend."""
    entries = []
    for trace in figure["data"]:
        if not trace["showlegend"]:
            continue
        name, marker = unescape(trace["name"]), trace.get("marker", {})
        if line := trace.get("line"):
            entries.append(
                LegendEntry(name, line["color"], SVG_DASH_ARRAYS.get(line["dash"], ""), "")
            )
        else:
            entries.append(
                LegendEntry(name, marker["color"], "", GLYPHS[marker.get("symbol", "square")])
            )
    return entries


def split_panels(figure: Figure) -> list[tuple[str, Figure]]:
    """Return the title of each panel of `figure`, and that panel as a figure without a legend."""
    layout, panels = figure["layout"], []
    metadata = layout["meta"]
    shared_layout = {key: layout[key] for key in ("font", "hovermode") if key in layout}
    shared_layout |= {
        "height": metadata["height"],
        "showlegend": False,
        "margin": {"l": 50, "r": 12, "t": 8, "b": 44},
    }
    shares_y_axis = any(
        "matches" in axis for key, axis in layout.items() if key.startswith("yaxis")
    )
    y_range = _compute_y_range(figure["data"]) if shares_y_axis else {}
    for index, title in enumerate(metadata["titles"]):
        suffix = str(index + 1) if index else ""
        traces = [
            _drop_keys(trace, "xaxis", "yaxis", "colorbar")
            for trace in figure["data"]
            if trace["xaxis"] == f"x{suffix}"
        ]
        x, y = (
            _drop_keys(layout[f"{dimension}axis{suffix}"], "domain", "anchor", "matches")
            for dimension in "xy"
        )
        panels.append(
            (
                unescape(title),
                {"data": traces, "layout": shared_layout | {"xaxis": x, "yaxis": y | y_range}},
            )
        )
    return panels


def _drop_keys(mapping: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Return a copy of `mapping` without `keys`."""
    return {key: value for key, value in mapping.items() if key not in keys}


def _compute_y_range(traces: list[dict[str, Any]]) -> dict[str, Any]:
    """Return axis settings whose range covers the finite y values of `traces`, with 5% padding."""
    values = np.concatenate([trace["y"] for trace in traces])
    if not len(values := values[np.isfinite(values)]):
        return {}
    padding = 0.05 * np.ptp(values) + 1e-6
    return {"range": [values.min() - padding, values.max() + padding]}
