"""Measures as criteria: which direction is better, and which differences are material."""

from typing import Any, NamedTuple

from fairveil.mechanisms.metrics.verdicts import (
    MATERIAL_ACCURACY,
    MATERIAL_GAP,
    MATERIAL_WELFARE,
    Effect,
)
from fairveil.simulation.results.economics import get_loan_profit
from fairveil.simulation.results.record import TodayRecord

LENDER_MEASURES = ("bad_rate", "profit")
MAXIMISED_MEASURES = {"welfare", "net_welfare", "worst_off", "accuracy", "profit"}
# That of profit is in units of the profit on one good loan of the mean exposure.
MATERIAL_SIZES = {"accuracy": MATERIAL_ACCURACY} | dict.fromkeys(
    ("welfare", "net_welfare", "worst_off", *LENDER_MEASURES), MATERIAL_WELFARE
)


class Criterion(NamedTuple):
    """A measure with its `sign`, which is 1 if higher is better and -1 if lower is."""

    measure: str
    sign: int
    material_size: float  # a difference up to this is too small to count

    @classmethod
    def from_measure(cls, measure: str, today: TodayRecord | None = None) -> Criterion:
        """Return the criterion of `measure`. Only profit needs a record's `today`, for its unit."""
        unit = get_loan_profit(today) if measure == "profit" else 1
        sign = 1 if measure in MAXIMISED_MEASURES else -1
        return cls(measure, sign, unit * MATERIAL_SIZES.get(measure, MATERIAL_GAP))

    @property
    def comparative(self) -> str:
        """The better direction, as "higher" or "lower"."""
        return "higher" if self.sign > 0 else "lower"

    @property
    def superlative(self) -> str:
        """The best end, as "highest" or "lowest"."""
        return "highest" if self.sign > 0 else "lowest"

    def orient_effect(self, effect: Effect) -> Effect:
        """Return `effect` with the sign that makes an improvement positive."""
        return effect if self.sign > 0 else effect.negate()

    def is_within_limit(self, values: Any, limit: Any) -> Any:
        """Return whether `values` are at least as good as `limit`. NaN is not."""
        return self.sign * values >= self.sign * limit


def get_group_objective(objective: str) -> str:
    """Return the measure of the worst-off group. The lender's measures do not say how it fares."""
    return "welfare" if objective in LENDER_MEASURES else objective
