"""The audit's figures. The first five are Rawls Figures 2 to 6, on the user's data."""

from collections.abc import Callable

import numpy as np

from fairveil.auditing.driver_report import has_drivers, plot_drivers
from fairveil.auditing.results import AuditResults
from fairveil.reporting.charts import (
    COLOURS,
    TEXT_COLOUR,
    Panel,
    build_error_bars,
    build_figure,
    build_heat_map_trace,
    build_line_trace,
    build_scatter_trace,
    escape_text,
    get_series_style,
)
from fairveil.reporting.document import Figure
from fairveil.reporting.run.summary import GAP_BY_CONSTRAINT, LABELS

METHODS = (
    "baseline",
    "blind",
    "blind_proxies",
    "thresholds",
    "randomised",
    "maximin",
    "fair_scorer",
    "alternative",
)
SYMBOLS = ("circle", "square", "diamond", "star", "x", "triangle-up", "cross", "hexagon")
GROUP_RATES = ("acceptance", "accuracy", "precision", "tpr", "fpr", "fnr")
MAX_GROUPS, MAX_FEATURES = 8, 15


def _create_markers(method: str, x: object, y: object) -> dict[str, object]:
    """Return a scatter trace with `method`'s colour and symbol."""
    index = METHODS.index(method)
    return build_scatter_trace(method, x, y, COLOURS[index], SYMBOLS[index])  # type: ignore[arg-type]


def plot_groups(results: AuditResults) -> Figure:
    """Plot each group's rates under the baseline, with 95% intervals."""
    table, bars, rates = (
        results.get_group_metrics("baseline"),
        [],
        results.filter_available_metrics(GROUP_RATES),
    )
    for index, group in enumerate(results.list_largest_groups(MAX_GROUPS)):
        value, low, high = table.loc[group].loc[rates].to_numpy().T
        bars.append({
            "type": "bar",
            "name": escape_text(results.format_group(group)),
            "x": [LABELS[rate] for rate in rates],
            "y": value,
            "error_y": build_error_bars(value, low, high),
            "marker": {"color": COLOURS[(index + 1) % len(COLOURS)]},
        })  # fmt: skip
    return build_figure([Panel("Measure", "Rate under the baseline", bars)], height=320)


def plot_landscape(results: AuditResults) -> Figure:
    """Plot accuracy and the DP gap over the protected and the reference group's thresholds."""
    record, surface = results.record, results.record["landscape"]
    protected, reference, axis = surface["protected"], surface["reference"], surface["thresholds"]
    share = protected["size"] / (protected["size"] + reference["size"])
    accuracy = np.add.outer(
        np.multiply(reference["accuracy"], 1 - share), np.multiply(protected["accuracy"], share)
    )
    gap = np.abs(np.subtract.outer(reference["acceptance"], protected["acceptance"]))
    thresholds = results.thresholds.clip(axis[0], axis[-1])[
        [record["protected"], record["reference"]]
    ]
    markers = [
        _create_markers(method, *thresholds.loc[method].to_numpy()[:, None])
        for method in ("baseline", "thresholds", "maximin")
        if method in thresholds.index
    ]
    x, y = (
        f"Threshold for {results.format_group(group)}"
        for group in (record["protected"], record["reference"])
    )
    limits = {"range": [axis[0], axis[-1]]}
    return build_figure(
        [
            Panel(
                x,
                y,
                [build_heat_map_trace(axis, axis, z, colorscale="Greys"), *markers],
                title,
                limits,
                limits,
            )
            for title, z in (("Accuracy", accuracy), ("DP gap", gap))
        ],
        height=400,
    )


def plot_methods(results: AuditResults) -> Figure:
    """Plot each method's main metrics on the same rows, with 95% intervals."""
    results, panels = results.get_paired_results(), []
    for metric in results.filter_available_metrics(
        dict.fromkeys([*results.relevant_gaps[::-1], "accuracy", "impact_ratio", "acceptance"])
    ):
        traces = []
        for method in results.methods:
            value, low, high = np.array(results.estimate(method, metric))[:, None]
            traces.append(
                _create_markers(method, value, [method])
                | {"error_x": build_error_bars(value, low, high), "showlegend": False}
            )
        panels.append(Panel(LABELS[metric], "", traces, y_axis={"autorange": "reversed"}))
    return build_figure(panels, height=250)


def plot_frontier(results: AuditResults) -> Figure:
    """Plot accuracy against the gap, on the training and on the held-out rows."""
    gap = GAP_BY_CONSTRAINT.get(results.record["settings"]["constraint"], "dp_gap")
    panels = []
    for prefix, title in (("training_", "On the rows that were fitted"), ("", "On the test rows")):
        traces = []
        for name, label, line_style in (
            ("frontier", "group thresholds", (TEXT_COLOUR, "solid")),
            ("penalty_frontier", "one constrained scorer", (COLOURS[-2], "dash")),
            ("feature_frontier", "leaving features out", (COLOURS[-1], "dot")),
        ):
            if len(curve := results.table(name)):
                x, y = curve[prefix + gap].to_numpy(), curve[prefix + "accuracy"].to_numpy()
                parameter = curve.columns[0]
                hover = {"text": [f"{parameter} {value:.3g}" for value in curve[parameter]]}
                traces.append(build_line_trace(label, x, y, line_style, "lines+markers") | hover)
        for method, row in results.summary().iterrows() if not prefix else ():
            traces.append(_create_markers(method, [row[gap]], [row["accuracy"]]))
        panels.append(Panel(LABELS[gap], "Accuracy", traces, title))
    return build_figure(panels, height=360)


def plot_bootstrap(results: AuditResults) -> Figure:
    """Plot the bootstrap distributions of the gaps and of the impact ratio."""
    panels = [
        Panel(
            LABELS[metric],
            "Share of resamples",
            [
                build_line_trace(
                    method, histogram["middles"], shares, get_series_style(METHODS.index(method))
                )
                for method, shares in histogram["shares"].items()
                if method in ("baseline", "blind_proxies", "thresholds")
            ],
        )
        for metric, histogram in results.record["bootstrap"].items()
    ]
    return build_figure(panels, columns=3)


def plot_calibration(results: AuditResults) -> Figure:
    """Plot the baseline's calibration curve for each group."""
    curves = results.record["calibration"]
    traces = [build_line_trace("perfect", [0, 1], [0, 1], (COLOURS[-1], "dot"))] + [
        build_line_trace(
            results.format_group(group),
            curves[group]["predicted"],
            curves[group]["observed"],
            get_series_style(index + 1),
            "lines+markers",
        )
        for index, group in enumerate(results.list_largest_groups(MAX_GROUPS))
        if group in curves
    ]
    return build_figure([Panel("Predicted chance", "Observed share", traces)], height=320)


def plot_proxies(results: AuditResults) -> Figure:
    """Plot the features with the most mutual information with the group, by treatment."""
    ranking = results.table("proxies")[:MAX_FEATURES]
    names = [escape_text(name) for name in ranking["feature"]]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": treatment,
            "x": features["bits"].to_numpy(),
            "y": [names[index] for index in features.index],
            "marker": {
                "color": COLOURS[("drop", "residualise", "coarsen", "keep").index(treatment)]
            },
        }
        for treatment, features in ranking.groupby("treatment", sort=False)
    ]
    order = {"type": "category", "categoryarray": names[::-1], "dtick": 1}
    panel = Panel("Mutual information with the group, in bits", "Feature", bars, y_axis=order)
    return build_figure([panel], height=100 + 22 * len(names))


def plot_sensitivity(results: AuditResults) -> Figure:
    """Plot accuracy, the DP gap and the group's AUC against the number of dropped proxies."""
    curve = results.table("sensitivity")
    hover = {
        "text": [
            escape_text(f"cut {row.cut:.3g}, without {row.last_dropped or 'any'}")
            for row in curve.itertuples()
        ]
    }
    labels = {"accuracy": "Accuracy", "dp_gap": "DP gap", "group_auc": "AUC for the group"}
    x = curve["dropped"].to_numpy()
    panels = [
        Panel(
            "Proxies dropped",
            label,
            [
                build_line_trace(
                    "", x, curve[name].to_numpy(), get_series_style(0), "lines+markers"
                )
                | hover
            ],
        )
        for name, label in labels.items()
    ]
    return build_figure(panels, columns=3)


def plot_loss(results: AuditResults) -> Figure:
    """Plot the momentum solver's training and validation loss by step."""
    curve = results.table("loss")
    traces = [
        build_line_trace(
            name, curve["step"].to_numpy() + 1, curve[name].to_numpy(), get_series_style(index)
        )
        for index, name in enumerate(("training", "validation"))
    ]
    return build_figure([Panel("Step", "Mean log loss", traces, x_axis={"type": "log"})])


# By the `name` argument of `Audit.plot`.
PLOTTERS = {
    "groups": plot_groups,
    "landscape": plot_landscape,
    "methods": plot_methods,
    "frontier": plot_frontier,
    "bootstrap": plot_bootstrap,
    "drivers": plot_drivers,
    "calibration": plot_calibration,
    "proxies": plot_proxies,
    "sensitivity": plot_sensitivity,
    "loss": plot_loss,
}


def get_available_plotters(results: AuditResults) -> dict[str, Callable[[AuditResults], Figure]]:
    """Return the `PLOTTERS` that have data: in the tables, or under their name in the record."""
    has_data = {"groups": True, "methods": True, "drivers": has_drivers(results)}
    return {
        name: plotter
        for name, plotter in PLOTTERS.items()
        if has_data.get(name, results.record.get(name))
    }
