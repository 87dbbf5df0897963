"""The unconstrained action space, in which all agents move along one line (PFA Eq. 17)."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from fairveil.agents.actions.cost_coefficients import CostCoefficients, CostShape
from fairveil.mechanisms.typing import Floats


@dataclass(frozen=True)
class UnconstrainedActionSpace:
    """The minimum-cost direction in which to gain score on one linear scorer.

    `kappa` is the squared gain of the best action at unit distance. Per unit of score gained, the
    features change by `direction`, and qualification by `improvement`. The field names are stored
    in checkpoints.
    """

    kappa: float
    direction: dict[str, float]
    improvement: float

    @classmethod
    def from_weights(
        cls,
        weights: Mapping[str, float],
        covariance: Floats,
        qualification_weights: Mapping[str, float],
        improvement_share: float,
        p: float | None = None,
    ) -> Self:
        """Build the space from a scorer's `weights` on the mutable features.

        `covariance` is those features' `MΣMᵀ`. A unit of each adds `improvement_share` times its
        entry in `qualification_weights` to qualification. With `p`, the cost is the `p`-norm of the
        changes in standard deviations.
        """
        weight_vector = np.array(list(weights.values()))
        ascent = (
            covariance @ weight_vector
            if p is None
            else _compute_steepest_ascent(weight_vector, np.sqrt(np.diag(covariance)), p)
        )
        kappa = max(float(weight_vector @ ascent), 0.0)
        steps = ascent / kappa if kappa > 0 else np.zeros_like(ascent)
        direction = dict(zip(weights, steps.tolist(), strict=True))
        slope = sum(weight * direction[name] for name, weight in qualification_weights.items())
        return cls(kappa, direction, improvement_share * slope)

    def compute_cost_coefficients(
        self, shape: CostShape, weights: Floats, sd: float
    ) -> CostCoefficients:
        """Return each group's coefficients for a gain in units of `sd`."""
        return CostCoefficients.from_kappa(shape, weights, self.kappa / sd**2)

    def get_improvement_rate(self) -> float:
        """Return the qualification gained per unit of score."""
        return self.improvement

    def add_candidates(self, true: Any, candidates: tuple[Any, ...]) -> Self:
        """Return this space, since all mechanisms share its scorer."""
        return self

    def describe_actions(self, sd: float, max_gains: dict[str, float]) -> dict[str, Any]:
        """Return this space's entries in a run's record. `max_gains` is by group, in `sd`."""
        return {
            "moves": "free",
            "kappa": self.kappa,
            "reach_in_sd": max_gains,
            "move_per_sd": {name: step * sd for name, step in self.direction.items()},
        }

    def get_state(self) -> dict[str, Any] | None:
        """Return the fields that a saved model stores."""
        return asdict(self)


def _compute_steepest_ascent(weights: Floats, stds: Floats, p: float) -> Floats:
    """Return the change with the largest gain per `p`-norm, scaled so that it gains `kappa`.

    The norm is of the change divided by the features' standard deviations, `stds`.
    """
    slopes = np.abs(weights) * stds
    if not slopes.any():
        return slopes
    unit_change = (
        np.eye(len(slopes))[slopes.argmax()] if p == 1 else (slopes / slopes.max()) ** (1 / (p - 1))
    )
    unit_change /= np.linalg.norm(unit_change, p)
    return np.sign(weights) * stds * unit_change * (slopes @ unit_change)
