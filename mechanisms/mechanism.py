"""A mechanism: a named decision rule that a decision-maker can apply."""

from dataclasses import dataclass

from fairveil.mechanisms.thresholds.constraints import Constraint


def parse_mechanism_name(name: str) -> tuple[str, float | None]:
    """Split a name such as "dp@0.05" into its constraint's name and its tolerance, if any."""
    constraint_name, _, tolerance = name.partition("@")
    return constraint_name, float(tolerance) if tolerance else None


@dataclass(frozen=True)
class Mechanism:
    """A mechanism, resolved against a scenario's constraints and tolerances.

    `constraint` is None if the mechanism cannot be fitted, because only the user's thresholds or
    scorer define it. `requested_tolerance` is None unless the user set one.
    """

    name: str
    constraint_name: str
    constraint: Constraint | None
    requested_tolerance: float | None

    @property
    def tolerance(self) -> float:
        """The gap that the constraint allows on the training rows."""
        assert self.constraint
        return self.constraint.resolve_tolerance(self.requested_tolerance)
