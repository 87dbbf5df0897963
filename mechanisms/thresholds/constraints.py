"""The fairness constraints that a decision-maker can enforce."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fairveil.mechanisms.errors import InputError, suggest_choice

# Takes the count arrays `tp`, `fn`, `fp` and `tn` as keywords.
RateFunction = Callable[..., Any]


class Constraint(NamedTuple):
    """A fairness constraint: the rates whose gaps between groups must sum to at most a tolerance.

    With `maximin`, the lowest group's rate is maximised instead. No group's rate may fall, and the
    tolerance is the largest allowed loss of accuracy.
    """

    name: str
    rates: tuple[str | RateFunction, ...]
    default_tolerance: float
    maximin: bool = False

    def resolve_tolerance(self, requested: float | None) -> float:
        """Return the `requested` tolerance, or the default if it is None."""
        return self.default_tolerance if requested is None else requested


MAX_GROUPS = 1000
NONE = "none"
CONSTRAINTS = {
    constraint.name: constraint
    for constraint in (
        Constraint(NONE, (), 0.0),
        Constraint("dp", ("acceptance",), 0.01),
        Constraint("eop", ("tpr",), 0.01),
        Constraint("pp", ("precision",), 0.01),
        Constraint("eo", ("tpr", "fpr"), 0.05),
        Constraint("maximin", ("acceptance",), 0.01, maximin=True),
        Constraint("maximin_tpr", ("tpr",), 0.01, maximin=True),
        Constraint("maximin_accuracy", ("accuracy",), 0.01, maximin=True),
    )
}


def resolve_constraint(constraint: str | RateFunction, name: str | None = None) -> Constraint:
    """Look up `constraint` by name, or build one called `name` that equalises a user's rate."""
    if callable(constraint):
        return Constraint(name or str(getattr(constraint, "__name__", "own")), (constraint,), 0.01)
    if constraint not in CONSTRAINTS:
        raise InputError(
            f"{constraint!r} is unknown.",
            key="constraint",
            hint=suggest_choice(constraint, CONSTRAINTS),
        )
    return CONSTRAINTS[constraint]
