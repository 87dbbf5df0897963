"""In-processing: training a scorer so that one threshold for all groups meets a constraint."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from scipy import linalg
from scipy.special import expit

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.metrics.confusion import UNLABELLED
from fairveil.mechanisms.scorers.base import FittedScorer
from fairveil.mechanisms.scorers.linear import DesignMatrixEncoder, fit_scorer, limit_to_one_thread
from fairveil.mechanisms.thresholds.optimizer import ThresholdSolution
from fairveil.mechanisms.training.boosting import MAX_TREES, CrossValidatedBoosters
from fairveil.mechanisms.training.lagrangian import (
    TARGET_FRACTION,
    ConstraintSpec,
    LagrangeMultipliers,
    TrainingTargets,
)
from fairveil.mechanisms.training.logistic import LogisticLoss
from fairveil.mechanisms.training.monotone import NO_DIRECTIONS, Directions, SignProjection
from fairveil.mechanisms.training.split import assign_folds
from fairveil.mechanisms.typing import Floats

# A fit continues past `default_steps` until one of this many last steps meets the tolerance.
RECENT_STEP_COUNT = 40
# A fit whose gap exceeds the tolerance by more is not repeated with a lower target.
MAX_RETRY_EXCESS = 0.1
# A fraction of the Newton step, so that a linear scorer tracks the multipliers as trees do.
STEP_SIZE = 0.25
MAX_HESSIAN_ROWS = 8000
MAX_COLUMNS = 3000
# The multipliers can leave a leaf with almost no curvature, and its value would then diverge.
LEAF_L2_PENALTY = 10
FOLD_COUNT = 2  # three are no more accurate, and slower


class ConstrainedFit(NamedTuple):
    """A constrained scorer, with its single threshold and the resulting counts."""

    fitted_scorer: FittedScorer
    solution: ThresholdSolution


class IncrementalLearner(Protocol):
    """A learner that is trained one step at a time, under row weights that change between steps."""

    min_steps: int  # before its scorer can be used
    default_steps: int

    def step(self, positive_weights: Floats, total_weights: Floats) -> Floats:
        """Reduce the weighted loss, and return training scores (out of fold, if it can overfit)."""

    def build_scorer(self, step: int) -> FittedScorer:
        """Return the scorer as it was after the step with index `step`."""


def fit_constrained(
    scorer_type: str,
    features: pd.DataFrame,
    targets: TrainingTargets,
    spec: ConstraintSpec,
    directions: Directions = NO_DIRECTIONS,
) -> ConstrainedFit:
    """Train the learner `LEARNERS[scorer_type]` under `spec`, monotone in `directions`.

    The solution's tolerance exceeds `spec.tolerance` if no step met the constraint.
    """
    result = _fit_once(scorer_type, features, targets, spec, directions)
    if spec.tolerance > 0 and 0 < result.solution.tolerance - spec.tolerance <= MAX_RETRY_EXCESS:
        # A small group's rate changes in jumps, so targeting a gap of 0 may meet the tolerance.
        retry = _fit_once(scorer_type, features, targets, spec, directions, target_fraction=0)
        result = min(result, retry, key=lambda candidate: candidate.solution.tolerance)
    return result


def _fit_once(
    scorer_type: str,
    features: pd.DataFrame,
    targets: TrainingTargets,
    spec: ConstraintSpec,
    directions: Directions,
    target_fraction: float = TARGET_FRACTION,
) -> ConstrainedFit:
    """Train towards a gap of `target_fraction` times the tolerance, and return the best step."""
    multipliers = LagrangeMultipliers(targets, spec, target_fraction)
    with limit_to_one_thread():
        learner: IncrementalLearner = LEARNERS[scorer_type](features, targets, directions)
        for step_count in range(3 * learner.default_steps):
            if step_count >= learner.default_steps and multipliers.is_met(RECENT_STEP_COUNT):
                break
            multipliers.record_step(learner.step(*multipliers.compute_loss_weights()))
    best_step = multipliers.find_best_step(learner.min_steps - 1)
    return ConstrainedFit(learner.build_scorer(best_step), multipliers.steps[best_step])


class IncrementalLinearLearner:
    """A learner that takes damped Newton steps from the unconstrained logistic regression."""

    min_steps, default_steps = 1, 60

    def __init__(
        self, features: pd.DataFrame, targets: TrainingTargets, directions: Directions
    ) -> None:
        labelled_rows = np.flatnonzero(targets.labels != UNLABELLED)
        labels, weights = targets.labels[labelled_rows] == 1, targets.weights
        self._encoder = DesignMatrixEncoder(features, weights)
        if self._encoder.width > MAX_COLUMNS:
            raise InputError(
                f"a logistic scorer under a constraint takes {MAX_COLUMNS:,} numbers and "
                f"categories, and these are {self._encoder.width:,}.",
                hint="Drop any identifier, or boost.",
            )
        unconstrained = fit_scorer(
            features.iloc[labelled_rows],
            labels,
            None if weights is None else weights[labelled_rows],
            directions=directions,
        )
        self._matrix, start = (
            self._encoder.build_operator(features),
            self._encoder.compute_coefficients(unconstrained),
        )
        stride = -(-len(labelled_rows) // MAX_HESSIAN_ROWS)
        sample_loss = LogisticLoss(
            self._encoder.build_matrix(features.iloc[labelled_rows[::stride]]),
            labels[::stride],
            None
            if targets.exposures is None
            else (targets.exposures + 1e-9)[labelled_rows[::stride]],
        )
        # The multipliers add weight where the unconstrained loss is flat, so steps based on its
        # curvature alone would overshoot.
        curvature = sample_loss.compute_hessian(start, stride) + sample_loss.compute_hessian(
            0 * start, stride / 4
        )
        self._cholesky_factor, self._ridge = linalg.cho_factor(curvature), sample_loss.ridge
        self._project = SignProjection(self._cholesky_factor, self._encoder.get_signs(directions))
        self._initial_theta, self._thetas, self._scores = start, list[Floats](), np.empty(0)

    def step(self, positive_weights: Floats, total_weights: Floats) -> Floats:
        # The first step is the unconstrained scorer, which may already meet the constraint.
        """Take one damped Newton step, and return the training scores."""
        theta = self._initial_theta
        if self._thetas:
            residuals, theta = (
                total_weights * expit(self._scores) - positive_weights,
                self._thetas[-1],
            )
            gradient = np.append(self._matrix.T @ residuals, residuals.sum()) + self._ridge * theta
            step_size = STEP_SIZE / max(1.0, total_weights.mean() / 2)
            theta = self._project(
                theta - step_size * linalg.cho_solve(self._cholesky_factor, gradient)
            )
        self._thetas.append(theta)
        self._scores = self._matrix @ theta[:-1] + theta[-1]
        return self._scores

    def build_scorer(self, step: int) -> FittedScorer:
        """Return the linear scorer of the step with index `step`."""
        return FittedScorer(
            self._encoder.build_scorer(self._thetas[step][:-1], self._thetas[step][-1])
        )


class IncrementalBoostedLearner:
    """A learner that adds a tree to the final model and to each fold's, under the same weights."""

    min_steps, default_steps = 20, MAX_TREES

    def __init__(
        self, features: pd.DataFrame, targets: TrainingTargets, directions: Directions
    ) -> None:
        rng = np.random.default_rng(0)
        folds = assign_folds(targets.groups, targets.labels, FOLD_COUNT, rng, targets.person_ids)
        if not folds.any():
            raise InputError("boosting needs rows of more than one person.")
        self._boosters = CrossValidatedBoosters(
            features,
            targets.labels == 1,
            None,
            folds,
            directions,
            objective="none",
            lambda_l2=LEAF_L2_PENALTY,
        )
        positive_rate, negative_rate = (
            np.average(targets.labels == label, weights=targets.weights) for label in (1, 0)
        )
        self._base_score = float(np.log(positive_rate / negative_rate))

    def step(self, positive_weights: Floats, total_weights: Floats) -> Floats:
        """Add one tree to every booster, and return the out-of-fold scores."""

        def add_tree(booster: Any, rows: Any) -> None:
            """Add one tree to `booster`, which trains on `rows`."""

            def compute_derivatives(scores: Floats, _: Any) -> tuple[Floats, Floats]:
                """Return each row's gradient and Hessian of the weighted logistic loss."""
                probabilities = 1 / (1 + np.exp(-self._base_score - scores))
                weighted = total_weights[rows] * probabilities
                return weighted - positive_weights[rows], weighted * (1 - probabilities)

            booster.update(fobj=compute_derivatives)

        self._boosters.map_boosters(add_tree)
        return self._base_score + self._boosters.get_out_of_fold_scores()

    def build_scorer(self, step: int) -> FittedScorer:
        """Return the scorer of the first `step + 1` trees."""
        return self._boosters.build_scorer(step + 1, self._base_score)


LEARNERS: dict[str, Any] = {
    "logistic": IncrementalLinearLearner,
    "boosting": IncrementalBoostedLearner,
}
