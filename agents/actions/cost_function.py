"""The cost `c` of an action, before the agent's cost weight is applied (PFA Table 3)."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.actions.cost_coefficients import CostShape
from fairveil.mechanisms.typing import Floats


class CostFunction(NamedTuple):
    """The parameters of `c`, as a tuple that Numba-compiled solvers can read.

    The numeric features cost `base ** (1 / root)`. The *base cost* is `½ ΔᵀHΔ` if `is_correlated`,
    and otherwise the sum of the per-feature terms `|Δ / scales| ** power`. Both the largest term
    and `sum_bound_factor` times the sum of the terms are lower bounds on it. Each categorical
    feature adds its entry of `transition_costs`.
    """

    hessian: Floats  # H, with shape (numeric features, numeric features)
    inverse_hessian: Floats  # H⁻¹
    scales: Floats
    power: float
    root: float
    is_correlated: bool
    sum_bound_factor: float  # 1 / the largest eigenvalue of the correlation matrix
    steps: Floats
    branching_order: NDArray[np.int64]  # the numeric features that have steps, coarsest first
    transition_costs: Floats  # (categorical features, source level, target level)

    @classmethod
    def from_covariance(
        cls,
        shape: CostShape,
        p: float,
        covariance: Floats,
        steps: Floats,
        transition_costs: list[Floats],
    ) -> Self:
        """Build the cost function for `shape` from the numeric features' `covariance`.

        `p` is the order of the "lp" norm. `transition_costs` holds a square matrix per categorical
        feature, with inf where the target level is unreachable.
        """
        sds = np.sqrt(np.diag(covariance))
        correlation = np.eye(len(steps)) if shape == "lp" else covariance / np.outer(sds, sds)
        scales = sds * (np.sqrt(2) if shape == "quadratic" else 1)
        power, root = {"quadratic": (2, 1), "distance": (2, 2), "lp": (p, p)}[shape]
        branching_order = np.argsort(-steps / scales, kind="stable")[: np.count_nonzero(steps)]
        padded = np.full(
            (len(transition_costs), *[max(map(len, transition_costs), default=0)] * 2), np.inf
        )
        for padded_matrix, matrix in zip(padded, transition_costs, strict=True):
            padded_matrix[: len(matrix), : len(matrix)] = matrix
        return cls(
            np.ascontiguousarray(2 * np.linalg.inv(correlation) / np.outer(scales, scales)),
            correlation * np.outer(scales, scales) / 2,
            scales,
            float(power),
            float(root),
            bool(np.triu(correlation, 1).any()),
            float(1 / np.linalg.eigvalsh(correlation).max(initial=1)),
            steps,
            branching_order,
            padded,
        )

    def compute_max_changes(self, cost: float) -> Floats:
        """Return each numeric feature's largest absolute change among actions within `cost`."""
        return self.scales * cost ** (self.root / self.power)

    def compute_costs(self, values: Floats, changes: Floats) -> Floats:
        """Return the cost of each of `changes` from `values`. Features are on the last axis."""
        numeric_count = len(self.scales)
        numeric_changes = changes[..., :numeric_count]
        if self.is_correlated:
            base = np.einsum(
                "...i,ij,...j", numeric_changes, self.hessian / 2, numeric_changes
            ).clip(0)
        else:
            base = (np.abs(numeric_changes / self.scales) ** self.power).sum(axis=-1)
        total = base ** (1 / self.root)
        for index, transition_costs in enumerate(self.transition_costs, numeric_count):
            codes = values[..., index].astype(int)
            total = total + transition_costs[codes, codes + changes[..., index].astype(int)]
        return total
