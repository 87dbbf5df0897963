"""Comparisons of a run's regimes, with intervals that cover sampling variation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairveil.mechanisms.metrics.confusion import GAPS, simulate_null_gaps
from fairveil.mechanisms.metrics.groups import GroupComparison
from fairveil.mechanisms.metrics.intervals import (
    Z_CRITICAL,
    apply_rule_of_three,
    compute_margin,
    compute_wilson_interval,
    estimate_impact_ratio,
)
from fairveil.mechanisms.metrics.verdicts import EPSILON, Effect, judge_four_fifths
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.groups import find_named_pair
from fairveil.scenarios.regimes import TODAY, find_baseline
from fairveil.simulation.results.economics import get_loan_profit
from fairveil.simulation.results.record import RunRecord
from fairveil.simulation.results.run_tables import Period, RunTables, average_by
from fairveil.simulation.results.sampling import Sampling

GROUP_MEASURES = [
    "acceptance",
    "welfare",
    "cost",
    "social_burden",
    "score_change",
    "bad_rate",
    "profit",
]
# One decision changes these measures by about 1 / size, of the population or of a group.
POOLED_SHARES = {"acceptance", "accuracy", "welfare", "net_welfare", "bad_rate", "profit"}
ABSOLUTE_GAPS = {*GAPS, "eo_gap", "eo_max"}
GROUP_SHARES = {*ABSOLUTE_GAPS, "dp_signed", "impact_ratio"}
# The float32 rounding of a mean profit, relative to the profit on one good loan.
PROFIT_ROUNDING = 1e-4
SWITCH_MEASURES = {"newly_accepted", "newly_rejected"}


class Results(RunTables):
    """The tables and record of a run, with comparisons of its regimes.

    In a sweep, regimes are compared within each cell. Methods whose names start with
    ``estimate_``, ``get_``, ``count_`` or ``compare_`` need a single cell: select one with `at`.

    Attributes
    ----------
    rounds : pandas.DataFrame
        The content of ``rounds.csv``: the columns ``regime``, ``replicate`` and ``round``, any
        swept keys, and each of `measures`.
    groups : pandas.DataFrame
        The content of ``groups.csv``: the same keys and ``group``, with the group's confusion
        counts, rates, costs and beliefs.
    record : dict
        The content of ``run.json``: the scenario, the fitted rules, today's measures and the notes.
    agents : pandas.DataFrame or None
        The content of ``trajectories.parquet``, with a row for each regime, replicate, round and
        traced agent. None unless the scenario sets ``trace``.
    resampled_rounds, resampled_groups : pandas.DataFrame or None
        The same as `rounds` and `groups` for the bootstrap resamples of a fixed split. None under
        any other sampling.
    """

    @property
    def sampling(self) -> Sampling:
        """The sampling scheme of the replicates, which determines how intervals are computed."""
        return Sampling.from_record(self.record)

    @property
    def has_intervals(self) -> bool:
        """Whether there are at least two samples, so that intervals can be computed."""
        samples = self._get_samples()
        return samples is not None and bool(samples.rounds["replicate"].any())

    def estimate_statistic(
        self,
        statistic: Callable[[Self], ArrayLike],
        decision_count: ArrayLike = np.inf,
        is_gap: ArrayLike = False,
    ) -> tuple[Floats, Floats]:
        """Estimate the mean of a statistic over the replicates, with its margin of error.

        Parameters
        ----------
        statistic : callable
            Maps results to an array whose first axis is the replicate.
        decision_count : array-like, default inf
            The number of decisions behind the statistic, if it is a share of them. The margin is
            widened by the rule of three.
        is_gap : array-like of bool, default False
            Whether the statistic is an absolute gap between groups.

        Returns
        -------
        mean : numpy.ndarray
            The mean over the first axis.
        margin : numpy.ndarray
            Half the width of the 95% interval, or NaN if there is no interval.
        """
        values, samples = np.asarray(statistic(self), "f8"), self._get_samples()
        if samples is None:
            return values.mean(axis=0), np.full(values.shape[1:], np.nan)
        sample_values = values if samples is self else np.asarray(statistic(samples), "f8")
        margin = compute_margin(
            sample_values, self.sampling.get_variance_factor(len(values), is_gap)
        )
        return values.mean(axis=0), apply_rule_of_three(margin, decision_count)

    def estimate_effect(self, statistic: Callable[[Self], ArrayLike]) -> Effect:
        """Estimate the mean of a scalar statistic, with its 95% interval.

        Parameters
        ----------
        statistic : callable
            Maps results to one number for each replicate.

        Returns
        -------
        Effect
            A named tuple of ``value``, ``low`` and ``high``.
        """
        return _create_effect(*self.estimate_statistic(statistic))

    def compare_regimes(
        self, regime: str, baseline: str, measure: str, over: Period = "mean"
    ) -> Effect:
        """Estimate the paired difference between two regimes in one measure.

        Parameters
        ----------
        regime, baseline : str
            The names of the regimes. `baseline` may also be ``"today"``.
        measure : str
            One of `measures`.
        over : {"last", "mean"}, default "mean"
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        Effect
            `regime` minus `baseline`, as ``value``, with the ``low`` and ``high`` of its 95%
            interval.
        """

        def compute_differences(results: Results) -> Floats:
            means = results.get_means(regime, measure, over)
            return means - results.get_means(baseline, measure, over)

        value, margin = self.estimate_statistic(
            compute_differences, self.count_decisions([measure], over)[0], measure in ABSOLUTE_GAPS
        )
        # Today's profit can be summed in float64, and a regime's never is.
        if measure == "profit" and self.is_equivalent(regime, baseline):
            value = value * (
                abs(value) > PROFIT_ROUNDING * get_loan_profit(self.record.get("today"))
            )
        return _create_effect(
            value, self._clear_equivalent_margins(regime, baseline, value, margin)
        )

    def get_means(self, regime: str, measure: str, over: Period = "mean") -> Floats:
        """Return one regime's value of a measure in each replicate.

        Parameters
        ----------
        regime : str
            The name of a regime, or ``"today"``.
        measure : str
            One of `measures`.
        over : {"last", "mean"}, default "mean"
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        numpy.ndarray of shape (replicates,)
            The values, in the order of the replicates.
        """
        if regime == TODAY:
            return np.array(self.record["today"]["replicates"][measure], "f8")
        return self.get_trajectories(regime, measure)[:, -1 if over == "last" else 1 :].mean(axis=1)

    def is_equivalent(self, regime: str, other: str) -> bool:
        """Return whether two regimes make the same decisions by construction.

        Parameters
        ----------
        regime, other : str
            The names of the regimes. Either may be ``"today"``.

        Returns
        -------
        bool
            False for different regimes of a run stored in format 2 or earlier.
        """
        same_as = self.record.get("same_as", {})
        return same_as.get(regime, regime) == same_as.get(other, other)

    def count_decisions(
        self, measures: Sequence[str], over: Period, group: str | None = None
    ) -> Floats:
        """Count the independent decisions behind each measure, for the rule of three.

        Without noise, an individual's decision is the same in every round, and so counts once.

        Parameters
        ----------
        measures : sequence of str
            The names of the measures.
        over : {"last", "mean"}
            Use the last round, or rounds 1 on.
        group : str, optional
            Count only this group's decisions.

        Returns
        -------
        numpy.ndarray of shape (len(measures),)
            The counts, with infinity for a measure that is not a share of decisions. That of
            profit is divided by the profit on one good loan, so that margins are in money.
        """
        scenario, groups = self.record["scenario"], self.record["groups"]
        effective_sizes = {
            name: group_record.get("effective", group_record["distinct"])
            for name, group_record in groups.items()
            if group in (None, name)
        }
        min_size = min(
            effective_sizes[name]
            for name in effective_sizes
            if group or groups[name].get("compared", True)
        )
        counts = np.array([
            sum(effective_sizes.values()) if name in POOLED_SHARES
            else min_size if name in GROUP_SHARES | SWITCH_MEASURES
            else np.inf
            for name in measures
        ])  # fmt: skip
        counts = counts / [self._get_decision_size(name) for name in measures]
        if over == "mean" and scenario["decision_maker"]["noise"]:
            counts = counts * [
                1 if name in SWITCH_MEASURES else scenario["rounds"] for name in measures
            ]
        return self.sampling.scale_sample_size(counts, scenario["replicates"])

    def differences(self, over: Period = "last") -> pd.DataFrame:
        """Estimate the difference between each pair of regimes, paired by replicate.

        The intervals cover another sample of individuals, as well as the simulation's random draws.

        Parameters
        ----------
        over : {"last", "mean"}, default "last"
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        pandas.DataFrame
            A row for each pair and measure, with any swept keys and the columns ``regime``,
            ``baseline`` (the earlier of the two), ``measure``, ``difference`` (``regime`` minus
            ``baseline``), and the ``low`` and ``high`` of its 95% interval.
        """
        if self.swept:
            table = self._map_cells(lambda cell: cell.differences(over))
            return table.reset_index(list(self.swept)).reset_index(drop=True)
        pairs, measures, rows = list(combinations(self.regimes, 2)), self.measures, []

        def compute_differences(results: Results) -> Floats:
            means = results.by_replicate(over)[measures]
            arrays = {regime: means.loc[regime].to_numpy() for regime in self.regimes}
            return np.stack([arrays[regime] - arrays[baseline] for baseline, regime in pairs], 1)

        is_gap = [name in ABSOLUTE_GAPS for name in measures]
        counts = self.count_decisions(measures, over)
        estimates = (
            self.estimate_statistic(compute_differences, counts, is_gap) if pairs else ((), ())
        )
        for (baseline, regime), values, margins in zip(pairs, *estimates, strict=True):
            margins = self._clear_equivalent_margins(regime, baseline, values, margins)
            effects = map(_create_effect, values, margins, strict=True)
            rows += [
                (regime, baseline, name, *effect)
                for name, effect in zip(measures, effects, strict=True)
            ]
        return pd.DataFrame(
            rows, columns=["regime", "baseline", "measure", "difference", "low", "high"]
        )

    def group_differences(self, over: Period = "mean") -> pd.DataFrame:
        """Estimate each regime's difference from the baseline regime, for each group.

        The baseline is ``unconstrained``, or else the first of ``public``, ``private`` and ``pfa``
        that was run. The measures ``newly_accepted`` and ``newly_rejected`` always refer to the
        last round.

        Parameters
        ----------
        over : {"last", "mean"}, default "mean"
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        pandas.DataFrame
            A row for each regime, measure and group, with any swept keys and the columns
            ``regime``, ``baseline``, ``group``, ``measure``, ``difference`` (``regime`` minus
            ``baseline``), and the ``low`` and ``high`` of its 95% interval.
        """
        if self.swept:
            table = self._map_cells(lambda cell: cell.group_differences(over))
            return table.reset_index(list(self.swept)).reset_index(drop=True)
        baseline, groups, rows = find_baseline(self.regimes), list(self.record["groups"]), []
        for regime in (name for name in self.regimes if name != baseline):
            measures = [name for name in GROUP_MEASURES if name in self.groups]
            measures += self.record.get("switches", [{}])[0].get(regime, ())
            counts = np.transpose([self.count_decisions(measures, over, name) for name in groups])
            values, margins = self.estimate_statistic(
                partial(
                    Results._compute_group_differences,
                    pair=(regime, baseline),
                    measures=measures,
                    over=over,
                ),
                counts,
            )
            margins = self._clear_equivalent_margins(regime, baseline, values, margins)
            rows += [
                (regime, baseline, groups[j], measures[i], *_create_effect(value, margins[i, j]))
                for (i, j), value in np.ndenumerate(values)
            ]
        columns = ["regime", "baseline", "group", "measure", "difference", "low", "high"]
        return pd.DataFrame(rows, columns=columns)

    def chance_gaps(self, over: Period = "last") -> pd.DataFrame:
        """Estimate the gaps that sampling alone would produce between groups of these sizes.

        Parameters
        ----------
        over : {"last", "mean"}, default "last"
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        pandas.DataFrame
            Indexed by any swept keys and ``regime``, with a column for each gap, such as
            ``dp_gap``: its expected value if the compared groups did not differ.
        """
        if self.swept:
            return self._map_cells(lambda cell: cell.chance_gaps(over))
        compared_groups = self.people().query("compared")
        rows = self._select_rounds(self.groups, over)
        rows = rows[rows["group"].isin(compared_groups.index)]
        counts = rows.groupby("regime")[["tn", "fp", "fn", "tp"]].sum()
        sizes = compared_groups["effective"].round().clip(1).astype(int)
        gaps = [simulate_null_gaps(counts.loc[regime], sizes) for regime in self.regimes]
        return pd.DataFrame(gaps, pd.Index(self.regimes, name="regime"))

    def four_fifths(self, over: Period = "last") -> pd.Series:
        """Apply the four-fifths rule to each regime's mean acceptance rates.

        Today's verdict is in ``record["today"]``.

        Parameters
        ----------
        over : {"last", "mean"}, default "last"
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        pandas.Series
            Indexed by any swept keys and ``regime``. Each value is ``"pass"``, ``"fail"``,
            ``"inconclusive"``, or ``"no verdict"`` if over 99% or under 1% are accepted.
        """
        if self.swept:
            return self._map_cells(lambda cell: cell.four_fifths(over))
        verdicts = {
            regime: judge_four_fifths(
                impact_ratio, self.get_means(regime, "acceptance", over).mean()
            )
            for regime, impact_ratio in self.estimate_impact_ratios(over).items()
        }
        return pd.Series(verdicts).rename_axis("regime")

    def estimate_impact_ratios(self, over: Period) -> dict[str, Effect]:
        """Estimate the impact ratio of each regime's mean acceptance rates.

        Parameters
        ----------
        over : {"last", "mean"}
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        dict of str to Effect
            Each regime's ratio, with a 95% interval that treats the fitted rules as fixed.
        """
        comparison = self.get_comparison()
        return {
            regime: estimate_impact_ratio(
                rates.to_numpy(), self._compute_effective_sizes(regime), comparison
            )
            for regime, rates in self.get_group_means("acceptance", over).iterrows()
        }

    def get_group_means(self, measure: str, over: Period) -> pd.DataFrame:
        """Return the mean of a measure over the replicates, for each regime and group.

        Parameters
        ----------
        measure : str
            A column of ``groups``.
        over : {"last", "mean"}
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        pandas.DataFrame
            Indexed by ``regime``, with a column for each group.
        """
        rows = self._select_rounds(self.groups, over).groupby(["regime", "group"])
        return rows[measure].mean().unstack().loc[self.regimes, list(self.record["groups"])]

    def get_comparison(self) -> GroupComparison:
        """Return which groups the gaps and the impact ratio compare.

        Returns
        -------
        GroupComparison
            Masks and indices that refer to the groups in the order of ``record["groups"]``.
        """
        names, population = list(self.record["groups"]), self.record["scenario"]["population"]
        pair = names.index(self.record["protected"]), names.index(self.record["reference"])
        protected, reference = (
            index if is_named else None
            for is_named, index in zip(find_named_pair(population), pair, strict=True)
        )
        compared = np.array(
            [group.get("compared", True) for group in self.record["groups"].values()]
        )
        comparison = GroupComparison.from_rates(
            np.zeros(len(names)), compared, protected, reference
        )
        return comparison._replace(protected=pair[0], reference=pair[1])

    def acceptance(self, over: Period = "last") -> pd.DataFrame:
        """Estimate each group's acceptance rate under each regime.

        Each 95% interval is the union of Wilson's, which treats the fitted rules as fixed, and the
        one from the variation between replicates.

        Parameters
        ----------
        over : {"last", "mean"}, default "last"
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        pandas.DataFrame
            Indexed by any swept keys, ``regime`` and ``group``, with the columns ``value``,
            ``low`` and ``high``, and those of `people`.
        """
        if self.swept:
            return self._map_cells(lambda cell: cell.acceptance(over))
        table = self.estimate_acceptance_given_rules(over)

        def get_rates(results: Results) -> Floats:
            rows = results._select_rounds(results.groups, over)
            return rows.pivot_table("acceptance", "replicate", ["regime", "group"])[table.index]

        values, margins = self.estimate_statistic(get_rates)
        return table.assign(
            low=np.fmin(table["low"], (values - margins).clip(0)),
            high=np.fmax(table["high"], (values + margins).clip(max=1)),
        )

    def estimate_acceptance_given_rules(self, over: Period) -> pd.DataFrame:
        """Estimate acceptance rates with Wilson's intervals, which treat the rules as fixed.

        Parameters
        ----------
        over : {"last", "mean"}
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        pandas.DataFrame
            Indexed by ``regime`` and ``group``, with the same columns as `acceptance`.
        """
        table = self.get_group_means("acceptance", over).stack().to_frame("value")
        sample_sizes = np.concatenate(list(map(self._compute_effective_sizes, self.regimes)))
        low, high = compute_wilson_interval(table["value"].to_numpy(), sample_sizes, Z_CRITICAL)
        return table.assign(low=low, high=high).join(self.people(), "group")

    def _get_decision_size(self, measure: str) -> float:
        """Return about how much one decision changes `measure`, times the number of applicants."""
        today = self.record.get("today")
        if measure == "bad_rate" and today:
            return 1 / (today["measures"]["acceptance"] or 1)
        return get_loan_profit(today) if measure == "profit" else 1

    def _compute_effective_sizes(self, regime: str) -> Floats:
        """Return each group's effective size: in one split, or over all for an unfitted rule."""
        effective_sizes = self.people()["effective"].to_numpy("f8")
        is_unfitted = any(self.is_equivalent(regime, name) for name in ("unconstrained", TODAY))
        if self.sampling is Sampling.ROTATED_SPLITS and is_unfitted:
            return self.sampling.scale_sample_size(
                effective_sizes, self.record["scenario"]["replicates"]
            )
        return effective_sizes

    def _get_samples(self) -> Self | None:
        """Return the results whose replicates show sampling variation, or None if none do."""
        if self.sampling is not Sampling.FIXED:
            return self
        if self.resampled_rounds is None or self.resampled_groups is None:
            return None
        record = cast(RunRecord, {**self.record, **self.record["resamples"]})
        return replace(
            self, rounds=self.resampled_rounds, groups=self.resampled_groups, record=record
        )

    def _compute_group_differences(
        self, pair: tuple[str, str], measures: list[str], over: Period
    ) -> Floats:
        """Return regime `pair[0]` minus `pair[1]`, with shape (replicates, measures, groups)."""
        rows, groups = self._select_rounds(self.groups, over), list(self.record["groups"])
        keys = ["regime", "replicate", "group"]
        means = average_by(rows.set_index(keys).filter(measures), keys)
        # The rows of a regime are in the order of replicate and then group.
        changes = means.loc[pair[0]] - means.loc[pair[1]]
        arrays = [
            [cast(dict[str, Any], switches[pair[0]])[name] for switches in self.record["switches"]]
            if name in SWITCH_MEASURES
            else changes[name].to_numpy().reshape(-1, len(groups))
            for name in measures
        ]
        return np.stack(arrays, axis=1)

    def _clear_equivalent_margins(
        self, regime: str, baseline: str, values: Floats, margins: Floats
    ) -> Floats:
        """Return `margins`, with 0 where two equivalent regimes have a difference of 0."""
        return np.where(
            self.is_equivalent(regime, baseline) & (np.abs(values) < EPSILON), 0, margins
        )


def _create_effect(value: Any, margin: Any) -> Effect:
    """Return the effect `value` ± `margin`. With no margin, rounding error in `value` becomes 0."""
    value = 0.0 if margin == 0 and abs(value) < EPSILON else float(value)
    return Effect(value, value - float(margin), value + float(margin))
