"""Curves of accuracy against the gap, and the metrics at each of their points."""

import numpy as np

from fairveil.auditing.mitigations import MitigationFitter, decide_rows
from fairveil.auditing.record import GroupCurves, LandscapeRecord, Records
from fairveil.mechanisms.metrics.confusion import (
    Counts,
    compute_gap,
    compute_gaps,
    compute_rates,
    safe_divide,
    tabulate_decisions,
)
from fairveil.mechanisms.typing import Bools
from fairveil.scenarios.tables.table import Table

FRONTIER_POINTS = 12
LANDSCAPE_POINTS = 61


def count_confusion(rows: Table, accepted: Bools) -> Counts:
    """Return each group's weighted confusion counts for the decisions `accepted`."""
    return tabulate_decisions(
        rows.groups, rows.outcomes, accepted, len(rows.group_names), rows.weights
    )


def summarise_counts(counts: Counts, compared: Bools, prefix: str = "") -> dict[str, float]:
    """Return the overall rates, and the gaps over the `compared` groups, as `prefix` + name."""
    compared_counts = counts[compared]
    all_gaps = compute_gaps(compared_counts) | {"tpr_gap": compute_gap(compared_counts, "tpr_gap")}
    metrics = compute_rates(counts.sum(axis=0), ["accuracy", "acceptance"]) | {
        name: all_gaps[name] for name in ("dp_gap", "tpr_gap", "pp_gap", "eo_gap")
    }
    return {prefix + name: float(value) for name, value in metrics.items()}


def measure_decisions(
    fitter: MitigationFitter, rows: Table, accepted: Bools, prefix: str = ""
) -> dict[str, float]:
    """Return `summarise_counts` for the decisions `accepted` on `rows`, and any profit."""
    compared = rows.find_compared_groups(fitter.settings)
    metrics = summarise_counts(count_confusion(rows, accepted), compared, prefix)
    if economics := fitter.settings.economics:
        returns = np.where(rows.labels, economics.gain, -economics.loss) * accepted
        returns *= 1 if rows.exposures is None else rows.exposures
        is_labelled = np.ones(len(returns), bool) if rows.labelled is None else rows.labelled
        weights = is_labelled * (1.0 if rows.weights is None else rows.weights)
        metrics[prefix + "profit"] = float(safe_divide(returns @ weights, weights.sum()))
    return metrics


def compute_tolerance_frontier(fitter: MitigationFitter, held_out: Table) -> Records:
    """Return the metrics of the best group thresholds at each of a range of tolerances.

    Each point is optimal on the tuning rows, so the ``training_`` columns are a Pareto frontier.
    """
    optimizer, constraint = fitter.optimizer, fitter.constraint
    points: dict[bytes, dict[str, float]] = {}
    unconstrained = optimizer.find_optimum(constraint, len(constraint.rates))
    assert unconstrained
    max_tolerance = 0.1 if constraint.maximin else unconstrained.gap
    scores = fitter.scorer.score(held_out.features)
    for tolerance in sorted(
        {fitter.requested_tolerance, *np.linspace(0, max_tolerance, FRONTIER_POINTS).tolist()}
    ):
        if fit := optimizer.find_optimum(constraint, tolerance):
            point = {"tolerance": tolerance} | summarise_counts(
                fit.counts, optimizer.compared, "training_"
            )
            policy = fitter.create_policy(fitter.scorer, fit.thresholds)
            point |= measure_decisions(fitter, held_out, decide_rows(policy, held_out, scores))
            points.setdefault(fit.thresholds.tobytes(), point)
    return list(points.values())


def compute_landscape(fitter: MitigationFitter, pair: tuple[int, int]) -> LandscapeRecord:
    """Return the data of Rawls Figure 3, on the tuning rows, for the two groups in `pair`.

    Each group's rates depend on its own threshold alone, so two curves determine the surface.
    """
    scale = fitter.scale
    bounds = (
        (0, 1)
        if scale.probability
        else scale.to_user(np.quantile(fitter.tuning_scores, [0.002, 0.998]))
    )
    thresholds = np.linspace(min(bounds), max(bounds), LANDSCAPE_POINTS)

    def compute_curves(group: int) -> GroupCurves:
        """Return `group`'s rates at each of `thresholds`."""
        points = fitter.optimizer.groups[group]
        counts = np.array(
            [points.get_counts(points.find_point(x)) for x in scale.to_internal(thresholds)]
        )
        curves = compute_rates(counts, ["accuracy", "acceptance"])
        return {
            "accuracy": curves["accuracy"].tolist(),
            "acceptance": curves["acceptance"].tolist(),
            "size": counts[0].sum(),
        }

    return {
        "thresholds": thresholds.tolist(),
        "protected": compute_curves(pair[0]),
        "reference": compute_curves(pair[1]),
    }
