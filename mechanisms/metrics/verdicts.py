"""Verdicts on estimates, from their confidence intervals."""

import math
from enum import StrEnum
from typing import NamedTuple

INCONCLUSIVE = "inconclusive"
PASS, FAIL, NO_VERDICT = "pass", "fail", "no verdict"
FOUR_FIFTHS = 0.8
# The smallest difference that is material, by measure.
MATERIAL_GAP, MATERIAL_WELFARE, MATERIAL_ACCURACY = 0.01, 0.002, 0.01
EPSILON = 1e-12


class Verdict(StrEnum):
    """What an interval shows about an effect."""

    HIGHER = "higher"
    LOWER = "lower"
    NEGLIGIBLE = "negligible"  # the interval rules out a material difference
    SAME = "same"  # by construction
    INCONCLUSIVE = INCONCLUSIVE
    UNDEFINED = "undefined"


class Effect(NamedTuple):
    """An estimate with the ends of its 95% interval, which are NaN if there is no interval."""

    value: float
    low: float = math.nan
    high: float = math.nan

    def compare_with(self, bound: float) -> int:
        """Return 1 if the interval is above `bound`, -1 if it is below, and otherwise 0."""
        return 1 if self.low > bound + EPSILON else -1 if self.high < bound - EPSILON else 0

    def judge(self, material: float = 0) -> Verdict:
        """Return the verdict, where a difference of up to `material` is too small to count."""
        if math.isnan(self.value):
            return Verdict.UNDEFINED
        if self.low == self.high == 0:
            return Verdict.SAME
        if self.compare_with(0) and abs(self.value) > material:
            return Verdict.HIGHER if self.value > 0 else Verdict.LOWER
        if -material <= self.low and self.high <= material:
            return Verdict.NEGLIGIBLE
        return Verdict.INCONCLUSIVE

    def get_sign(self, material: float = 0) -> int:
        """Return 1 if the verdict is `HIGHER`, -1 if it is `LOWER`, and otherwise 0."""
        return {Verdict.HIGHER: 1, Verdict.LOWER: -1}.get(self.judge(material), 0)

    def negate(self) -> Effect:
        """Return the effect with the opposite sign."""
        return Effect(-self.value, -self.high, -self.low)

    def widen(self, factor: float) -> Effect:
        """Return the effect with each end of its interval `factor` times as far from its value."""
        return Effect(self.value, *(self.value + factor * (end - self.value) for end in self[1:]))


def judge_four_fifths(impact_ratio: Effect, acceptance: float) -> str:
    """Return the verdict on the impact ratio of a rule with this overall acceptance rate."""
    if not is_selective(acceptance):
        return NO_VERDICT
    # A ratio of exactly 0.8 passes.
    side = impact_ratio.compare_with(FOUR_FIFTHS - 2 * EPSILON)
    return {1: PASS, -1: FAIL}.get(side, INCONCLUSIVE)


def is_selective(acceptance: float) -> bool:
    """Return whether a rule with this acceptance rate separates enough people to be judged."""
    return 0.01 - EPSILON <= acceptance <= 0.99 + EPSILON
