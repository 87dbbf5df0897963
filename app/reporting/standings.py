"""Joint verdicts on a regime, from its effects on a gap and on an objective."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from fairveil.mechanisms.metrics.verdicts import Effect, Verdict
from fairveil.reporting.criteria import Criterion

WITHHOLDING_REGIMES = ("private", "pfa")
DEFAULT_CRITERIA = Criterion.from_measure("dp_gap"), Criterion.from_measure("welfare")


class Standing(StrEnum):
    """The joint verdict on two effects, in order of precedence."""

    BETTER = "better"
    TRADE_OFF = "trade-off"
    POSSIBLE_TRADE_OFF = "possible trade-off"
    WORSE = "worse"
    INCONCLUSIVE = Verdict.INCONCLUSIVE.value
    NEGLIGIBLE = Verdict.NEGLIGIBLE.value
    SAME = Verdict.SAME.value


def judge_standing(
    gap: Effect, objective: Effect, criteria: Sequence[Criterion] = DEFAULT_CRITERIA
) -> Standing:
    """Return the standing of a choice with these effects on the two `criteria`."""
    gains = [
        (criterion.material_size, criterion.orient_effect(effect))
        for criterion, effect in zip(criteria, (gap, objective), strict=True)
    ]
    verdicts = {gain.judge(min_size) for min_size, gain in gains}
    if {Verdict.HIGHER, Verdict.LOWER} <= verdicts:
        return Standing.TRADE_OFF
    if Verdict.HIGHER in verdicts:
        has_no_loss = all(gain.compare_with(-min_size) > 0 for min_size, gain in gains)
        return Standing.BETTER if has_no_loss else Standing.POSSIBLE_TRADE_OFF
    if Verdict.LOWER in verdicts:
        has_no_gain = all(gain.compare_with(min_size) < 0 for min_size, gain in gains)
        return Standing.WORSE if has_no_gain else Standing.POSSIBLE_TRADE_OFF
    if verdicts == {Verdict.SAME}:
        return Standing.SAME
    is_negligible = verdicts <= {Verdict.NEGLIGIBLE, Verdict.SAME}
    return Standing.NEGLIGIBLE if is_negligible else Standing.INCONCLUSIVE


def combine_standings(standings: Iterable[Standing]) -> Standing:
    """Return the one of `standings` that has the highest precedence."""
    return min(standings, key=list(Standing).index)
