"""Gradient descent with momentum on the logistic loss."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from fairveil.mechanisms.training.logistic import LogisticLoss
from fairveil.mechanisms.typing import Floats

MAX_STEPS = 100_000
GRADIENT_TOLERANCE = 1e-8  # per row


@dataclass(frozen=True)
class GradientDescentResult:
    """The final parameters of a gradient descent, with its learning curve."""

    theta: Floats
    curve: list[tuple[int, float, float]]  # step, training loss and validation loss
    converged: bool


def minimise_with_momentum(
    training: LogisticLoss, validation: LogisticLoss
) -> GradientDescentResult:
    """Minimise the `training` loss by Rawls Eqs. 5 and 6, and record both losses.

    The learning rate α and the momentum β follow from the largest and smallest curvature.
    """
    row_count, parameter_count = len(training.labels), len(training.ridge)
    max_curvature = linalg.eigvalsh(training.compute_hessian(np.zeros(parameter_count)))[-1]
    # The penalty gives every direction a curvature of about 1.
    beta = (1 - np.sqrt(min(0.5 / max_curvature, 1))) ** 2
    alpha = 1 / (max_curvature * (1 - beta))
    theta, velocity, curve, next_recorded_step = (
        np.zeros(parameter_count),
        np.zeros(parameter_count),
        [],
        0.0,
    )
    for step in range(MAX_STEPS + 1):
        scores = training.compute_scores(theta)
        gradient = training.compute_gradient(theta, scores)
        converged = bool(np.abs(gradient).max() < GRADIENT_TOLERANCE * row_count)
        if converged or step >= next_recorded_step:
            validation_loss = validation.compute_log_loss(validation.compute_scores(theta))
            curve.append((step, training.compute_log_loss(scores), validation_loss))
            next_recorded_step = max(step + 1, 1.05 * step)
        if converged:
            break
        velocity = beta * velocity + (1 - beta) * gradient
        theta = theta - alpha * velocity
    return GradientDescentResult(theta, curve, converged)
