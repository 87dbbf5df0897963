"""The common shift of all thresholds at which the expected share accepted equals a capacity."""

from collections.abc import Callable

import numpy as np

from fairveil.agents.engine.dtypes import ONE, ZERO, Column, f32
from fairveil.agents.engine.odds import compute_final_log_odds, compute_probability
from fairveil.agents.engine.primitives import accumulate, lanes, reduce_sum
from fairveil.agents.engine.stage import Constant, Input, Parameter, Sum, Table, declare_stage
from fairveil.mechanisms.errors import InputError

SHARE_TOLERANCE = 1e-5
INITIAL_STEP, MAX_SHIFT = 0.05, 1e4  # in sd
MIN_POSITIVE_SHIFT = float(np.float32(1e-30))  # the smallest float32 is denormal: 0 to a GPU
MAX_NEWTON_STEPS = 8
DECLINED_POSITION = f32(-1e12)  # below every threshold, at every shift


@declare_stage
def evaluate_shift(
    count: int,
    scratch: Column,
    position: Input,
    declined: Input,
    true_threshold: Parameter,
    tie_log_odds: Parameter,
    inverse_noise: Parameter,
    trial_shift: Table,
    has_decline_rules: Constant,
    passing_sum: Sum,
    slope_sum: Sum,
) -> None:
    """Sum the probabilities of passing under `trial_shift[0]`, and their negated derivatives."""
    positions = position
    if has_decline_rules:
        positions = scratch
        for i in lanes(count):
            submitted = position[i]
            scratch[i] = DECLINED_POSITION if declined[i] > 0 else submitted
    shift = trial_shift[0]
    passing = ZERO
    slope = ZERO
    for i in lanes(count):
        probability = compute_probability(
            compute_final_log_odds(positions[i], true_threshold, shift, tie_log_odds, inverse_noise)
        )
        passing = accumulate(passing, probability)
        slope = accumulate(slope, probability * (ONE - probability))
    passing_sum[0] = reduce_sum(passing)
    slope_sum[0] = reduce_sum(slope) * inverse_noise


def solve_clearing_shift(
    evaluate: Callable[[float], tuple[float, float]], target_share: float
) -> tuple[float, float]:
    """Return the shift that accepts `target_share`, and the acceptance probability of ties.

    `evaluate` returns the share that a shift accepts, ties included, and its negated derivative.
    The method is Newton's, safeguarded by bisection.
    """
    low, high, shift, step, iteration = -np.inf, np.inf, 0.0, INITIAL_STEP, 0
    while abs(shift) < MAX_SHIFT:
        share, slope = evaluate(shift)
        if abs(excess := share - target_share) <= SHARE_TOLERANCE:
            return shift, 1.0
        if excess > 0:
            low, share_at_low = shift, share
        else:
            high, share_at_high = shift, share
        iteration += 1
        newton = shift + excess / slope if slope and iteration < MAX_NEWTON_STEPS else np.nan
        if low == 0 == slope and iteration == 1:  # agents that aim at a hard threshold tie on it
            shift = MIN_POSITIVE_SHIFT
        elif np.isinf(high - low):
            shift += np.copysign(np.fmin(abs(newton - shift), step), excess)
            step *= 4
        else:
            middle = float(np.float32((low + high) / 2))
            if middle in (low, high) or high - low <= MIN_POSITIVE_SHIFT:
                return low, (target_share - share_at_high) / (share_at_low - share_at_high)
            shift = newton if low < np.float32(newton) < high else middle
        shift = float(np.float32(shift))
    raise InputError(
        "no shift of the thresholds accepts that share, since some are infinite or out of all "
        "reach.",
        key="decision_maker.capacity",
        hint="Give finite ones, or another capacity.",
    )
