"""Confidence intervals, all at the 95% level."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, stdtrit

from fairveil.mechanisms.metrics.confusion import GAPS, RATES, Counts, safe_divide, split_cells
from fairveil.mechanisms.metrics.groups import GroupComparison
from fairveil.mechanisms.metrics.verdicts import FOUR_FIFTHS, Effect
from fairveil.mechanisms.typing import Bools, Floats

Interval = tuple[Any, Any]

CONFIDENCE_LEVEL = 0.95


def compute_margin(samples: Floats, variance_factor: ArrayLike) -> Floats:
    """Return half of Student's interval, for a variance of `variance_factor` times the samples'.

    Samples run down the first axis. NaN ones are skipped, and fewer than two give NaN.
    """
    is_known = ~np.isnan(samples)
    count = is_known.sum(axis=0)
    deviations = np.where(is_known, samples - safe_divide(np.nansum(samples, axis=0), count), 0)
    degrees = np.where(count > 1, count - 1, np.nan)
    variance = np.multiply(variance_factor, (deviations**2).sum(axis=0) / degrees)
    return stdtrit(degrees, (1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(variance)


def apply_rule_of_three(margin: ArrayLike, decision_count: ArrayLike) -> Floats:
    """Widen `margin` for differences too rare to show among `decision_count` decisions.

    With no differing decision at all, the result is the 95% upper limit of their rate.
    """
    return np.hypot(margin, safe_divide(3, decision_count))


def get_simultaneous_factor(interval_count: int) -> float:
    """Return the factor that makes this many normal intervals hold together (Bonferroni)."""
    return float(
        ndtri(1 - (1 - CONFIDENCE_LEVEL) / 2 / interval_count) / ndtri((1 + CONFIDENCE_LEVEL) / 2)
    )


def compute_bca_interval(observed: Floats, resampled: Floats, acceleration: Floats) -> Interval:
    """Return the bias-corrected and accelerated bootstrap interval (Rawls Eq. 16).

    The statistic can have any shape, and the first axis of `resampled` indexes the resamples.
    """
    sorted_values = np.sort(resampled, axis=0)  # undefined values sort last
    defined_count = np.count_nonzero(~np.isnan(sorted_values), axis=0)
    # Counts often tie, and a tie must not depend on rounding in a division.
    doubled_rank = (sorted_values < observed - 1e-12).sum(axis=0) + (
        sorted_values <= observed + 1e-12
    ).sum(axis=0)
    bias = ndtri(np.clip(safe_divide(doubled_rank, 2 * defined_count), 1e-9, 1 - 1e-9))
    limits = []
    for z in ndtri([(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]):
        quantile = ndtr(bias + (bias + z) / np.maximum(1 - acceleration * (bias + z), 1e-9))
        position = np.nan_to_num(quantile * (defined_count - 1))
        lower, upper = (
            np.take_along_axis(sorted_values, round_index(position).astype(np.intp)[None], 0)[0]
            for round_index in (np.floor, np.ceil)
        )
        limits.append(
            np.where(np.isnan(observed), np.nan, lower + (upper - lower) * (position % 1))
        )
    return limits[0], limits[1]


def compute_wilson_interval(rate: Floats, size: Floats, z: float) -> Interval:
    """Return Wilson's score interval for `rate` among `size` people, at the critical value `z`."""
    shrinkage = safe_divide(z**2, size)
    centre, scale = rate + shrinkage / 2, 1 + shrinkage
    margin = np.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4)
    return np.clip((centre - margin) / scale, 0, rate), np.clip((centre + margin) / scale, rate, 1)


@cache
def compute_tukey_critical_value(group_count: int, level: float = CONFIDENCE_LEVEL) -> float:
    """Return the quantile `level` of the range of `group_count` standard normals, divided by √2.

    This is within 3e-5 of the value from `scipy.stats.studentized_range`. Every run needs it, and
    importing `scipy.stats` takes about a second.
    """
    x, ranges = np.linspace(-9, 9, 361), np.linspace(0, 10, 1001)
    integrand = (ndtr(x + ranges[:, None]) - ndtr(x)) ** (group_count - 1) * np.exp(-(x**2) / 2)
    cdf = group_count * integrand.sum(axis=1) * (x[1] - x[0]) / np.sqrt(2 * np.pi)
    return float(np.interp(level, cdf, ranges) / np.sqrt(2))


def compute_rate_and_effective_size(
    counts: Counts, products: Counts, name: str
) -> tuple[Floats, Floats]:
    """Return the rate `name`, and the number of unweighted independent rows with equal precision.

    `products` has shape (..., cell, cell), and sums over people the product of their weights in
    two cells.
    """
    hits, misses = RATES[name].sum_cells(split_cells(counts))
    is_hit, is_miss = _build_cell_indicators(name, counts.shape[-2])
    rate = safe_divide(hits, hits + misses)
    residuals, bernoulli_variance = (
        (1 - rate)[..., None] * is_hit - rate[..., None] * is_miss,
        rate * (1 - rate),
    )
    observed = safe_divide(
        np.einsum("...i,...ij,...j", residuals, products, residuals), bernoulli_variance
    )
    # That underestimates the variance if the heaviest rows happen to agree, so Kish's approximation
    # is a lower bound.
    squared_weights = (is_hit + is_miss) @ products @ (is_hit + is_miss)
    variance = np.maximum(
        observed, squared_weights - safe_divide(is_hit @ products @ is_miss, bernoulli_variance)
    )
    return rate, safe_divide(
        (hits + misses) ** 2, np.where(variance > 1e-9 * squared_weights, variance, squared_weights)
    )


@cache
def _build_cell_indicators(name: str, label_count: int) -> tuple[Floats, Floats]:
    """Return the indicators of the flattened cells that are hits and misses of the rate `name`."""
    return RATES[name].sum_cells(split_cells(np.eye(2 * label_count).reshape(-1, label_count, 2)))


def compute_difference_limits(rate: Floats, size: Floats, z: float) -> Floats:
    """Return Newcombe's lower limits for `rate[i] - rate[j]`. The upper ones are `-result.T`."""
    low, high = compute_wilson_interval(rate, size, z)
    return rate[:, None] - rate - np.hypot((rate - low)[:, None], high - rate)


def compute_ratio_limits(rate: Floats, size: Floats, z: float) -> Floats:
    """Return Donner-Zou lower limits for `rate[i] / rate[j]`. The upper ones are `1 / result.T`."""
    low, high = compute_wilson_interval(rate, size, z)
    numerator, product = (low * (2 * rate - low))[:, None], rate[:, None] * rate
    root = np.sqrt(np.maximum(product**2 - numerator * high * (2 * rate - high), 0))
    return np.where(numerator == 0, 0 * product, safe_divide(numerator, product + root))


def compute_gap_intervals(counts: Counts, products: Counts) -> dict[str, Interval]:
    """Return each gap's interval, from simultaneous pairwise intervals so that it can include 0."""
    estimates = {
        name: compute_rate_and_effective_size(counts, products, name) for name in GAPS.values()
    }

    def compute_range_interval(name: str, level: float = CONFIDENCE_LEVEL) -> Floats:
        """Return the interval for the range of the rate `name` over the groups."""
        lows = _compute_simultaneous_limits(compute_difference_limits, *estimates[name], level)
        return np.array([np.maximum(lows.max(), 0), -lows.min()])

    # TPR and FPR come from disjoint rows, so their intervals' confidence levels multiply.
    tpr, fpr = (
        compute_range_interval("tpr", CONFIDENCE_LEVEL**0.5),
        compute_range_interval("fpr", CONFIDENCE_LEVEL**0.5),
    )
    intervals = {gap: compute_range_interval(name) for gap, name in GAPS.items()} | {
        "eo_gap": tpr + fpr,
        "eo_max": np.maximum(tpr, fpr),
    }
    return {name: (float(low), float(high)) for name, (low, high) in intervals.items()}


def estimate_impact_ratio(
    acceptance: Floats, size: Floats, comparison: GroupComparison | None = None
) -> Effect:
    """Return the impact ratio, from intervals that hold for all of its candidate pairs at once."""
    comparison = comparison or GroupComparison.from_group_count(len(acceptance))
    numerators, denominators = comparison.numerators, comparison.denominators
    lows = compute_ratio_limits(
        acceptance, size, compute_tukey_critical_value(np.count_nonzero(numerators | denominators))
    )
    is_pair = np.outer(numerators, denominators) & ~np.eye(len(numerators), dtype=bool)
    # The lowest over the highest of the same groups is at most 1.
    inverse_high = max(lows.T[is_pair].max(), float((numerators & denominators).any()))
    return Effect(
        float(safe_divide(acceptance[numerators].min(), acceptance[denominators].max())),
        float(lows[is_pair].min()),
        float(1 / inverse_high) if inverse_high else np.inf,
    )


def _compute_simultaneous_limits(
    pairwise: Callable[..., Floats], rate: Floats, size: Floats, level: float
) -> Floats:
    """Return the lower limits from `pairwise` for all ordered pairs, at the joint `level`."""
    return pairwise(rate, size, compute_tukey_critical_value(len(rate), level))[
        ~np.eye(len(rate), dtype=bool)
    ]


def find_adverse_impact(acceptance: Floats, highs: Floats, compared: Bools) -> Bools:
    """Return the mask of groups whose upper limit is under 4/5 of the highest compared rate."""
    return highs < FOUR_FIFTHS * acceptance[compared].max()


Z_CRITICAL = compute_tukey_critical_value(2)
