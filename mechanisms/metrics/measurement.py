"""Estimates of the rates and gaps of decisions, with confidence intervals and p-values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairveil.mechanisms import validation
from fairveil.mechanisms.errors import InputError, suggest_choice
from fairveil.mechanisms.metrics import intervals
from fairveil.mechanisms.metrics.confusion import (
    EQUAL_COSTS,
    GAPS,
    UNLABELLED,
    Counts,
    ErrorCosts,
    Metrics,
    compute_gap,
    compute_gaps,
    compute_rates,
    safe_divide,
    split_cells,
)
from fairveil.mechanisms.metrics.groups import (
    GroupComparison,
    check_known_groups,
    is_unknown_name,
    select_compared,
)
from fairveil.mechanisms.metrics.intervals import Z_CRITICAL
from fairveil.mechanisms.metrics.resampling import (
    Bootstrap,
    GroupSets,
    Statistic,
    compute_exact_p_value,
    compute_p_value,
    pool_groups,
    sample_permutation_gaps,
)
from fairveil.mechanisms.metrics.verdicts import Effect, judge_four_fifths
from fairveil.mechanisms.thresholds.constraints import MAX_GROUPS
from fairveil.mechanisms.typing import Bools, Floats

OVERALL_RATES = ("accuracy", "precision", "recall", "acceptance", "fpr", "bad_rate")
GROUP_RATES = (
    "base_rate", "acceptance", "accuracy", "precision", "recall", "tpr", "fpr", "fnr", "bad_rate",
)  # fmt: skip
ESTIMATE_COLUMNS = ["value", "low", "high"]
# With fewer hits or misses, the bootstrap interval is too narrow and can have zero width.
MIN_BCA_COUNT = 10
MIN_RESAMPLES, MAX_RESAMPLES = 100, 100_000

MetricRow = tuple[str, float, float, float]


class MetricEstimator:
    """An estimator of the metrics of several rules on the same rows.

    Each public method returns, for each rule, a list of (metric, value, low, high).
    """

    def __init__(self, bootstrap: Bootstrap) -> None:
        self.bootstrap = bootstrap
        self._all_groups = [list(range(len(bootstrap.person_counts)))]

    def estimate_overall(self, costs: ErrorCosts = EQUAL_COSTS) -> list[list[MetricRow]]:
        """Return the pooled rates, the cost of errors, and their changes from the first rule."""

        def compute_error_cost(counts: Counts) -> Floats:
            """Return the cost of errors per labelled row."""
            pooled = counts[..., 0, :, :]
            cells, size = split_cells(pooled), pooled[..., :UNLABELLED, :].sum((-1, -2))
            return safe_divide(costs.compute_total(cells["fp"], cells["fn"]), size)[..., None]

        all_groups = self._all_groups
        blocks = [
            self.estimate_rates(all_groups[0], OVERALL_RATES),
            self.estimate_rate_changes(all_groups[0], ["accuracy"]),
            self.estimate_bad_rate_changes(all_groups[0]),
        ]
        if costs != EQUAL_COSTS:
            blocks.append(
                _build_rows(["error_cost"], self._estimate_with_bca(compute_error_cost, all_groups))
            )
            blocks.append(
                self._estimate_changes(["error_cost"], compute_error_cost, all_groups, max(costs))
            )
        return [list(chain(*rows)) for rows in zip(*blocks, strict=True)]

    def estimate_rate_changes(
        self, members: list[int], names: Sequence[str]
    ) -> list[list[MetricRow]]:
        """Return each rule's rates in the pooled groups `members`, minus the first rule's."""
        return self._estimate_changes(names, partial(_stack_rates, names), [members])

    def estimate_bad_rate_changes(self, members: list[int]) -> list[list[MetricRow]]:
        """Return each rule's bad rate in the pooled groups `members`, minus the first rule's."""
        pooled = self.bootstrap.counts[0, members].sum(axis=0)
        # The denominator counts only the accepted rows that have a label.
        inverse_share = float(safe_divide(pooled.sum(), pooled[:UNLABELLED, 1].sum()))
        names = ["bad_rate"]
        return self._estimate_changes(names, partial(_stack_rates, names), [members], inverse_share)

    def estimate_gap_changes(
        self, group_sets: GroupSets, names: Sequence[str]
    ) -> list[list[MetricRow]]:
        """Return each rule's gaps among `group_sets`, minus the first rule's."""

        def stack_gaps(counts: Counts) -> Floats:
            return np.stack([compute_gap(counts, name) for name in names], axis=-1)

        return self._estimate_changes(names, stack_gaps, group_sets)

    def _estimate_changes(
        self,
        names: Sequence[str],
        statistic: Statistic,
        group_sets: GroupSets,
        max_contribution: float = 1,
    ) -> list[list[MetricRow]]:
        """Return paired differences from the first rule, with normal bootstrap intervals.

        One differing decision adds at most `max_contribution` to the statistic's numerator.
        """
        bootstrap = self.bootstrap
        if len(bootstrap.counts) == 1:
            return [[]]
        values, resampled = (
            statistic(pool_groups(counts, group_sets))
            for counts in (bootstrap.counts, bootstrap.resampled)
        )
        changes = values - values[0]
        margins = intervals.compute_margin(resampled - resampled[:, :1], 1)
        person_count = min(bootstrap.person_counts[members].sum() for members in group_sets)
        margins = intervals.apply_rule_of_three(margins, person_count / max_contribution)
        margins[bootstrap.is_same_as_first] = 0
        estimates = np.stack([changes, changes - margins, changes + margins], axis=-1)
        return [[], *_build_rows([f"{name}_change" for name in names], estimates[1:])]

    def estimate_rates(
        self, members: list[int], names: Sequence[str] = GROUP_RATES
    ) -> list[list[MetricRow]]:
        """Return the rates in the pooled groups `members`, with BCa or else Wilson intervals."""
        estimates = self._estimate_with_bca(partial(_stack_rates, names), [members])
        for index, name in enumerate(names):
            rate, size = (values[:, 0] for values in self._compute_rate_and_size([members], name))
            is_sparse = _is_too_sparse(rate, size)
            estimates[is_sparse, index, 1:] = np.transpose(
                intervals.compute_wilson_interval(rate, size, Z_CRITICAL)
            )[is_sparse]
        return _build_rows(names, estimates)

    def estimate_impact_ratio(
        self, group_sets: GroupSets, comparison: GroupComparison | None = None
    ) -> list[list[MetricRow]]:
        """Return each rule's impact ratio among `group_sets`, which `comparison` indexes."""
        return [
            [("impact_ratio", *intervals.estimate_impact_ratio(rate, size, comparison))]
            for rate, size in zip(
                *self._compute_rate_and_size(group_sets, "acceptance"), strict=True
            )
        ]

    def estimate_selection_rate(self, group: int) -> list[list[MetricRow]]:
        """Return each rule's selection rate in `group`, without an interval."""
        rates, _ = self._compute_rate_and_size([[group]], "acceptance")
        return [[("acceptance", float(rate), np.nan, np.nan)] for rate in rates[:, 0]]

    def estimate_pair_ratio(self, group: int, reference: int) -> list[list[MetricRow]]:
        """Return the selection rate of `group` over that of `reference`, with its p-value."""
        pair = GroupComparison.from_rates(np.zeros(2), np.ones(2, bool), 0, 1)
        return [
            [
                ("ratio", *intervals.estimate_impact_ratio(rate, size, pair)),
                ("p_value", compute_exact_p_value(rate, size), np.nan, np.nan),
            ]
            for rate, size in zip(
                *self._compute_rate_and_size([[group], [reference]], "acceptance"), strict=True
            )
        ]

    def estimate_pair_ratio_changes(self, group: int, reference: int) -> list[list[MetricRow]]:
        """Return each rule's ratio of `estimate_pair_ratio`, minus the first rule's."""

        def compute_ratio(counts: Counts) -> Floats:
            rates = compute_rates(counts, ["acceptance"])["acceptance"]
            return safe_divide(rates[..., :1], rates[..., 1:])

        reference_rate = self._compute_rate_and_size([[reference]], "acceptance")[0][0, 0]
        return self._estimate_changes(
            ["ratio"], compute_ratio, [[group], [reference]], float(safe_divide(1, reference_rate))
        )

    def estimate_contrast(self, comparison: GroupComparison) -> list[list[MetricRow]]:
        """Return the difference and ratio of the protected and reference selection rates."""

        def compute_contrast(counts: Counts) -> Floats:
            """Return the difference and the ratio on the last axis."""
            protected, reference = np.moveaxis(
                compute_rates(counts, ["acceptance"])["acceptance"], -1, 0
            )
            return np.stack([protected - reference, safe_divide(protected, reference)], axis=-1)

        pair = [[comparison.protected], [comparison.reference]]
        has_two_groups = np.count_nonzero(comparison.numerators | comparison.denominators) == 2
        estimates = self._estimate_with_bca(compute_contrast, pair)
        for rule, rate_and_size in enumerate(
            zip(*self._compute_rate_and_size(pair, "acceptance"), strict=True)
        ):
            if _is_too_sparse(*rate_and_size).any():
                difference_limits = intervals.compute_difference_limits(*rate_and_size, Z_CRITICAL)
                estimates[rule, 0, 1:] = difference_limits[0, 1], -difference_limits[1, 0]
            # With two groups, the ratio is the impact ratio or its inverse, so it uses the same
            # interval.
            if _is_too_sparse(*rate_and_size).any() or has_two_groups:
                ratio_limits = intervals.compute_ratio_limits(*rate_and_size, Z_CRITICAL)
                estimates[rule, 1, 1:] = (
                    ratio_limits[0, 1],
                    1 / ratio_limits[1, 0] if ratio_limits[1, 0] else np.inf,
                )
        return _build_rows(["dp_signed", "disparate_impact"], estimates)

    def estimate_gaps(
        self, group_sets: GroupSets, noise: Metrics | None = None
    ) -> list[list[MetricRow]]:
        """Return each gap among `group_sets`, with its mean under permutation and its p-value.

        `noise` holds, by rate, each group's standard deviation due to fitting the first rule.
        """
        tables = (
            pool_groups(table, group_sets)
            for table in (self.bootstrap.counts, self.bootstrap.products)
        )
        sizes = self.bootstrap.counts[0].sum(axis=(1, 2))
        pooled_noise = {
            name: np.array(
                [
                    np.linalg.norm((sizes * std)[members]) / sizes[members].sum()
                    for members in group_sets
                ]
            )
            for name, std in (noise or {}).items()
        }
        return [
            list(self._iter_gap_rows(counts, products, {} if rule else pooled_noise))
            for rule, (counts, products) in enumerate(zip(*tables, strict=True))
        ]

    def _iter_gap_rows(
        self, counts: Counts, products: Counts, noise: Metrics
    ) -> Iterator[MetricRow]:
        """Yield the rows of `estimate_gaps` for one rule."""
        values = compute_gaps(counts) | {gap: compute_gap(counts, gap) for gap in GAPS}
        for name, interval in intervals.compute_gap_intervals(counts, products).items():
            yield name, float(values[name]), *interval
        for gap, name in GAPS.items():
            rate_and_size = intervals.compute_rate_and_effective_size(counts, products, name)
            permuted = sample_permutation_gaps(
                *rate_and_size, self.bootstrap.resample_count, self.bootstrap.rng, noise.get(name)
            )
            yield f"{gap}_chance", float(permuted.mean()), np.nan, np.nan
            yield f"{gap}_p", compute_p_value(float(values[gap]), permuted), np.nan, np.nan

    def _compute_rate_and_size(self, group_sets: GroupSets, name: str) -> tuple[Floats, Floats]:
        """Return the rate `name` and its effective sample size, by rule and group set."""
        counts, products = self.bootstrap.counts, self.bootstrap.products
        return intervals.compute_rate_and_effective_size(
            pool_groups(counts, group_sets), pool_groups(products, group_sets), name
        )

    def _estimate_with_bca(self, statistic: Any, group_sets: GroupSets) -> Floats:
        """Return the value, low and high of `statistic`, with shape (rule, metric, 3)."""
        value = statistic(pool_groups(self.bootstrap.counts, group_sets))
        return np.stack([value, *self.bootstrap.compute_interval(statistic, group_sets)], axis=-1)


class ProfitEstimator(MetricEstimator):
    """An estimator of each rule's profit per labelled row.

    The last rule of `bootstrap` must reject every row. Its counts are the denominator, because
    the other rules' accepted rows are weighted by their exposure.
    """

    def estimate_profit(
        self, members: list[int], gain: float, loss: float, mean_exposure: float
    ) -> list[list[MetricRow]]:
        """Return the profit in the pooled groups `members`, and its change from the first rule."""

        def compute_profit(counts: Counts) -> Floats:
            cells = split_cells(counts[..., 0, :, :])
            size = (cells["tn"] + cells["fn"])[..., -1:]
            return safe_divide(gain * cells["tp"] - loss * cells["fp"], size)[..., None]

        profits = _build_rows(["profit"], self._estimate_with_bca(compute_profit, [members]))
        changes = self._estimate_changes(
            ["profit"], compute_profit, [members], max(gain, loss) * mean_exposure
        )
        return [rows + change for rows, change in zip(profits[:-1], changes[:-1], strict=True)]


def _stack_rates(names: Sequence[str], counts: Counts) -> Floats:
    """Return the rates `names` of the first group in `counts`, stacked on the last axis."""
    return np.stack(list(compute_rates(counts[..., 0, :, :], names).values()), axis=-1)


def _is_too_sparse(rate: Floats, size: Floats) -> Bools:
    """Return where there are fewer than `MIN_BCA_COUNT` hits or misses."""
    return np.minimum(rate, 1 - rate) * size < MIN_BCA_COUNT - 1e-9


def _build_rows(names: Sequence[str], estimates: Floats) -> list[list[MetricRow]]:
    """Convert `estimates` of shape (rule, metric, 3) to rows. A NaN value gets a NaN interval."""
    estimates[np.isnan(estimates[..., 0])] = np.nan
    return [
        [
            (name, value, low, high)
            for name, (value, low, high) in zip(names, rule_estimates, strict=True)
        ]
        for rule_estimates in estimates.tolist()
    ]


@dataclass(frozen=True)
class Measurement:
    """The rates and gaps of a set of decisions, as returned by :func:`measure`.

    ``measurement[name]`` is the value of the metric ``name``.

    Attributes
    ----------
    metrics : pandas.DataFrame
        The overall rates and the gaps, indexed by metric. The columns are ``value``, and ``low``
        and ``high`` for its 95% interval.
    groups : pandas.DataFrame
        Each group's rates, with the same columns, indexed by group and metric.
    protected, reference : object
        The two groups that ``dp_signed`` and ``disparate_impact`` compare.
    small_groups : list
        The groups that have too few people to enter a gap.
    clearly_behind : list
        The known groups outside the four-fifths verdict whose whole interval is under four fifths
        of the highest selection rate.
    unknown_groups : list
        The groups that stand for an unknown value, which enter no gap.

    Examples
    --------
    >>> import fairveil
    >>> decisions = [1, 1, 1, 0, 1, 0, 0, 0]
    >>> measurement = fairveil.measure(None, decisions, list("aaaabbbb"))
    >>> measurement["dp_gap"], measurement.protected
    (0.5, 'b')
    >>> float(measurement.groups.loc[("a", "acceptance"), "value"])
    0.75
    """

    metrics: pd.DataFrame
    groups: pd.DataFrame
    protected: Any
    reference: Any
    small_groups: list[Any]
    clearly_behind: list[Any]
    unknown_groups: list[Any]

    @property
    def four_fifths(self) -> str:
        """The verdict of the four-fifths rule on the impact ratio's interval.

        It is ``"pass"``, ``"fail"`` or ``"inconclusive"``, or ``"no verdict"`` if under 1% or over
        99% of the rows are accepted.
        """
        return judge_four_fifths(Effect(*self.metrics.loc["impact_ratio"]), self["acceptance"])

    def __getitem__(self, metric: str) -> float:
        return float(self.metrics.loc[metric, "value"])


def measure(
    labels: ArrayLike | None,
    decisions: ArrayLike,
    groups: ArrayLike,
    *,
    favourable: object = 1,
    sample_weight: ArrayLike | None = None,
    person: ArrayLike | None = None,
    protected: object = None,
    reference: object = None,
    unknown_groups: Sequence[object] | None = None,
    resamples: int = 1000,
    seed: int | None = 0,
) -> Measurement:
    """Measure the rates and gaps of decisions, with 95% intervals and permutation tests.

    Parameters
    ----------
    labels : array-like of shape (n_samples,) or None
        The true outcomes, with two distinct values. Labels may be missing: selection rates count
        every row, and error rates count the labelled ones.
    decisions : array-like of shape (n_samples,)
        The decisions, as label values or as booleans that are true for accepted.
    groups : array-like of shape (n_samples,) or (n_samples, n_attributes)
        Each row's group. Several columns define intersections.
    favourable : object, default=1
        The favourable label.
    sample_weight : array-like of shape (n_samples,), optional
        Non-negative sampling weights. A weight of 2 does not count as two observations.
    person : array-like of shape (n_samples,), optional
        Each row's person, if one can have several rows. People are then resampled, not rows.
    protected, reference : object, optional
        The groups to contrast. They default to the compared groups with the lowest and the highest
        favourable rate, or selection rate if any label is missing.
    unknown_groups : sequence, optional
        The groups that enter no gap. By default, those named like "unknown" or "not provided".
    resamples : int, default=1000
        The number of bootstrap resamples and of permutations, from 100 to 100,000.
    seed : int or None, default=0
        The seed for resampling. None gives different intervals on each call.

    Returns
    -------
    Measurement
        The estimates, overall and by group.

    Raises
    ------
    InputError
        If the arrays differ in length or index, if any but `labels` has a missing value, or if
        there are fewer than two known groups.

    Examples
    --------
    >>> import fairveil
    >>> measurement = fairveil.measure([1, 1, 0, 1, 0, 0], [1, 1, 0, 0, 0, 1], list("aaabbb"))
    >>> round(measurement["dp_gap"], 3), measurement.four_fifths
    (0.333, 'inconclusive')
    """
    if not MIN_RESAMPLES <= resamples <= MAX_RESAMPLES:
        raise InputError(f"give from {MIN_RESAMPLES} to {MAX_RESAMPLES:,}.", key="resamples")
    columns = validation.align_columns(
        labels=labels,
        decisions=decisions,
        groups=groups,
        sample_weight=sample_weight,
        person=person,
    )
    weights = validation.validate_sample_weights(columns)
    codes, names = validation.factorise_groups(columns["groups"], weights)
    if len(names) > MAX_GROUPS:
        raise InputError(
            f"there are {len(names):,}, and the limit is {MAX_GROUPS:,}.", key="groups"
        )
    label_column = columns.get("labels")
    encoded_labels = (
        np.full(len(codes), UNLABELLED)
        if label_column is None
        else validation.encode_labels(label_column, favourable)
    )
    accepted = validation.encode_decisions(columns["decisions"], label_column, favourable)
    person_ids = pd.factorize(columns["person"])[0] if "person" in columns else None
    rng = np.random.default_rng(seed)
    estimator = MetricEstimator(
        Bootstrap(codes, encoded_labels, [accepted], weights, person_ids, resamples, rng)
    )

    protected_index, reference_index = _find_group_indexes(
        names, protected=protected, reference=reference
    )
    if unknown_groups is None:
        is_unknown = np.array(
            [is_unknown_name(name) and name not in (protected, reference) for name in names]
        )
    else:
        indexes = [_find_group_indexes(names, unknown_groups=name)[0] for name in unknown_groups]
        is_unknown = np.isin(np.arange(len(names)), np.array(indexes))
    check_known_groups(names, is_unknown, "unknown_groups")
    compared = select_compared(estimator.bootstrap.person_counts, is_unknown=is_unknown)
    # With missing labels, the base rates say little about which group the decisions favour.
    ranking_rate = "base_rate" if encoded_labels.dtype == bool else "acceptance"
    ranking = compute_rates(estimator.bootstrap.counts[0], [ranking_rate])[ranking_rate]
    comparison = GroupComparison.from_rates(ranking, compared, protected_index, reference_index)
    group_sets = [[group] for group in range(len(names))]
    rows = (
        estimator.estimate_overall()[0]
        + estimator.estimate_gaps(list(compress(group_sets, compared)))[0]
    )
    rows += (
        estimator.estimate_impact_ratio(group_sets, comparison)[0]
        + estimator.estimate_contrast(comparison)[0]
    )
    by_group = pd.DataFrame(
        [
            (name, *row)
            for group, name in enumerate(names)
            for row in estimator.estimate_rates([group])[0]
        ],
        columns=["group", "metric", *ESTIMATE_COLUMNS],
    )
    rate, high = by_group[by_group["metric"] == "acceptance"][["value", "high"]].to_numpy().T
    is_omitted = ~(comparison.numerators | is_unknown)
    return Measurement(
        pd.DataFrame(rows, columns=["metric", *ESTIMATE_COLUMNS]).set_index("metric"),
        by_group.set_index(["group", "metric"]),
        names[comparison.protected],
        names[comparison.reference],
        list(compress(names, ~compared & ~is_unknown)),
        list(compress(names, intervals.find_adverse_impact(rate, high, compared) & is_omitted)),
        list(compress(names, is_unknown)),
    )


def _find_group_indexes(names: list[Any], **groups_by_key: object) -> list[int | None]:
    """Return each keyword's index in `names`, or None for None. Errors name the keyword."""
    for key, name in groups_by_key.items():
        if name is not None and name not in names:
            raise InputError(
                f"there is no group {name!r}.", key=key, hint=suggest_choice(name, names)
            )
    return [None if name is None else names.index(name) for name in groups_by_key.values()]


def measure_calibration(
    probabilities: Floats, labels: Bools, weights: Floats | None, bin_count: int = 10
) -> tuple[list[MetricRow], Mapping[str, list[float]]]:
    """Return the rows for calibration bias and expected calibration error, and the curve.

    The bias is the mean of predicted minus observed. The error is the weighted mean of its absolute
    value over `bin_count` equal-width bins, and the curve lists the nonempty bins.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    fractions, errors = weights / weights.sum(), probabilities - labels
    bias = float(fractions @ errors)
    margin = (
        Z_CRITICAL * float(np.sqrt(fractions**2 @ (errors - bias) ** 2))
        if len(labels) > 1
        else np.nan
    )
    bin_indexes = np.minimum((probabilities * bin_count).astype(int), bin_count - 1)
    mass, predicted, observed = (
        np.bincount(bin_indexes, fractions * values) for values in (1, probabilities, labels)
    )
    rows = [
        ("calibration_bias", bias, bias - margin, bias + margin),
        ("calibration_error", float(np.abs(predicted - observed).sum()), np.nan, np.nan),
    ]
    is_nonempty = mass > 0
    curve = {
        "predicted": predicted[is_nonempty] / mass[is_nonempty],
        "observed": observed[is_nonempty] / mass[is_nonempty],
    }
    return rows, {
        name: values.tolist() for name, values in (curve | {"share": mass[is_nonempty]}).items()
    }
