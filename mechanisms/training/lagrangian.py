"""Lagrange multipliers that enforce a constraint while a scorer is trained (PFA Eq. 4).

Each group has a multiplier on acceptance, which rises while its rate is above the other groups'
and falls while it is below. The multipliers enter the logistic loss as row weights, so the scorer
learns to favour rows that resemble a group with a low rate. Predictions do not need the group.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.metrics.confusion import (
    EQUAL_COSTS,
    ErrorCosts,
    Labels,
    compute_rates,
    count_label_values,
    tabulate_decisions,
)
from fairveil.mechanisms.metrics.verdicts import is_selective
from fairveil.mechanisms.thresholds.constraints import Constraint
from fairveil.mechanisms.thresholds.operating_points import GAP_EPSILON
from fairveil.mechanisms.thresholds.optimizer import ThresholdSolution
from fairveil.mechanisms.thresholds.randomised import LINEAR_CONSTRAINTS
from fairveil.mechanisms.typing import Bools, Floats, Indexes

# The labels in each rate's denominator.
LABELS_BY_RATE = {"acceptance": slice(None), "tpr": slice(1, 2), "fpr": slice(0, 1)}
# The multipliers follow a proportional-integral controller on each group's rate.
INTEGRAL_GAIN, PROPORTIONAL_GAIN = 0.6, 3.0
REFERENCE_GAP, MAX_GAIN_FACTOR = 0.15, 3
TARGET_FRACTION = 0.8  # of the tolerance, so that most steps end within it


class ConstraintSpec(NamedTuple):
    """The constraint that a scorer must meet with one threshold for all groups."""

    constraint: Constraint
    tolerance: float
    acceptance: float | None = None
    costs: ErrorCosts = EQUAL_COSTS


class TrainingTargets(NamedTuple):
    """The training rows' labels, groups and weights. Only `compared` groups are constrained."""

    labels: Labels
    groups: Indexes
    compared: Bools
    weights: Floats | None = None
    person_ids: Indexes | None = None  # if a person can have several rows
    declined: Bools | None = None  # the rows that a decline rule rejects at any score
    exposures: Floats | None = None  # the factor on the cost of an error in each row


class LagrangeMultipliers:
    """The multipliers of one fit, which are updated from the scores after each training step."""

    def __init__(
        self, targets: TrainingTargets, spec: ConstraintSpec, target_fraction: float
    ) -> None:
        if spec.constraint.name not in LINEAR_CONSTRAINTS:
            raise InputError(
                f"a scorer can be trained under {format_list(LINEAR_CONSTRAINTS)}, but not under "
                f"{spec.constraint.name!r}."
            )
        self._targets, self._spec, self.steps = targets, spec, list[ThresholdSolution]()
        self._label_count, self._group_count = (
            count_label_values(targets.labels),
            len(targets.compared),
        )
        self._strata = self._label_count * targets.groups + targets.labels
        weights = np.ones(len(self._strata)) if targets.weights is None else targets.weights
        self._weights = weights / weights.mean()
        self._is_eligible = (
            np.ones(len(weights), bool) if targets.declined is None else ~targets.declined
        )
        exposures = np.ones(len(weights)) if targets.exposures is None else targets.exposures
        self._relative_exposures = exposures / np.average(exposures, weights=weights)
        self._error_weights, self._error_costs = weights * exposures, list[float]()
        stratum_weights = np.bincount(
            self._strata, self._weights, self._label_count * self._group_count
        )
        self._rate_names = [str(rate) for rate in spec.constraint.rates]
        compared_weights = stratum_weights.reshape(self._group_count, self._label_count)[
            targets.compared
        ]
        self._denominators = np.array(
            [compared_weights[:, LABELS_BY_RATE[rate]].sum(axis=1) for rate in self._rate_names]
        )
        if not self._denominators.all():
            raise InputError(
                f"{spec.constraint.name!r} cannot be fitted: a group has no training row with the "
                "label that it needs.",
                hint="Merge or remove that group.",
            )
        self._integral_terms, self._multipliers = np.zeros((2, *self._denominators.shape))
        self._max_gap, self._target_fraction = 0.0, target_fraction
        self._threshold = float(np.log(np.divide(*spec.costs)))

    def compute_loss_weights(self) -> tuple[Floats, Floats]:
        """Return each row's weight on the positive label, and its total weight in the loss."""
        by_stratum = np.zeros((self._group_count, self._label_count))
        for rate, multipliers in zip(self._rate_names, self._multipliers, strict=True):
            by_stratum[self._targets.compared, LABELS_BY_RATE[rate]] += multipliers[:, None]
        # This split makes a multiplier shift the odds at the threshold equally in both directions.
        probability, labels = expit(self._threshold), self._targets.labels
        # An error costs in proportion to its exposure, whereas a rate counts every row equally.
        # The score of a declined row affects no rate.
        multipliers = by_stratum.ravel()[self._strata] * self._is_eligible
        positive_weights = (labels == 1) * self._relative_exposures
        positive_weights += 2 * probability * np.maximum(-multipliers, 0)
        negative_weights = (labels == 0) * self._relative_exposures
        negative_weights += 2 * (1 - probability) * np.maximum(multipliers, 0)
        # Only the difference affects the decision, and dropping the common part brings the loss
        # closer to the 0-1 loss.
        net_weights = self._weights * (positive_weights - negative_weights)
        return np.maximum(net_weights, 0), np.abs(net_weights)

    def record_step(self, scores: Floats) -> None:
        """Append the solution that `scores` give to `steps`, and update the multipliers."""
        targets, spec = self._targets, self._spec
        scores = np.where(self._is_eligible, scores, -np.inf)
        if spec.acceptance is not None:
            self._threshold = _find_quantile_threshold(scores, targets.weights, spec.acceptance)
        accepted = scores >= self._threshold
        errors = accepted & (targets.labels == 0), ~accepted & (targets.labels == 1)
        self._error_costs.append(
            float(spec.costs.compute_total(*(self._error_weights[rows].sum() for rows in errors)))
        )
        counts = tabulate_decisions(
            targets.groups, targets.labels, accepted, self._group_count, targets.weights
        )
        group_rates = np.array(
            list(compute_rates(counts[targets.compared], self._rate_names).values())
        )
        gap = float(np.ptp(group_rates, axis=1).sum())
        thresholds = np.full(self._group_count, self._threshold)
        self.steps.append(
            ThresholdSolution(thresholds, max(spec.tolerance, gap - GAP_EPSILON), gap, counts)
        )
        half_width = self._target_fraction * spec.tolerance / len(group_rates) / 2
        # A gap that was always small suggests a group that is hard to predict, which needs higher
        # gains.
        self._max_gap = max(self._max_gap, gap)
        gain_factor = np.clip(REFERENCE_GAP / max(self._max_gap, 1e-9), 1, MAX_GAIN_FACTOR)
        integral_gain, proportional_gain = (
            INTEGRAL_GAIN * gain_factor,
            PROPORTIONAL_GAIN * gain_factor,
        )
        for index, (values, denominators) in enumerate(
            zip(group_rates, self._denominators, strict=True)
        ):
            proportions, integral = denominators / denominators.sum(), self._integral_terms[index]
            self._multipliers[index] = _soft_threshold_centred(
                integral + proportional_gain * values, proportions, proportional_gain * half_width
            )
            self._integral_terms[index] = _soft_threshold_centred(
                integral + integral_gain * values, proportions, integral_gain * half_width
            )

    def find_best_step(self, first_step: int) -> int:
        """Return the step from `first_step` on of lowest error cost within the tolerance.

        Failing that, return the one with the smallest gap. Trivial rules rank last.
        """

        def get_sort_key(step: int) -> tuple[bool, float, float]:
            """Return whether the rule at `step` is trivial, its tolerance, and its error cost."""
            solution = self.steps[step]
            is_trivial = self._spec.acceptance is None and not is_selective(solution.acceptance)
            return is_trivial, solution.tolerance, self._error_costs[step]

        return min(range(first_step, len(self.steps)), key=get_sort_key)

    def is_met(self, step_count: int) -> bool:
        """Return whether any of the last `step_count` steps met the tolerance."""
        return any(
            solution.tolerance == self._spec.tolerance for solution in self.steps[-step_count:]
        )


def _soft_threshold_centred(values: Floats, proportions: Floats, half_width: float) -> Floats:
    """Soft-threshold `values` by `half_width`, about the centre that gives a weighted mean of 0."""
    centres = np.sort(np.concatenate([values - half_width, values + half_width]))
    offsets = values - centres[:, None]
    means = (offsets - offsets.clip(-half_width, half_width)) @ proportions
    offsets = values - np.interp(0, means[::-1], centres[::-1])
    return offsets - offsets.clip(-half_width, half_width)


def _find_quantile_threshold(
    scores: Floats, weights: Floats | None, selection_rate: float
) -> float:
    """Return the midpoint of two distinct scores that accepts closest to `selection_rate`.

    A score of -inf is never accepted, and the result is finite.
    """
    if weights is None:
        sorted_scores, fractions_above = (
            np.sort(scores),
            np.arange(len(scores) - 1, 0, -1) / len(scores),
        )
    else:
        order = np.argsort(scores)
        sorted_scores, fractions_above = (
            scores[order],
            1 - weights[order].cumsum()[:-1] / weights.sum(),
        )
    index = np.where(
        sorted_scores[1:] > sorted_scores[:-1], np.abs(fractions_above - selection_rate), np.inf
    ).argmin()
    lower, upper = sorted_scores[index : index + 2]
    return float(lower / 2 + upper / 2 if lower > -np.inf else upper - 1)
