"""The L2-regularised logistic loss and its solvers."""

from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit

from fairveil.mechanisms.typing import Bools, Floats

MAX_STEPS = 200
NEWTON_TOLERANCE = 1e-10  # on the Newton decrement relative to the loss; the final step squares it


class LogisticLoss:
    """The loss of Rawls Eq. 4 with λ = ½, which is scikit-learn's `C` = 1.

    The parameter vector `theta` ends with the intercept, which is not penalised.
    """

    def __init__(self, matrix: Any, labels: Bools, weights: Floats | None) -> None:
        self.matrix, self.labels = matrix, labels
        self.weights = np.ones(len(labels)) if weights is None else weights / weights.mean()
        self.ridge = np.append(np.ones(matrix.shape[1]), 0)

    def compute_scores(self, theta: Floats) -> Floats:
        """Return each row's log-odds under `theta`."""
        return self.matrix @ theta[:-1] + theta[-1]

    def compute_log_loss(self, scores: Floats) -> float:
        """Return the weighted mean loss of `scores`, without the penalty."""
        negative_margins = np.where(self.labels, -scores, scores)
        losses = np.maximum(negative_margins, 0) + np.log1p(np.exp(-np.abs(negative_margins)))
        return float(self.weights @ losses / len(scores))

    def compute_gradient(self, theta: Floats, scores: Floats) -> Floats:
        """Return the gradient of the total loss at `theta`, given its `scores` (Rawls Eq. 6)."""
        residuals = self.weights * (expit(scores) - self.labels)
        return np.append(self.matrix.T @ residuals, residuals.sum()) + self.ridge * theta

    def compute_hessian(self, theta: Floats, row_multiplicity: float = 1) -> Floats:
        """Return the Hessian at `theta`, with each row counted `row_multiplicity` times."""
        scores, matrix = self.compute_scores(theta), self.matrix
        curvatures = row_multiplicity * self.weights * expit(scores) * expit(-scores)
        if sparse.issparse(matrix):
            weight_block = (matrix.T @ matrix.multiply(curvatures[:, None])).toarray()
        else:
            scaled = matrix * np.sqrt(curvatures)[:, None]
            weight_block = scaled.T @ scaled
        intercept_column = matrix.T @ curvatures
        return np.block(
            [[weight_block, intercept_column[:, None]], [intercept_column, curvatures.sum()]]
        ) + np.diag(self.ridge)

    def compute_objective(self, theta: Floats, scores: Floats) -> float:
        """Return the penalised loss per row at `theta`, given its `scores`."""
        return self.compute_log_loss(scores) + self.ridge @ theta**2 / (2 * len(scores))

    def minimise_newton(self, theta: Floats) -> Floats:
        """Return the minimiser by Newton's method from `theta`, with a backtracking line search."""
        for _ in range(MAX_STEPS):
            scores = self.compute_scores(theta)
            gradient, loss = (
                self.compute_gradient(theta, scores),
                self.compute_objective(theta, scores),
            )
            step = linalg.cho_solve(linalg.cho_factor(self.compute_hessian(theta)), gradient)
            if gradient @ step < NEWTON_TOLERANCE * loss * len(scores):
                return theta - step
            while self.compute_objective(theta - step, self.compute_scores(theta - step)) > loss:
                step /= 2
            theta = theta - step
        return theta

    def minimise_with_signs(self, start: Floats, signs: Floats) -> Floats:
        """Return the minimiser subject to `signs * theta >= 0`, by L-BFGS-B from `start`."""
        from scipy import optimize

        def evaluate_objective(theta: Floats) -> tuple[float, Floats]:
            scores = self.compute_scores(theta)
            gradient = self.compute_gradient(theta, scores) / len(scores)
            return self.compute_objective(theta, scores), gradient

        bounds = optimize.Bounds(np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf))
        return optimize.minimize(
            evaluate_objective,
            np.where(signs * start < 0, 0, start),
            method="L-BFGS-B",
            jac=True,
            bounds=bounds,
            options={"gtol": 1e-8, "ftol": 1e-15, "maxcor": 30},
        ).x

    def minimise_lbfgs(self, start: Floats, hessian: Floats) -> Floats:
        """Return the minimiser by L-BFGS from a nearby `start`.

        The approximate `hessian` preconditions the problem, so that few iterations are needed.
        """
        from scipy import optimize

        row_count = len(self.labels)
        cholesky_factor = linalg.cholesky(hessian / row_count + 1e-9 * np.eye(len(start)))

        def evaluate_objective(preconditioned: Floats) -> tuple[float, Floats]:
            """Return the objective and its gradient in the preconditioned coordinates."""
            theta = linalg.solve_triangular(cholesky_factor, preconditioned)
            scores = self.compute_scores(theta)
            gradient = self.compute_gradient(theta, scores) / row_count
            return self.compute_objective(theta, scores), linalg.solve_triangular(
                cholesky_factor, gradient, trans="T"
            )

        options = {"gtol": 1e-7, "ftol": 1e-15}
        result = optimize.minimize(
            evaluate_objective,
            cholesky_factor @ start,
            method="L-BFGS-B",
            jac=True,
            options=options,
        )
        return linalg.solve_triangular(cholesky_factor, result.x)
