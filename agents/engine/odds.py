"""Acceptance odds, in portable kernel code.

Candidates with nearby thresholds share one exponential per agent: the odds against passing a
threshold are those against passing a nearby *anchor*, times a factor that is the same for all
agents. They are exact up to 40 times the noise from the threshold.
"""

from fairveil.agents.engine.dtypes import ONE, TWO, ZERO, Real, f32
from fairveil.agents.engine.primitives import exp, maximum, minimum

MAX_LOG_ODDS = f32(40)  # no uniform draw can overturn these odds
# In units of the noise. Their sum keeps a product of odds within float32's range.
MAX_ANCHOR_DISTANCE, MAX_EXPONENT = f32(20), f32(60)
ROUNDING_CONSTANT = f32(1.5 * 2**23)  # a float32 sum with this has no fractional part


def compute_log_odds(position: Real, threshold: Real, inverse_noise: Real) -> Real:
    """Return the log-odds of acceptance at `position`. An `inverse_noise` of 0 is a hard rule."""
    hard = MAX_LOG_ODDS if position >= threshold else -MAX_LOG_ODDS
    return (position - threshold) * inverse_noise if inverse_noise > ZERO else hard


def compute_final_log_odds(
    position: Real, threshold: Real, shift: Real, tie_log_odds: Real, inverse_noise: Real
) -> Real:
    """Return the log-odds of acceptance after a capacity's `shift`, with its rule for ties."""
    margin = (position - threshold) - shift
    hard = MAX_LOG_ODDS if margin > ZERO else (tie_log_odds if margin == ZERO else -MAX_LOG_ODDS)
    return margin * inverse_noise if inverse_noise > ZERO else hard


def compute_probability(log_odds: Real) -> Real:
    """Return the logistic function of `log_odds`."""
    odds = exp(minimum(log_odds, -log_odds))  # of the less likely outcome, so they cannot overflow
    return (ONE if log_odds >= ZERO else odds) / (ONE + odds)


def compute_odds_against(log_odds: Real) -> Real:
    """Return `exp(-log_odds)`, clipped to stay within float32's range."""
    return exp(minimum(maximum(-log_odds, -MAX_EXPONENT), MAX_EXPONENT))


def find_anchor(threshold: Real, inverse_noise: Real) -> Real:
    """Return the anchor of `threshold`, on a fixed grid so that candidates are independent."""
    if inverse_noise == ZERO:
        return threshold
    spacing = TWO * MAX_ANCHOR_DISTANCE / inverse_noise
    anchor = ((threshold / spacing + ROUNDING_CONSTANT) - ROUNDING_CONSTANT) * spacing
    distance = (threshold - anchor) * inverse_noise
    return anchor if maximum(distance, -distance) <= MAX_ANCHOR_DISTANCE else threshold
