"""Cubic Hermite splines of each candidate's acceptance probability as a function of the score.

An agent's expected acceptance probability is a belief-weighted sum of these curves, so within one
segment its utility is also a cubic, whose maximum has a closed form. Segments of width `noise / 2`
are within 2.1e-5 of the logistic function (h⁴/384 times its largest fourth derivative, 0.128). The
spline's maximiser is thus within 4.2e-5 of the optimal utility, for any number of local maxima.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fairveil.agents.actions.cost_coefficients import CostCoefficients
from fairveil.mechanisms.typing import Floats

# The fields of a segment. Four coefficients for each candidate follow them.
SEGMENT_START, SEGMENT_END, IS_CURVED = range(3)
MAX_PROBABILITY, MAX_SLOPE, MAX_DISTANT_SLOPE, COEFFICIENTS = range(3, 7)

MAX_ABS_SCORE = 1e6  # in sd; bounds all scores, so a threshold beyond it is unreachable
LONG_GAIN_NOISES = np.float32(
    5
)  # in multiples of the noise; longer gains use a tighter slope bound
NEGLIGIBLE_GAIN = 1e-4  # in sd


def compute_segment_width(noise: float) -> float:
    """Return the segment width in sd: 0.05, clipped to between `noise / 16` and `noise / 2`.

    Large noise needs relatively narrow segments, because the gain must be accurate to 1e-3 sd.
    """
    return float(np.clip(0.05, noise / 16, noise / 2))


def build_spline_table(
    thresholds: Floats, noise: float, cost_coefficients: CostCoefficients
) -> NDArray[np.float32]:
    """Return the splines as a table with shape (groups, segments, fields).

    `thresholds` has shape (candidates, groups), and `cost_coefficients` are each group's lowest.
    Every group ends in at least one sentinel segment that starts at infinity, which stops a scan.
    """
    tables = [
        _build_segments(group_thresholds, noise, quadratic, linear)
        for group_thresholds, quadratic, linear in zip(
            thresholds.T, cost_coefficients.quadratic, cost_coefficients.linear, strict=True
        )
    ]
    padded = np.full((len(tables), max(map(len, tables)) + 1, tables[0].shape[1]), np.inf, "f4")
    for group, table in enumerate(tables):
        padded[group, : len(table)] = table
    return padded


def _compute_knots(thresholds: Floats, noise: float, quadratic: float, linear: float) -> Floats:
    """Return sorted knots that are dense around `thresholds`. Elsewhere, curves count as flat."""
    knots = thresholds[np.abs(thresholds) <= MAX_ABS_SCORE]
    if not quadratic + linear:
        knots = knots[:0]
    elif noise > 0:
        # Extend each tail until its slope is below the marginal cost of a negligible gain.
        min_marginal_cost = 2 * quadratic * NEGLIGIBLE_GAIN + linear
        tail_length = np.clip(-np.log(noise * min_marginal_cost), 14, 60) * noise
        width = compute_segment_width(noise)
        offsets = np.arange(-np.ceil(tail_length / width), np.ceil(tail_length / width) + 1)
        knots = (np.round(knots / width)[:, None] + offsets).ravel() * width
    return np.unique(np.append(knots, [-4 * MAX_ABS_SCORE, 4 * MAX_ABS_SCORE]).astype("f4")).astype(
        "f8"
    )


def _build_segments(thresholds: Floats, noise: float, quadratic: float, linear: float) -> Floats:
    """Return one group's table, with shape (segments, fields).

    Each row holds the segment's range, upper bounds on the probability and its slope, and four
    polynomial coefficients per candidate.
    """
    knots = _compute_knots(thresholds, noise, quadratic, linear)
    start, end = knots[:-1, None], knots[1:, None]
    coefficients = np.zeros((len(start), len(thresholds), 4))
    table = np.zeros((len(start), COEFFICIENTS + coefficients[0].size))
    if noise == 0:
        coefficients[..., 0] = start >= thresholds
        (
            table[:, MAX_PROBABILITY],
            table[:, [MAX_SLOPE, MAX_DISTANT_SLOPE]],
        ) = 1, np.inf
    else:
        left, right = (start - thresholds) / noise, (end - thresholds) / noise
        width = end - start
        # Subtract in the tail nearer to zero, to avoid cancellation.
        secant_slope = (
            np.where(left > 0, expit(-left) - expit(-right), expit(right) - expit(left)) / width
        )
        left_slope, right_slope = (
            _compute_logistic_slope(left) / noise,
            _compute_logistic_slope(right) / noise,
        )
        is_curved = width < 1.5 * compute_segment_width(noise)
        table[:, [IS_CURVED]] = is_curved
        coefficients[..., 0] = expit(left)
        coefficients[..., 1] = is_curved * left_slope
        coefficients[..., 2] = is_curved * (3 * secant_slope - 2 * left_slope - right_slope) / width
        coefficients[..., 3] = is_curved * (left_slope + right_slope - 2 * secant_slope) / width**2
        table[:, MAX_PROBABILITY] = expit(right).max(axis=1)
        max_slopes = _compute_logistic_slope(np.clip(0, left, right)) / noise
        table[:, MAX_SLOPE] = max_slopes.max(axis=1)
        # At least one noise below its threshold, a curve's second derivative exceeds 0.46 of its
        # slope per noise. No curve's is below -1 of its slope, and after LONG_GAIN_NOISES the
        # cost's is at most 1 / LONG_GAIN_NOISES of its slope. So at a local maximum, the remaining
        # curves supply over a sixth of the slope.
        near_slope = (max_slopes * (right > -1)).max(axis=1)
        table[:, MAX_DISTANT_SLOPE] = np.minimum(6 * near_slope, max_slopes.max(axis=1))

    table[:, SEGMENT_START], table[:, SEGMENT_END] = knots[:-1], knots[1:]
    # Flush denormals, which slow some processors a hundredfold.
    table[:, COEFFICIENTS:] = np.where(np.abs(coefficients) < 1e-30, 0, coefficients).reshape(
        len(start), -1
    )
    return table


def _compute_logistic_slope(z: Floats) -> Floats:
    """Return the derivative of the logistic function at `z`."""
    return expit(z) * expit(-z)
