"""Formatting of effects and verdicts, shared by all commands and the dashboard."""

import math
from collections.abc import Mapping

from fairveil.mechanisms.metrics.verdicts import (
    EPSILON,
    FAIL,
    INCONCLUSIVE,
    NO_VERDICT,
    PASS,
    Effect,
    Verdict,
)
from fairveil.reporting.criteria import Criterion
from fairveil.reporting.formatting import (
    count_money_decimals,
    format_money,
    format_number,
    format_range,
    format_significant,
)
from fairveil.simulation.results.economics import get_loan_profit
from fairveil.simulation.results.record import TodayRecord

LARGE_EFFECT = 0.05
VERDICT_PHRASES = {
    Verdict.HIGHER: "raises",
    Verdict.LOWER: "lowers",
    Verdict.NEGLIGIBLE: "has a negligible effect on",
    Verdict.SAME: "does not change",
    Verdict.INCONCLUSIVE: "has an inconclusive effect on",
    Verdict.UNDEFINED: "has an undefined effect on",
}
FOUR_FIFTHS_PHRASES = {
    PASS: "passes the four-fifths rule",
    FAIL: "fails the four-fifths rule",
    INCONCLUSIVE: "is inconclusive under the four-fifths rule",
    NO_VERDICT: "gets no verdict, since nearly everyone gets the same decision",
}


def format_effect(effect: Effect, measure: str = "") -> str:
    """Format an `effect` on `measure` as "value±margin".

    A share gets more decimals if it is small but significant.
    """
    if math.isnan(effect.value):
        return Verdict.UNDEFINED
    if measure == "profit":
        decimals = _count_decimals(effect)
    else:
        decimals = (
            len(format_significant(effect.value).partition(".")[2]) if effect.get_sign() else 3
        )
    margin = "" if math.isnan(effect.low) else f"±{(effect.high - effect.low) / 2:,.{decimals}f}"
    return f"{effect.value:+z,.{decimals}f}{margin}"


def format_estimate(estimate: Effect, measure: str = "") -> str:
    """Format `estimate` of `measure` as "value (low to high)", without any missing interval."""
    value, low, high = estimate
    if measure == "profit":
        return format_money(value, decimals=_count_decimals(estimate)) + _format_interval(
            estimate, measure
        )
    return format_number(value) + ("" if math.isnan(low) else f" ({format_range(low, high)})")


def format_percentage_points(share: float) -> str:
    """Format `share` in percentage points, with two significant digits if it is below 1 point."""
    value = 100 * share
    decimals = (
        1 if not 1e-7 < abs(value) < 0.995 else min(1 - math.floor(math.log10(abs(value))), 5)
    )
    return f"{value:z.{decimals}f} points"


def describe_effects(
    effects: Mapping[str, Effect],
    labels: Mapping[str, str],
    with_intervals: bool = False,
    today: TodayRecord | None = None,
) -> str:
    """Return a predicate such as "lowers welfare by 1.2 points".

    `effects` and `labels` are keyed by measure. An inconclusive effect whose estimate is large gets
    its interval even without `with_intervals`. `today` gives the unit of a material profit.
    """
    parts, labels_by_phrase = [], dict[str, list[str]]()
    for measure, label in labels.items():
        effect, is_money = effects[measure], measure == "profit"
        size = (
            format_money(abs(effect.value), decimals=_count_decimals(effect))
            if is_money
            else format_percentage_points(abs(effect.value))
        )
        # A significant effect is stated even if it is not material.
        if sign := effect.get_sign():
            interval = (
                _format_interval(effect if sign > 0 else effect.negate(), measure) * with_intervals
            )
            parts.append(f"{VERDICT_PHRASES[effect.judge()]} {label} by {size}{interval}")
        elif math.isnan(effect.low) and abs(effect.value) > EPSILON:
            parts.append(f"seems to {'raise' if effect.value > 0 else 'lower'} {label} by {size}")
        else:
            verdict = effect.judge(Criterion.from_measure(measure, today).material_size)
            is_large = abs(effect.value) > LARGE_EFFECT * (
                get_loan_profit(today) if is_money else 1
            )
            interval = _format_interval(effect, measure) * (with_intervals or is_large)
            labels_by_phrase.setdefault(VERDICT_PHRASES[verdict], []).append(label + interval)
    parts += [f"{phrase} {' and '.join(names)}" for phrase, names in labels_by_phrase.items()]
    return ", and ".join(parts)


def _count_decimals(effect: Effect) -> int:
    """Return the decimals for an `effect` in money, from the largest of its numbers."""
    return count_money_decimals(max((abs(end) for end in effect if math.isfinite(end)), default=0))


def _format_interval(effect: Effect, measure: str) -> str:
    """Format the interval of `effect` in money or percentage points, or "" if it has no width."""
    if not effect.low < effect.high:
        return ""
    if measure == "profit":
        low, high = (format_money(end, decimals=_count_decimals(effect)) for end in effect[1:])
        return f" ({low} to {high})"
    return f" ({100 * effect.low:z.1f} to {100 * effect.high:z.1f} points)"
