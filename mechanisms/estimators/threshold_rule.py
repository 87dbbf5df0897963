"""Group thresholds that are fitted to a caller's own arrays."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairveil.mechanisms import validation
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.metrics.confusion import UNLABELLED, Labels, compute_auc, compute_rates
from fairveil.mechanisms.thresholds.constraints import (
    NONE,
    Constraint,
    RateFunction,
    resolve_constraint,
)
from fairveil.mechanisms.thresholds.optimizer import ThresholdOptimizer, build_tolerance_error
from fairveil.mechanisms.thresholds.randomised import (
    RandomisedThresholds,
    Steps,
    solve_randomised_thresholds,
)
from fairveil.mechanisms.thresholds.selection_rate import FREE
from fairveil.mechanisms.typing import Bools, Floats, Indexes


@dataclass(frozen=True)
class _Rule:
    """The fields and input validation that both kinds of rule share."""

    constraint: str
    tolerance: float
    gap: float
    accuracy: float
    acceptance: float
    _group_columns: list[str] | None = field(repr=False, compare=False)

    def _validate_rows(
        self, scores: Any, groups: Any, fitted_groups: Iterable[Any]
    ) -> tuple[Floats, Indexes]:
        """Return `scores` as floats, and `groups` as indexes into `fitted_groups`."""
        groups = validation.reorder_group_columns(groups, self._group_columns)
        columns = validation.align_columns(scores=scores, groups=groups)
        values = validation.to_finite_array(columns["scores"], "scores")
        return values, validation.encode_groups(columns["groups"], fitted_groups)


@dataclass(frozen=True)
class ThresholdRule(_Rule):
    """A rule that accepts a score at or above its group's threshold.

    :func:`fit_thresholds` returns one.

    Attributes
    ----------
    thresholds : dict
        Each group's threshold. It is infinite if the group is always accepted or always rejected.
    constraint : str
        The name of the constraint.
    tolerance : float
        The tolerance that the rule meets, after any relaxation.
    gap, accuracy, acceptance : float
        The constrained gap, the accuracy and the selection rate on the training rows.

    Examples
    --------
    >>> import fairveil
    >>> rule = fairveil.fit_thresholds([4, 2, 1, -1], [1, 0, 1, 0], ["a", "a", "b", "b"])
    >>> rule.gap, rule.accuracy, rule.acceptance
    (0.0, 1.0, 0.5)
    """

    thresholds: dict[Any, float]

    def predict(self, scores: ArrayLike, groups: ArrayLike) -> Bools:
        """Return whether each row is accepted.

        Parameters
        ----------
        scores : array-like of shape (n_samples,)
            Finite scores, on the scale of the training scores.
        groups : array-like of shape (n_samples,) or (n_samples, n_attributes)
            Each row's group, which must have occurred in training.

        Returns
        -------
        ndarray of bool, of shape (n_samples,)
            True for an accepted row.
        """
        values, codes = self._validate_rows(scores, groups, self.thresholds)
        return values >= np.array(list(self.thresholds.values()))[codes]


@dataclass(frozen=True)
class RandomisedRule(_Rule):
    """A rule whose probability of acceptance is a rising step function of the score.

    :func:`fit_randomised` returns one, and ``str(rule)`` describes it in words.

    Attributes
    ----------
    steps : dict
        For each group, a list of ``(threshold, probability)`` in ascending order. The probability
        applies from that threshold up to the next, and is 0 below the first.
    constraint : str
        The name of the constraint.
    tolerance : float
        The tolerance that the rule meets in expectation.
    gap, accuracy, acceptance : float
        The expected gap, accuracy and selection rate on the training rows.

    Examples
    --------
    >>> import fairveil
    >>> rule = fairveil.fit_randomised([3, 2, 1, 2, 1], [1, 1, 0, 1, 0], list("aaabb"), tolerance=0)
    >>> rule.chance([1, 1, 2], ["a", "b", "b"]).round(3).tolist()
    [0.0, 0.333, 1.0]
    """

    steps: dict[Any, Steps]
    _thresholds: RandomisedThresholds = field(repr=False, compare=False)
    _seed: int = field(repr=False, compare=False)
    _draw_counts: dict[float, int] = field(repr=False, compare=False)

    def chance(self, scores: ArrayLike, groups: ArrayLike) -> Floats:
        """Return each row's probability of acceptance.

        Parameters
        ----------
        scores : array-like of shape (n_samples,)
            Finite scores, on the scale of the training scores.
        groups : array-like of shape (n_samples,) or (n_samples, n_attributes)
            Each row's group, which must have occurred in training.

        Returns
        -------
        ndarray of shape (n_samples,)
            Probabilities from 0 to 1.
        """
        return self._thresholds.compute_probabilities(
            *self._validate_rows(scores, groups, self.steps)
        )

    def predict(
        self, scores: ArrayLike, groups: ArrayLike, person: ArrayLike | None = None
    ) -> Bools:
        """Sample a decision for each row. The same rows get the same decisions on every call.

        Parameters
        ----------
        scores : array-like of shape (n_samples,)
            Finite scores, on the scale of the training scores.
        groups : array-like of shape (n_samples,) or (n_samples, n_attributes)
            Each row's group, which must have occurred in training.
        person : array-like of shape (n_samples,), optional
            Each row's identifier, which with the seed determines its draw. Pass it if scores tie
            and rows arrive in small batches.

        Returns
        -------
        ndarray of bool, of shape (n_samples,)
            True for an accepted row.

        Notes
        -----
        Without `person`, a draw depends on the seed, the score, and the number of earlier rows with
        that score. For single rows whose score was tied in training, that number carries over
        between calls, because they would otherwise all get the same draw.
        """
        probabilities = self.chance(scores, groups)
        columns = validation.align_columns(scores=scores, person=person)
        values = columns["scores"].astype("f8")
        keys = columns["person"] if "person" in columns else validation.compute_row_keys(values)
        if person is None and len(values) == 1 and (score := values.item()) in self._draw_counts:
            keys, self._draw_counts[score] = (
                keys + self._draw_counts[score],
                self._draw_counts[score] + 1,
            )
        return validation.hash_to_uniform(keys, self._seed) < probabilities

    def __str__(self) -> str:
        return "\n".join(f"{group}: {describe_steps(steps)}" for group, steps in self.steps.items())


def describe_steps(steps: Steps, side: str = "from") -> str:
    """Return `steps` as text. `side` is the word before a threshold: "from" if higher is better."""
    parts = [
        ("accept" if probability == 1 else f"accept {probability:.1%}")
        + (" at any score" if np.isinf(threshold) else f" {side} {threshold:.4g}")
        for threshold, probability in steps
        if threshold != (np.inf if side == "from" else -np.inf)
    ]
    return "; ".join(parts) or "accept nobody"


def fit_thresholds(
    scores: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike,
    *,
    constraint: str | RateFunction = "dp",
    tolerance: float | None = None,
    favourable: object = 1,
    sample_weight: ArrayLike | None = None,
    false_positive_cost: float | None = None,
    false_negative_cost: float | None = None,
    acceptance: float | str | None = None,
) -> ThresholdRule:
    """Fit the most accurate group thresholds that meet a fairness constraint.

    Parameters
    ----------
    scores : array-like of shape (n_samples,)
        Finite scores, where higher is more favourable.
    labels : array-like of shape (n_samples,)
        The true outcomes, with two distinct values. Some may be missing.
    groups : array-like of shape (n_samples,) or (n_samples, n_attributes)
        Each row's group. Several columns define intersections.
    constraint : str or callable, default="dp"
        ``"dp"``, ``"eop"``, ``"eo"``, ``"pp"``, ``"maximin"``, ``"maximin_tpr"``,
        ``"maximin_accuracy"`` or ``"none"``. A function of the count arrays ``tp``, ``fn``, ``fp``
        and ``tn`` defines a custom rate to equalise.
    tolerance : float, optional
        The largest allowed gap or, for maximin, loss of accuracy. The default is 0.05 for ``"eo"``
        and otherwise 0.01, and is relaxed with a warning if no useful rule meets it.
    favourable : object, default=1
        The favourable label.
    sample_weight : array-like of shape (n_samples,), optional
        Non-negative row weights.
    false_positive_cost, false_negative_cost : float, optional
        The costs of wrongly accepting and of wrongly rejecting a row. Each defaults to 1.
    acceptance : float or "free", optional
        The fraction to accept, or ``"free"`` for the most accurate one. It is free by default,
        unless no cost is given and the most accurate rule decides nearly all rows alike. It is then
        the rate of the favourable label.

    Returns
    -------
    ThresholdRule
        The thresholds, and their metrics on these rows.

    Raises
    ------
    InputError
        If an explicit `tolerance` is too small for a useful rule, if `scores` clearly rank the
        labels backwards, or if the arrays are invalid.

    See Also
    --------
    fit_randomised : Fit randomised thresholds, which can meet any tolerance.

    Examples
    --------
    >>> import fairveil
    >>> rule = fairveil.fit_thresholds([4, 2, 1, -1], [1, 0, 1, 0], ["a", "a", "b", "b"])
    >>> rule.thresholds
    {'a': 3.0, 'b': 0.0}
    >>> rule.predict([2.5, 2.5], ["a", "b"]).tolist()
    [False, True]
    """
    resolved, requested = validate_constraint(constraint, tolerance)
    costs = false_positive_cost, false_negative_cost
    optimizer = _build_optimizer(
        scores, labels, groups, favourable, sample_weight, costs, acceptance
    )
    solution = optimizer.find_nontrivial_optimum(resolved, requested)
    if resolved.name != NONE and solution.tolerance > requested:
        if tolerance is not None:
            raise build_tolerance_error(
                "tolerance", resolved.name, requested, solution.tolerance, optimizer.acceptance
            )
        rate_message = f"The rule accepts {solution.acceptance:.1%}."
        warnings.warn(
            f"The tolerance was relaxed to {solution.tolerance:g}. {rate_message}", stacklevel=2
        )
    thresholds = dict(zip(optimizer.names, solution.thresholds.tolist(), strict=True))
    metrics = solution.tolerance, solution.gap, solution.accuracy, solution.acceptance
    return ThresholdRule(
        resolved.name, *metrics, validation.get_group_column_names(groups), thresholds
    )


def fit_randomised(
    scores: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike,
    *,
    constraint: str = "dp",
    tolerance: float | None = None,
    favourable: object = 1,
    sample_weight: ArrayLike | None = None,
    false_positive_cost: float | None = None,
    false_negative_cost: float | None = None,
    acceptance: float | str | None = None,
    seed: int | None = 0,
) -> RandomisedRule:
    """Fit the most accurate randomised thresholds that meet a constraint in expectation.

    Parameters
    ----------
    scores : array-like of shape (n_samples,)
        Finite scores, where higher is more favourable.
    labels : array-like of shape (n_samples,)
        The true outcomes, with two distinct values. Some may be missing.
    groups : array-like of shape (n_samples,) or (n_samples, n_attributes)
        Each row's group. Several columns define intersections.
    constraint : {"dp", "eop", "eo"}, default="dp"
        Demographic parity, equal opportunity or equalised odds.
    tolerance : float, optional
        The largest expected gap, which may be 0. The default is 0.01, or 0.05 for ``"eo"``.
    favourable : object, default=1
        The favourable label.
    sample_weight : array-like of shape (n_samples,), optional
        Non-negative row weights.
    false_positive_cost, false_negative_cost : float, optional
        The costs of wrongly accepting and of wrongly rejecting a row. Each defaults to 1.
    acceptance : float or "free", optional
        The fraction to accept, as in :func:`fit_thresholds`.
    seed : int or None, default=0
        The seed for the draws in :meth:`RandomisedRule.predict`. None picks a random seed.

    Returns
    -------
    RandomisedRule
        The rule, and its expected metrics on these rows.

    Raises
    ------
    InputError
        If `constraint` is not supported, if `scores` clearly rank the labels backwards, or if the
        arrays are invalid.

    Examples
    --------
    >>> import fairveil
    >>> print(fairveil.fit_randomised([3, 2, 1, 2, 1], [1, 1, 0, 1, 0], list("aaabb"), tolerance=0))
    a: accept from 1.5
    b: accept 33.3% at any score; accept from 1.5
    """
    resolved, requested = validate_constraint(constraint, tolerance)
    costs = false_positive_cost, false_negative_cost
    optimizer = _build_optimizer(
        scores, labels, groups, favourable, sample_weight, costs, acceptance
    )
    thresholds = solve_randomised_thresholds(optimizer, resolved, requested)
    values = pd.Series(np.ravel(scores), dtype="f8")
    expected = compute_rates(thresholds.counts.sum(axis=0))
    return RandomisedRule(
        resolved.name,
        requested,
        thresholds.gap,
        float(expected["accuracy"]),
        float(expected["acceptance"]),
        validation.get_group_column_names(groups),
        dict(zip(optimizer.names, thresholds.steps, strict=True)),
        thresholds,
        int(np.random.default_rng(seed).integers(2**63)),
        dict.fromkeys(values[values.duplicated()], 0),
    )


def validate_constraint(
    constraint: str | RateFunction, tolerance: float | None
) -> tuple[Constraint, float]:
    """Return the resolved `constraint` and its tolerance, which is the default if None."""
    resolved = resolve_constraint(constraint)
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise InputError(f"must be 0 or more, not {tolerance}.", key="tolerance")
    return resolved, resolved.resolve_tolerance(tolerance)


def validate_acceptance(acceptance: float | str | None) -> float | None:
    """Return the fraction to accept, or None if `acceptance` does not fix one."""
    if acceptance not in (None, FREE) and not (isinstance(acceptance, Real) and 0 < acceptance < 1):
        raise InputError(
            f"give a share between 0 and 1, or 'free', not {acceptance!r}.", key="acceptance"
        )
    return None if isinstance(acceptance, str) else acceptance


def _build_optimizer(
    scores: Any,
    labels: Any,
    groups: Any,
    favourable: object,
    sample_weight: Any,
    costs: tuple[float | None, float | None],
    acceptance: float | str | None,
) -> ThresholdOptimizer:
    """Validate the arguments of `fit_thresholds`, and return the optimiser for their rows."""
    selection_rate = validate_acceptance(acceptance)
    columns = validation.align_columns(
        scores=scores, labels=labels, groups=groups, sample_weight=sample_weight
    )
    if "labels" not in columns:
        raise InputError("missing. The most accurate thresholds need some.", key="labels")
    weights = validation.validate_sample_weights(columns)
    codes, names = validation.factorise_groups(columns["groups"], weights)
    encoded_labels = validation.encode_labels(columns["labels"], favourable)
    values = validation.to_finite_array(columns["scores"], "scores")
    # A row with weight 0 must not even move a threshold's midpoint.
    if weights is not None:
        has_weight = weights > 0
        values, encoded_labels, codes, weights = (
            values[has_weight],
            encoded_labels[has_weight],
            codes[has_weight],
            weights[has_weight],
        )
    _check_direction(values, encoded_labels)
    optimizer = ThresholdOptimizer.from_scores(
        values, encoded_labels, codes, names, weights, validation.validate_error_costs(*costs)
    )
    if acceptance is None and costs == (None, None):
        return optimizer.with_selection_rate(optimizer.default_acceptance)
    return optimizer.with_selection_rate(selection_rate)


def _check_direction(scores: Floats, labels: Labels) -> None:
    """Raise an `InputError` if the AUC on up to 10,000 rows is 4 standard errors below 0.5."""
    rows = np.arange(0, len(labels), len(labels) // 10_000 + 1)
    rows = rows[labels[rows] != UNLABELLED]
    is_favourable = labels[rows] == 1
    standard_error = np.sqrt(
        (len(rows) + 1) / (12 * max(is_favourable.sum() * (~is_favourable).sum(), 1))
    )
    if compute_auc(scores[rows], is_favourable) < 0.5 - 4 * standard_error:
        raise InputError(
            "they rank the label backwards.",
            key="scores",
            hint="If higher is worse, negate them. Otherwise check `favourable`.",
        )
