"""Monotone constraints: the direction in which each feature may change a score."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import linalg

from fairveil.mechanisms.typing import Floats

# By numeric feature: 1 if the score never falls as the feature rises, and -1 if it never rises.
type Directions = Mapping[str, int]

NO_DIRECTIONS: Directions = {}
DIRECTION_NAMES = {1: "up", -1: "down"}


class SignProjection:
    """The projection onto `signs * theta >= 0` in the norm of a Hessian.

    Projecting a Newton step in that norm minimises the quadratic model under the constraints.
    Clipping the step would not, because correlated coefficients have to compensate.
    """

    def __init__(self, cholesky_factor: Any, signs: Floats) -> None:
        """Prepare the dual problem. `cholesky_factor` is `scipy.linalg.cho_factor(hessian)`."""
        self._signs, indexes = signs, np.flatnonzero(signs)
        self._normals = np.zeros((len(indexes), len(signs)))
        self._normals[np.arange(len(indexes)), indexes] = signs[indexes]
        self._corrections = linalg.cho_solve(cholesky_factor, self._normals.T)
        self._dual_factor = linalg.cholesky(self._normals @ self._corrections)

    def __call__(self, theta: Floats) -> Floats:
        """Return the feasible point nearest to `theta`."""
        if ((slacks := self._normals @ theta) >= 0).all():
            return theta
        from scipy.optimize import nnls

        target = -linalg.solve_triangular(self._dual_factor, slacks, trans="T")
        multipliers, _ = nnls(self._dual_factor, target)
        theta = theta + self._corrections @ multipliers
        # Rounding leaves an active constraint's coefficient on either side of 0.
        is_active = (self._signs * theta < 0) | (multipliers @ np.abs(self._normals) > 0)
        return np.where(is_active, 0.0, theta)
