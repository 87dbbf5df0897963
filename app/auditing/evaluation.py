"""The audit's metric tables, computed from each method's decisions."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain, compress
from typing import Any

import numpy as np
import pandas as pd

from fairveil.auditing.record import HistogramRecord, SampleRecord
from fairveil.auditing.settings import AuditSettings
from fairveil.mechanisms.metrics.confusion import EQUAL_COSTS, Metrics, compute_gaps
from fairveil.mechanisms.metrics.groups import GroupComparison, select_compared
from fairveil.mechanisms.metrics.measurement import (
    ESTIMATE_COLUMNS,
    MetricEstimator,
    MetricRow,
    ProfitEstimator,
    measure_calibration,
)
from fairveil.mechanisms.metrics.resampling import Bootstrap, GroupSets
from fairveil.mechanisms.training.split import split_rows_by_group
from fairveil.mechanisms.typing import Bools, Floats
from fairveil.reporting.run.summary import GAP_BY_CONSTRAINT
from fairveil.scenarios.groups import create_comparison, find_unknown_groups
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.results.classes import measure_classes

HISTOGRAM_METRICS = ("dp_gap", "eo_max", "impact_ratio")
LABEL_FREE_PATTERN = "size|people|acceptance|dp_|impact_ratio|disparate_impact"
HISTOGRAM_BINS = 40
GROUP_CHANGES = ("acceptance", "tpr")


class FairnessEvaluation:
    """The metrics of several methods' decisions on the same rows. The first is the baseline."""

    def __init__(
        self,
        rows: Table,
        decisions: Mapping[str, Bools],
        probabilities: Mapping[str, Floats],
        settings: AuditSettings,
        rng: np.random.Generator,
        noise: Metrics | None,
    ) -> None:
        """Draw the bootstrap resamples. `noise` is added to the permutation tests of the gaps."""
        self._noise, self.decisions = noise, decisions
        self._profit_rng, self._class_rng = rng.spawn(2)
        self.rows, self._methods, self._probabilities = rows, list(decisions), probabilities
        self._settings, decision_arrays = settings, list(decisions.values())
        self._bootstrap = Bootstrap(
            rows.groups,
            rows.outcomes,
            decision_arrays,
            rows.weights,
            rows.person_ids,
            settings.resamples,
            rng,
        )
        self._estimator = MetricEstimator(self._bootstrap)
        self.compared = rows.find_compared_groups(settings)
        self._is_unknown = find_unknown_groups(settings, rows.group_names)
        self._groupings = dict(_iter_groupings(rows))
        self.calibration_curves: dict[str, Mapping[str, list[float]]] = {}
        self._baseline = decision_arrays[0]
        self.acceptance = rows.compute_group_means(self._baseline)

    def describe_sample(self) -> SampleRecord:
        """Return the row count, the omitted groups, and the label counts by baseline decision."""
        rows = self.rows
        record: SampleRecord = {
            "rows": len(rows.labels),
            "small_groups": list(compress(rows.group_names, ~self.compared & ~self._is_unknown)),
            "unknown_groups": list(compress(rows.group_names, self._is_unknown)),
        }
        if rows.labelled is not None:
            label_counts = np.bincount(2 * self._baseline + rows.labelled, minlength=4).reshape(
                2, 2
            )
            record["labelled"] = {
                decision: [int(counts[1]), int(counts.sum())]
                for decision, counts in zip(("rejected", "accepted"), label_counts, strict=True)
            }
        return record

    def compute_metrics(self, pair: tuple[int, int]) -> pd.DataFrame:
        """Return the rows of ``metrics.csv``. `pair` indexes the protected and the reference group.

        With several group columns, the gaps over one column are named like ``dp_gap[sex]``.
        """
        estimator, comparison = self._estimator, self._create_comparison()
        (_, finest), *coarser = (
            (by, list(parts.values())) for by, parts in self._groupings.items()
        )
        gap = GAP_BY_CONSTRAINT.get(self._settings.constraint, "dp_gap")
        # With economics, the profit replaces the cost of errors.
        costs = EQUAL_COSTS if self._settings.economics else self._settings.costs
        is_judged = comparison.numerators | comparison.denominators
        blocks = [
            ("", estimator.estimate_overall(costs)),
            ("", self._estimate_profit(list(chain(*finest)))),
            ("", estimator.estimate_gaps(list(compress(finest, self.compared)), self._noise)),
            ("", estimator.estimate_impact_ratio(finest, comparison)),
            (
                "",
                estimator.estimate_contrast(
                    comparison._replace(protected=pair[0], reference=pair[1])
                ),
            ),
            (
                "",
                estimator.estimate_gap_changes(
                    list(compress(finest, is_judged)), [*dict.fromkeys(["dp_gap", gap])]
                ),
            ),
        ]
        for by, parts in coarser:
            if len(compared_parts := self._select_compared(parts)) > 1:
                blocks.append((f"[{by}]", estimator.estimate_gaps(compared_parts, self._noise)))
                blocks.append((f"[{by}]", estimator.estimate_impact_ratio(compared_parts)))
        rows = [
            (method, metric + suffix, *estimate)
            for index, method in enumerate(self._methods)
            for suffix, block in blocks
            for metric, *estimate in block[index]
        ]
        return self._build_table(rows, ["method", "metric"])

    def compute_group_metrics(self) -> pd.DataFrame:
        """Return the rows of ``group_metrics.csv``, and fill `calibration_curves`."""
        table, rows = self.rows, []
        members = split_rows_by_group(table.groups)
        for by, parts in self._groupings.items():
            for group, part in parts.items():
                indexes = np.concatenate([members[group_index] for group_index in part])
                sizes = {"size": len(indexes), "people": self._bootstrap.person_counts[part].sum()}
                if table.labelled is not None:
                    indexes = indexes[table.labelled[indexes]]
                    sizes["labelled"] = len(indexes)
                blocks = (
                    self._estimator.estimate_rates(part),
                    self._estimator.estimate_rate_changes(part, GROUP_CHANGES),
                    self._estimator.estimate_bad_rate_changes(part),
                    self._estimate_profit(part),
                )
                for method, *method_blocks in zip(self._methods, *blocks, strict=True):
                    estimates = [
                        (name, float(count), np.nan, np.nan) for name, count in sizes.items()
                    ]
                    estimates += chain(*method_blocks)
                    if method in self._probabilities and len(indexes):
                        weights = None if table.weights is None else table.weights[indexes]
                        predicted = self._probabilities[method][indexes]
                        calibration_rows, curve = measure_calibration(
                            predicted, table.labels[indexes], weights
                        )
                        estimates += calibration_rows
                        if method == "baseline" and by == next(iter(self._groupings)):
                            self.calibration_curves[group] = curve
                    rows += [(method, by, group, *row) for row in estimates]
        rows.sort(key=lambda row: self._methods.index(row[0]))
        return self._build_table(rows, ["method", "by", "group", "metric"])

    def compute_class_metrics(self) -> pd.DataFrame:
        """Return the rows of ``classes.csv``."""
        settings = self._settings
        return measure_classes(
            self.rows, self.decisions, settings, settings.resamples, self._class_rng
        )

    def _estimate_profit(self, members: list[int]) -> list[list[MetricRow]]:
        """Return each method's profit in the pooled groups `members`, if there are economics."""
        if not (economics := self._settings.economics):
            return [[] for _ in self._methods]
        exposures = self.rows.exposures
        mean_exposure = 1.0 if exposures is None else np.average(exposures, None, self.rows.weights)
        return self._profit_estimator.estimate_profit(
            members, economics.gain, economics.loss, float(mean_exposure)
        )

    @cached_property
    def _profit_estimator(self) -> ProfitEstimator:
        """The estimator on a bootstrap of people in which each accepted row has its exposure."""
        rows = self.rows
        decisions = [*self.decisions.values(), np.zeros(len(rows.labels), bool)]
        row_data = rows.groups, rows.outcomes, decisions, rows.weights, rows.person_ids
        return ProfitEstimator(
            Bootstrap(*row_data, self._settings.resamples, self._profit_rng, rows.exposures)
        )

    def compute_histograms(self) -> dict[str, HistogramRecord]:
        """Return histograms of the resampled `HISTOGRAM_METRICS` (Rawls Figure 6)."""
        resampled = compute_gaps(self._bootstrap.resampled, self._create_comparison())
        histograms: dict[str, HistogramRecord] = {}
        for metric in HISTOGRAM_METRICS:
            values = resampled[metric]
            if (is_finite := np.isfinite(values)).any():
                edges = np.histogram_bin_edges(values[is_finite], HISTOGRAM_BINS)
                histograms[metric] = {
                    "middles": ((edges[1:] + edges[:-1]) / 2).tolist(),
                    "shares": {
                        method: (np.histogram(samples, edges)[0] / len(samples)).tolist()
                        for method, samples in zip(self._methods, values.T, strict=True)
                    },
                }
        return histograms

    def _create_comparison(self) -> GroupComparison:
        """Return the compared groups, with defaults from the baseline's selection rates."""
        return create_comparison(
            self._settings, self.rows.group_names, self.acceptance, self.compared
        )

    def _select_compared(self, parts: GroupSets) -> GroupSets:
        """Return those of one column's groups that enter its gaps."""
        person_counts = [self._bootstrap.person_counts[part].sum() for part in parts]
        is_unknown = [self._is_unknown[part].all() for part in parts]
        return list(
            compress(
                parts, select_compared(person_counts, self._settings.smallest_group, is_unknown)
            )
        )

    def _build_table(self, rows: list[Any], keys: list[str]) -> pd.DataFrame:
        """Return `rows` as a table. If the audit has no label, drop the metrics that need one."""
        table = pd.DataFrame(rows, columns=[*keys, *ESTIMATE_COLUMNS])
        is_available = table["metric"].str.match(LABEL_FREE_PATTERN) | bool(self._settings.label)
        return table[is_available].reset_index(drop=True)


def _iter_groupings(rows: Table) -> Iterator[tuple[str, dict[str, list[int]]]]:
    """Yield each grouping's name, and the indexes of the finest groups in each of its groups.

    The finest grouping comes first. For an intersection, each of its columns follows.
    """
    singletons: GroupSets = [[group] for group in range(len(rows.group_names))]
    yield " & ".join(rows.group_columns), dict(zip(rows.group_names, singletons, strict=True))
    first_rows = rows.features.iloc[np.unique(rows.groups, return_index=True)[1]]
    for column in rows.group_columns if len(rows.group_columns) > 1 else ():
        parts = first_rows.groupby(column, observed=True).indices
        if len(parts) > 1:
            yield column, {str(name): part.tolist() for name, part in parts.items()}
