"""The data of a finished audit, from which its summary, figures and files are built."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fairveil.auditing.drivers import DRIVER_COLUMNS
from fairveil.auditing.record import AuditRecord, SampleRecord
from fairveil.mechanisms.metrics.groups import GroupComparison
from fairveil.mechanisms.metrics.verdicts import (
    FAIL,
    INCONCLUSIVE,
    NO_VERDICT,
    PASS,
    Effect,
    judge_four_fifths,
)
from fairveil.mechanisms.notes import deserialize_notes
from fairveil.reporting.header import format_group_name
from fairveil.reporting.run.summary import GAP_BY_CONSTRAINT
from fairveil.scenarios.groups import find_named_pair
from fairveil.simulation.results.classes import CLASS_COLUMNS, PROTECTED

NON_NUMERIC_COLUMNS = ("method", "feature", "category", "treatment", "last_dropped", "thresholds")
# These need labels among both the accepted and the rejected rows.
METRICS_NEEDING_ALL_LABELS = {
    "accuracy",
    "accuracy_change",
    "accuracy_gap",
    "base_rate",
    "recall",
    "tpr",
    "tpr_change",
    "error_cost_change",
    "bad_rate_change",
    "profit_change",
    "fpr",
    "fnr",
    "eo_max",
    "eo_gap",
    "tpr_gap",
}


@dataclass(frozen=True, repr=False, eq=False)
class AuditResults:
    """An audit's tables and its record, with accessors. `Audit` documents the fields."""

    metrics: pd.DataFrame
    groups: pd.DataFrame
    record: AuditRecord
    _model_files: dict[str, str] = field(default_factory=dict)  # the alternative's, by file name
    classes: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=CLASS_COLUMNS))
    drivers: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=DRIVER_COLUMNS))

    @property
    def methods(self) -> list[str]:
        """The names of the methods, with ``"baseline"`` first."""
        return self.metrics["method"].unique().tolist()

    @property
    def notes(self) -> list[str]:
        """The notes on this audit, with warnings first."""
        return deserialize_notes(self.record)

    @property
    def four_fifths(self) -> dict[str, str]:
        """Each method's verdict: ``"pass"``, ``"fail"``, ``"inconclusive"`` or ``"no verdict"``.

        With classes, it is the worst verdict on any of their groups.
        """
        rows, worst_verdicts = self.classes[self.classes["role"] == PROTECTED], {}
        for method in self.methods:
            verdicts = set(rows.loc[rows["method"] == method, "verdict"])
            if not self.record.get("group_class"):
                verdicts.add(self.judge_groups(method))
            worst_verdicts[method] = next(
                (verdict for verdict in (FAIL, INCONCLUSIVE, PASS) if verdict in verdicts),
                NO_VERDICT,
            )
        return worst_verdicts

    def judge_groups(self, method: str) -> str:
        """Return the four-fifths verdict on a method's ``impact_ratio``, whatever the classes.

        Parameters
        ----------
        method : str
            One of `methods`.

        Returns
        -------
        str
            The verdict on the groups of the option ``group``.
        """
        acceptance = self.estimate(method, "acceptance").value
        return judge_four_fifths(self.estimate(method, "impact_ratio"), acceptance)

    @property
    def thresholds(self) -> pd.DataFrame:
        """The thresholds as method × group, without randomised rules and recorded decisions."""
        rules = self.record.get("methods", {}).items()
        by_method = {name: rule["thresholds"] for name, rule in rules if "thresholds" in rule}
        return pd.DataFrame(by_method).T.astype(float)

    def get_paired_results(self) -> AuditResults:
        """Return these results with the baseline measured on the same rows as the methods.

        Returns
        -------
        AuditResults
            This object, unless its baseline was measured on all rows.
        """
        return self._held_out_results or self

    @cached_property
    def _held_out_results(self) -> AuditResults | None:
        """The results with the record's ``held_out_baseline`` as the baseline, if it has one."""
        if not (baseline := self.record.get("held_out_baseline")):
            return None
        tables: dict[str, Any] = {}
        for name, columns in baseline.items():
            table = getattr(self, name)
            parts = pd.DataFrame(columns).astype(table.dtypes), table[table["method"] != "baseline"]
            tables[name] = pd.concat(parts, ignore_index=True)
        record = self.record.copy()
        record["measured"] = dict.fromkeys(record["measured"], self.get_sample_record("methods"))
        record["held_out_baseline"] = None
        return replace(self, record=record, **tables)

    def comparison(self) -> pd.DataFrame:
        """Return `summary` with the baseline measured on the same rows as the methods.

        Returns
        -------
        pandas.DataFrame
            The values as method × metric.
        """
        return self.get_paired_results().summary()

    @property
    def has_named_groups(self) -> bool:
        """Whether the user named the protected or the reference group, for the verdict."""
        return any(find_named_pair(self.record["settings"]))

    def get_comparison(self, method: str = "baseline") -> GroupComparison:
        """Return the groups that a method's gaps and impact ratio compare.

        Parameters
        ----------
        method : str, default "baseline"
            One of `methods`.

        Returns
        -------
        GroupComparison
            Masks and indexes, in the group order of `get_group_metrics`.
        """
        names, record = self.get_group_metrics(method).index.unique("group"), self.record
        has_protected, has_reference = find_named_pair(record["settings"])
        protected = names.get_loc(record["protected"]) if has_protected else None
        reference = names.get_loc(record["reference"]) if has_reference else None
        compared = ~names.isin(self.get_omitted_groups(method))
        return GroupComparison.from_rates(np.zeros(len(names)), compared, protected, reference)

    def get_omitted_groups(self, method: str = "baseline") -> list[str]:
        """Return the groups that enter no gap on the rows that measure a method.

        Parameters
        ----------
        method : str, default "baseline"
            One of `methods`.

        Returns
        -------
        list of str
            The small groups, followed by the unknown groups.
        """
        sample = self.get_sample_record(method)
        return [*sample["small_groups"], *sample.get("unknown_groups", ())]

    @property
    def relevant_gaps(self) -> list[str]:
        """The DP gap, followed by the constraint's gap if that differs and is available."""
        constraint_gap = GAP_BY_CONSTRAINT.get(self.record["settings"]["constraint"], "dp_gap")
        return self.filter_available_metrics(dict.fromkeys(["dp_gap", constraint_gap]))

    def format_group(self, group: str) -> str:
        """Return a group's name as the reports print it.

        Parameters
        ----------
        group : str
            A value of the column ``group`` in `groups`.

        Returns
        -------
        str
            The name with its column, as in ``sex = female``.
        """
        return format_group_name(self.record["settings"], group)

    def get_sample_record(self, method: str = "baseline") -> SampleRecord:
        """Return the description of the rows on which a method was measured.

        Parameters
        ----------
        method : str, default "baseline"
            One of `methods`. All but the baseline share the same rows.

        Returns
        -------
        dict
            The number of ``rows``, their ``small_groups`` and ``unknown_groups``, and the
            ``labelled`` counts if some labels are missing.
        """
        if "measured" not in self.record:  # an older record
            return {"rows": self.record["rows"]["measured"], "small_groups": []}
        return self.record["measured"]["baseline" if method == "baseline" else "methods"]

    def filter_available_metrics(self, metrics: Iterable[str]) -> list[str]:
        """Return those of some metrics that this audit can estimate.

        Without labels for both decisions, some error rates are 0 or 1 under any rule. Those are
        excluded, as are metrics that neither table holds.

        Parameters
        ----------
        metrics : iterable of str
            Metric names.

        Returns
        -------
        list of str
            The available names, in the same order.
        """
        present = {*self.metrics["metric"], *self.groups["metric"]}
        if not all(
            labelled_count
            for labelled_count, row_count in self.get_sample_record().get("labelled", {}).values()
            if row_count
        ):
            present -= METRICS_NEEDING_ALL_LABELS
        return [name for name in metrics if name in present]

    def summary(self) -> pd.DataFrame:
        """Return every method's metrics, without the intervals.

        Returns
        -------
        pandas.DataFrame
            The values as method × metric.
        """
        values = self.metrics.pivot(index="method", columns="metric", values="value")
        return values.loc[self.methods, self.metrics["metric"].unique()]

    def estimate(self, method: str, metric: str) -> Effect:
        """Return one metric of one method, with its 95% interval.

        Parameters
        ----------
        method : str
            One of `methods`.
        metric : str
            A column of `summary`, such as ``"dp_gap"``.

        Returns
        -------
        Effect
            The named tuple ``(value, low, high)``.
        """
        return self._estimates[method, metric]

    @cached_property
    def _estimates(self) -> dict[tuple[str, str], Effect]:
        """The rows of `metrics`, by method and metric."""
        rows = self.metrics[["method", "metric", "value", "low", "high"]].itertuples(index=False)
        return {(method, metric): Effect(*values) for method, metric, *values in rows}

    def table(self, name: str) -> pd.DataFrame:
        """Return one of the record's tables.

        Parameters
        ----------
        name : str
            One of ``"coefficients"``, ``"proxies"``, ``"sensitivity"``, ``"frontier"``,
            ``"penalty_frontier"``, ``"feature_frontier"``, ``"folds"`` and ``"loss"``.

        Returns
        -------
        pandas.DataFrame
            The table, which is empty if this audit did not compute it.
        """
        table = pd.DataFrame(self.record.get(name, []))
        # The record stores infinity and NaN as strings.
        string_columns = [
            key for key in table.select_dtypes(exclude="number") if key not in NON_NUMERIC_COLUMNS
        ]
        return table.astype(dict.fromkeys(string_columns, float))

    def list_largest_groups(self, max_count: int) -> list[str]:
        """Return the protected and the reference group, then the others by descending size.

        Parameters
        ----------
        max_count : int
            The maximum number of groups.

        Returns
        -------
        list of str
            Names of groups in the finest grouping.
        """
        sizes = self.get_group_metrics("baseline").xs("size", level="metric")["value"]
        pair = [self.record["protected"], self.record["reference"]]
        return list(
            dict.fromkeys([*pair, *sizes.sort_values(ascending=False, kind="stable").index])
        )[:max_count]

    def get_group_metrics(self, method: str) -> pd.DataFrame:
        """Return a method's metrics for each group of the finest grouping.

        Parameters
        ----------
        method : str
            One of `methods`.

        Returns
        -------
        pandas.DataFrame
            The columns ``value``, ``low`` and ``high``, indexed by group and metric.
        """
        return self._group_metrics[method].copy(deep=False)

    @cached_property
    def _group_metrics(self) -> dict[str, pd.DataFrame]:
        """The result of `get_group_metrics` for each method."""
        rows = self.groups[self.groups["by"] == self.groups["by"].iloc[0]]
        return {
            method: table.set_index(["group", "metric"])[["value", "low", "high"]]
            for method, table in rows.groupby("method")
        }
