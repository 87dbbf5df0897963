"""Scenario discovery and total-effect sensitivity indices over sampled parameter points.

Both are evaluated on points that they were not fitted to, so that noise yields no finding.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.typing import Bools, Floats
from fairveil.studies.sampling import describe_key

MAX_CONDITIONS = 3
CONDITION_PENALTY = 0.03  # the gain in correlation with the labels that a condition must give
MAX_P_VALUE = 1e-3  # of a region's hypergeometric test
MIN_RATE_DIFFERENCE = 0.3  # between the rates inside and outside a region
MIN_POINTS_TO_RANK, FOLDS = 64, 4


class Condition(NamedTuple):
    """A comparison of one key with a value, by `<`, `>`, `==` or `!=`."""

    key: str
    operator: str
    value: Any

    def match_points(self, points: pd.DataFrame) -> Bools:
        """Return the mask of the `points` that meet this condition."""
        values = points[self.key].to_numpy()
        if self.operator in "<>":
            return values < self.value if self.operator == "<" else values > self.value
        return (values == self.value) == (self.operator == "==")

    def describe_bound(self, values: pd.Series) -> str:
        """Return the comparison as text, in terms of the key's sampled `values` if they are few."""
        if self.operator not in "<>":
            return f"{'not ' * (self.operator == '!=')}{self.value}"
        if values.nunique() > 8:
            return f"{'under' if self.operator == '<' else 'over'} {self.value:g}"
        inside = values[self.match_points(values.to_frame())]
        if inside.nunique() == 1:
            return f"{inside.iloc[0]:g}"
        return f"at most {inside.max():g}" if self.operator == "<" else f"at least {inside.min():g}"


class Region(NamedTuple):
    """A conjunction of `conditions` in which a label is mostly true, or false if `is_exception`.

    `inside` and `outside` are the shares of true labels among the `test_count` held-out points.
    """

    conditions: list[Condition]
    is_exception: bool
    description: str
    inside: float
    outside: float
    test_count: int


def find_region(points: pd.DataFrame, labels: Bools) -> Region | None:
    """Fit a region to the first half of `points`, and return it if the second half confirms it."""
    half = len(points) // 2
    fits = [
        (*_fit_box(points[:half], targets[:half]), targets is not labels)
        for targets in (labels, ~labels)
    ]
    _, conditions, is_exception = max(fits, key=lambda fit: fit[0] - CONDITION_PENALTY * fit[2])
    inside, test_labels = _match_conditions(conditions, points[half:]), labels[half:]
    if inside.all() or not inside.any():
        return None
    is_target = test_labels != is_exception
    p_value = hypergeom.sf(
        (is_target & inside).sum() - 1, len(test_labels), is_target.sum(), inside.sum()
    )
    rate = is_target[inside].mean()
    if (
        p_value > MAX_P_VALUE
        or rate <= 0.5
        or rate - is_target[~inside].mean() < MIN_RATE_DIFFERENCE
    ):
        return None
    description = (
        f"{'least' if is_exception else 'most'} often when "
        f"{_describe_conditions(conditions, points)}"
    )
    return Region(
        conditions,
        is_exception,
        description,
        test_labels[inside].mean(),
        test_labels[~inside].mean(),
        len(test_labels),
    )


def estimate_total_effects(points: pd.DataFrame, values: Floats) -> pd.Series:
    """Return each key's total effect: the share of variance that remains given all other keys.

    A forest is the surrogate model, and the index is the increase in its cross-validated error
    when that key is resampled. With fewer than `MIN_POINTS_TO_RANK` finite `values` it is NaN.
    """
    from sklearn.ensemble import ExtraTreesRegressor

    is_finite = np.isfinite(values)
    ranks, values = points[is_finite].rank().to_numpy(), values[is_finite]
    error_increases, rng = np.zeros(points.shape[1]), np.random.default_rng(0)
    if len(values) < MIN_POINTS_TO_RANK:
        return pd.Series(np.nan, points.columns)
    if np.ptp(values) < 1e-9:
        return pd.Series(error_increases, points.columns)
    values = values - values.mean()
    for test_indexes in np.array_split(rng.permutation(len(values)), FOLDS):
        forest = ExtraTreesRegressor(32, random_state=0)
        forest.fit(np.delete(ranks, test_indexes, 0), np.delete(values, test_indexes))
        # Repeat the test rows, so that few points still give about 1,024 perturbations.
        rows = np.tile(test_indexes, -(-1024 // len(values)))
        inputs = np.tile(ranks[rows], (1 + len(error_increases), 1, 1))
        for key_index, perturbed in enumerate(inputs[1:]):
            perturbed[:, key_index] = rng.choice(ranks[:, key_index], len(rows))
        predictions = forest.predict(np.concatenate(inputs)).reshape(len(inputs), -1)
        # A forest shrinks its predictions towards the mean, which would bias every index downwards.
        predictions -= predictions[0].mean()
        predictions *= np.clip(
            predictions[0] @ values[rows] / (predictions[0] @ predictions[0] + 1e-300), 0, 2
        )
        errors = ((predictions - values[rows]) ** 2).mean(axis=1)
        error_increases += (errors[1:] - errors[0]) / FOLDS
    return pd.Series((error_increases / (2 * values.var())).clip(0, 1), points.columns)


def _describe_conditions(conditions: list[Condition], points: pd.DataFrame) -> str:
    """Return `conditions` as one phrase, with each key's lower bound before its upper bound."""
    by_key: dict[str, list[str]] = {}
    for condition in sorted(conditions, key=lambda entry: entry.operator != ">"):
        by_key.setdefault(condition.key, []).append(condition.describe_bound(points[condition.key]))
    keys = dict.fromkeys(condition.key for condition in conditions)
    return join_with_and([f"{describe_key(key)} is {' but '.join(by_key[key])}" for key in keys])


def _match_conditions(conditions: list[Condition], points: pd.DataFrame) -> Bools:
    """Return the mask of the `points` that meet all `conditions`."""
    masks = [condition.match_points(points) for condition in conditions]
    return np.all([np.ones(len(points), bool), *masks], axis=0)


def _fit_box(points: pd.DataFrame, labels: Bools) -> tuple[float, list[Condition]]:
    """Return the penalised correlation with `labels`, and the conditions, of a greedy box search.

    A condition is added if it gains `CONDITION_PENALTY`, after two passes of coordinate ascent.
    """
    correlation, conditions = 0.0, list[Condition]()
    while len(conditions) < MAX_CONDITIONS:
        new_correlation, added = _find_best_condition(
            points, labels, _match_conditions(conditions, points)
        )
        candidate = [*conditions, added]
        for index in [*range(len(candidate))] * 2 * bool(conditions):
            mask = _match_conditions(candidate[:index] + candidate[index + 1 :], points)
            new_correlation, candidate[index] = _find_best_condition(points, labels, mask)
        if new_correlation < correlation + CONDITION_PENALTY:
            break
        correlation, conditions = new_correlation, candidate
    return correlation - CONDITION_PENALTY * len(conditions), conditions


def _find_best_condition(
    points: pd.DataFrame, labels: Bools, mask: Bools
) -> tuple[float, Condition]:
    """Return the highest correlation with `labels` of `mask` and one condition, and that one."""
    best = -1.0, Condition(points.columns[0], "<", -np.inf)
    total, share = len(labels), labels.mean()
    for key, column in points.items():
        values, inverse = np.unique(column.to_numpy()[mask], return_inverse=True)
        counts, hits = np.bincount(inverse), np.bincount(inverse, labels[mask])
        is_number = values.dtype != object
        if is_number:
            counts, hits = counts.cumsum()[:-1], hits.cumsum()[:-1]
        sides = (counts, hits), (mask.sum() - counts, labels[mask].sum() - hits)
        for operator, (size, hit_count) in zip(
            "<>" if is_number else ("==", "!="), sides, strict=True
        ):
            correlations = (hit_count - size * share) / np.sqrt(
                size * (total - size) * share * (1 - share) + 1e-9
            )
            if len(correlations) and correlations[index := correlations.argmax()] > best[0]:
                value = _round_between(*values[index : index + 2]) if is_number else values[index]
                best = correlations[index], Condition(key, operator, value)
    return best


def _round_between(low: float, high: float) -> float:
    """Return a number with few digits near the midpoint, so that integers keep their sides."""
    middle = (low + high) / 2
    for digits in range(2, 12):
        rounded = float(f"{middle:.{digits}g}")
        if low < rounded < high or (
            rounded not in (low, high) and abs(rounded - middle) < 0.01 * abs(middle)
        ):
            return rounded
    return float(middle)
