"""Figures of a sweep: lines over one swept key, and heat maps over two."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.reporting.charts import (
    REGIME_STYLES,
    TEXT_COLOUR,
    Panel,
    build_band_traces,
    build_error_bars,
    build_figure,
    build_heat_map_trace,
    build_line_trace,
    escape_text,
)
from fairveil.reporting.criteria import Criterion
from fairveil.reporting.document import Figure
from fairveil.reporting.effects import format_effect
from fairveil.reporting.run.figures import MAIN_MEASURES
from fairveil.reporting.run.summary import LABELS
from fairveil.scenarios.names import resolve_name
from fairveil.simulation.results.results import Results

HEAT_MAP_MEASURES = ("dp_gap", "welfare", "cost")
MAX_ANNOTATED_CELLS = 6  # per axis of a heat map; with more, the values do not fit
VERDICT_SCALE = [[0, "#EEAA66"], [0.5, "#EEEEEE"], [1, "#99BBEE"]]  # worse, inconclusive, better
EffectsByRegime = Mapping[str, Mapping[tuple[Any, ...], Effect]]


def abbreviate_keys(keys: Sequence[str]) -> list[str]:
    """Return the shortest unique dotted suffix of each of `keys`.

    A key below `by_group` keeps at least two parts, since its last one is only a group's name.
    """
    names = []
    for key in keys:
        parts = key.split(".")
        suffixes = (
            ".".join(parts[-count:]) for count in range(1 + ("by_group" in parts), len(parts) + 1)
        )
        names.append(
            next(
                (
                    suffix
                    for suffix in suffixes
                    if sum(f".{other_key}".endswith(f".{suffix}") for other_key in keys) == 1
                ),
                key,
            )
        )
    return names


def plot_difference_lines(results: Results, effects: EffectsByRegime, label: str) -> Figure:
    """Return a panel for each regime, of its `effects` over the only swept key."""
    (key,) = results.swept
    values, x, axis = _build_axis(results, key)
    panels = []
    for regime, by_cell in effects.items():
        value, low, high = np.transpose(
            [by_cell.get((key_value,), Effect(np.nan)) for key_value in values]
        )
        trace = build_line_trace("", x, value, REGIME_STYLES[regime], "lines+markers")
        y_axis = {"zeroline": True, "zerolinecolor": TEXT_COLOUR, "rangemode": "tozero"}
        panels.append(
            Panel(
                key,
                label,
                [trace | {"error_y": build_error_bars(value, low, high)}],
                regime,
                axis,
                y_axis,
            )
        )
    return build_figure(panels, height=240)


def plot_difference_maps(
    results: Results, effects: EffectsByRegime, criteria: Mapping[tuple[Any, ...], Criterion]
) -> Figure:
    """Return a heat map for each regime, of the verdicts on its `effects` over two swept keys.

    `criteria` has an entry for each finished cell.
    """
    (y_key, rows), (x_key, columns) = results.swept.items()
    y, x = (
        [escape_text(format_swept_value(value)) for value in values] for values in (rows, columns)
    )
    panels, category_axis = [], {"type": "category", "showgrid": False}
    for regime, by_cell in effects.items():
        sign_by_cell, text_by_cell = {}, {}
        for key, effect in by_cell.items():
            measure, sign, material_size = criteria[key]
            sign_by_cell[key] = sign * effect.get_sign(material_size)
            text_by_cell[key] = format_effect(effect, measure).replace("±", "<br>±")
        signs: Any = [[sign_by_cell.get((row, column)) for column in columns] for row in rows]
        text = [[text_by_cell.get((row, column), "failed") for column in columns] for row in rows]
        annotation = (
            {"texttemplate": "%{text}"} if max(len(x), len(y)) <= MAX_ANNOTATED_CELLS else {}
        )
        trace = build_heat_map_trace(
            x, y, signs, colorscale=VERDICT_SCALE, zmin=-1, zmax=1, showscale=False, text=text,
            xgap=2, ygap=2, hovertemplate="%{y}, %{x}: %{text}<extra></extra>", **annotation,
        )  # fmt: skip
        panels.append(Panel(x_key, y_key, [trace], regime, category_axis, category_axis))
    return build_figure(panels, height=300)


def plot_sweep(results: Results, measures: Sequence[str]) -> Figure:
    """Return a figure of `measures`, or of the default ones if that is empty."""
    resolved_measures = [
        resolve_name(name, results.measures, "plot", "measure") for name in measures
    ]
    if len(results.swept) == 1:
        levels = estimate_levels(results, list(dict.fromkeys(resolved_measures or MAIN_MEASURES)))
        return plot_level_lines(results, next(iter(results.swept)), levels)
    return plot_level_maps(results, resolved_measures or HEAT_MAP_MEASURES)


def estimate_levels(results: Results, measures: Sequence[str]) -> pd.DataFrame:
    """Return the `mean` and `margin` of each of `measures`, indexed by swept keys and regime."""

    def get_means(cell: Results) -> Any:
        """Return the means over rounds in `cell`, with shape (replicates, regimes, measures)."""
        means = cell.by_replicate("mean").reindex(columns=measures)
        return np.stack([means.loc[regime].to_numpy() for regime in cell.regimes], axis=1)

    rows = {}
    for values, cell in results.cells():
        for regime, *estimates in zip(
            cell.regimes, *cell.estimate_statistic(get_means), strict=True
        ):
            rows[*values.values(), regime] = np.concatenate(estimates)
    index = pd.MultiIndex.from_tuples(rows, names=[*results.swept, "regime"])
    columns = pd.MultiIndex.from_product([["mean", "margin"], measures])
    return pd.DataFrame(list(rows.values()), index, columns)


def plot_level_lines(results: Results, key: str, levels: pd.DataFrame) -> Figure:
    """Return a panel over the swept `key` for each measure in `levels`, from `estimate_levels`."""
    values, x, axis = _build_axis(results, key)
    if other_keys := [name for name in results.swept if name != key]:
        # Keep only the values of `other_keys` that finished for the most values of `key`, so that a
        # failed cell does not bias the means.
        counts = levels.index.to_frame(index=False).groupby(other_keys)[key].transform("nunique")
        levels = levels[(counts == counts.max()).to_numpy()]
    # Cells share their sample, so the mean of their margins bounds the margin of their mean.
    levels = levels.groupby(["regime", key]).mean()
    panels = []
    for measure in levels["mean"]:
        traces = []
        for regime in (name for name in results.regimes if name in levels.index):
            means, margins = (
                levels.loc[regime].xs(measure, axis=1, level=1).reindex(values).to_numpy().T
            )
            traces += build_band_traces(regime, x, means, margins, REGIME_STYLES[regime])
        panels.append(Panel(key, LABELS.get(measure, measure), traces, x_axis=axis))
    return build_figure(panels, hovermode="x unified")


def plot_level_maps(results: Results, measures: Sequence[str]) -> Figure:
    """Return heat maps of `measures` over the first two swept keys, with one scale per measure."""
    y_key, x_key = list(results.swept)[:2]
    means = results.summary("mean").groupby(["regime", y_key, x_key]).mean()
    y, x = (
        [escape_text(format_swept_value(value)) for value in results.swept[key]]
        for key in (y_key, x_key)
    )
    panels, category_axis = [], {"type": "category"}
    for measure in measures:
        options = {"zmin": means[measure].min(), "zmax": means[measure].max()}
        if len(x) <= MAX_ANNOTATED_CELLS and len(y) <= MAX_ANNOTATED_CELLS:
            options["texttemplate"] = "%{z:,.4~r}" if measure == "profit" else "%{z:.3f}"
        for regime in results.regimes:
            table: pd.DataFrame = means[measure].loc[regime].unstack(x_key)
            z = table.reindex(index=results.swept[y_key], columns=results.swept[x_key]).to_numpy()
            title = f"{LABELS.get(measure, measure)}: {regime}"
            panels.append(
                Panel(
                    x_key,
                    y_key,
                    [build_heat_map_trace(x, y, z, **options)],
                    title,
                    category_axis,
                    category_axis,
                )
            )
    return build_figure(panels, height=300)


def _build_axis(results: Results, key: str) -> tuple[list[Any], Any, dict[str, Any]]:
    """Return the ordered values of the swept `key`, their coordinates, and the axis settings."""
    values = results.swept[key]
    if isinstance(values[0], str):
        return values, np.array(list(map(escape_text, values))), {"type": "category"}
    values = sorted(values)
    axis: dict[str, Any] = {"type": "log"} if 0 < 20 * values[0] <= values[-1] else {}
    if len(values) < 9:
        axis |= {"tickvals": values, "ticktext": list(map(format_swept_value, values))}
    return values, np.array(values), axis


def format_swept_value(value: Any) -> str:
    """Format a swept `value`, with up to 10 significant digits if it is a number."""
    return value if isinstance(value, str) else f"{value:.10g}"
