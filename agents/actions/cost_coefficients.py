"""The cost of a score gain, as a polynomial in the gain."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from fairveil.agents.engine.dtypes import Real
from fairveil.mechanisms.typing import Floats

CostShape = Literal["quadratic", "distance", "lp"]

# Below this κ, in sd², no gain that float32 can represent has positive net utility.
MIN_KAPPA = 1e-12


def compute_gain_cost(gain: Real, quadratic: Real, linear: Real) -> Real:
    """Return the cost of `gain` for either cost shape: `quadratic` or `linear` is zero."""
    return (quadratic * gain + linear) * gain


@dataclass(frozen=True)
class CostCoefficients:
    """The coefficients of each group's cost of a gain in sd, each with shape (groups,).

    All are zero if no agent can act. The field names are stored in checkpoints.
    """

    quadratic: Floats
    linear: Floats

    @classmethod
    def from_kappa(cls, shape: CostShape, weights: Floats, kappa: float) -> Self:
        """Build the coefficients for unconstrained actions from the groups' cost `weights`.

        `kappa` is the squared gain, in sd², of the best action at unit distance.
        """
        zeros = np.zeros(len(weights))
        if kappa < MIN_KAPPA:
            return cls(zeros, zeros)
        if shape == "quadratic":
            return cls(weights / (2 * kappa), zeros)
        return cls(zeros, weights / np.sqrt(kappa))

    @classmethod
    def from_cost_weights(cls, weights: Floats) -> Self:
        """Build the coefficients for frontiers, which multiply an action's cost, not its gain."""
        return cls(np.zeros(len(weights)), weights)

    def scale_by(self, factor: float | Floats) -> Self:
        """Return the coefficients multiplied by `factor`, a scalar or one value per group."""
        return type(self)(self.quadratic * factor, self.linear * factor)

    @property
    def can_act(self) -> bool:
        """Whether any coefficient is nonzero."""
        return bool(self.quadratic.any() or self.linear.any())

    @property
    def max_gain(self) -> Floats:
        """Each group's gain that costs 1, the utility of acceptance. It is 0 if none can act."""
        if self.quadratic.any():
            return self.quadratic**-0.5
        return 1 / self.linear if self.can_act else self.linear
