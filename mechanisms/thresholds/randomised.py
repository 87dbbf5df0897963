"""Randomised thresholds: the most accurate mixture of each group's thresholds.

The expected counts are linear in the mixture's probabilities, so the optimum solves a linear
programme. Unlike deterministic thresholds, it can meet any tolerance, including zero, unless a
fixed selection rate conflicts with the rows that decline rules leave in some group.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.metrics.confusion import Counts
from fairveil.mechanisms.runtime.jit import jit_with_cache
from fairveil.mechanisms.thresholds.constraints import Constraint
from fairveil.mechanisms.thresholds.operating_points import Integers, OperatingPoints
from fairveil.mechanisms.thresholds.optimizer import ThresholdOptimizer
from fairveil.mechanisms.typing import Floats, Indexes

LINEAR_CONSTRAINTS = ("dp", "eop", "eo")
MIN_PROBABILITY = 1e-9
GAP_MARGIN = 1e-10  # keeps the smallest feasible gap feasible despite rounding

# Ascending thresholds, each with the probability of acceptance at or above it.
Steps = list[tuple[float, float]]


@dataclass(frozen=True)
class RandomisedThresholds:
    """Each group's probability of acceptance, as a rising step function of the score."""

    steps: list[Steps]  # by group
    gap: float
    counts: Counts  # expected

    def compute_probabilities(self, scores: Floats, groups: Indexes) -> Floats:
        """Return each row's probability of acceptance. `groups` holds group indexes."""
        probabilities = np.zeros(len(scores))
        for index in range(max(map(len, self.steps))):
            step = np.array([steps[min(index, len(steps) - 1)] for steps in self.steps])[groups]
            probabilities = np.where(scores >= step[:, 0], step[:, 1], probabilities)
        return np.where(scores == -np.inf, 0.0, probabilities)


def solve_randomised_thresholds(
    optimizer: ThresholdOptimizer, constraint: Constraint, tolerance: float
) -> RandomisedThresholds:
    """Return the mixture of lowest expected error cost whose expected gap is within `tolerance`.

    If no mixture meets `tolerance`, it is relaxed to the smallest feasible gap.
    """
    from scipy.optimize import linprog

    if constraint.name not in LINEAR_CONSTRAINTS:
        raise InputError(
            f"a randomised rule takes 'dp', 'eop' or 'eo', not {constraint.name!r}.",
            key="constraint",
        )
    groups = optimizer.compared_groups
    vertices = [_find_hull_vertices(points) for points in groups]
    # One matrix per rate, which maps the probabilities to each group's rate.
    rate_matrices = [
        _build_block_diagonal(
            [rates[indexes] for rates, indexes in zip(rates_by_group, vertices, strict=True)]
        )
        for rates_by_group in optimizer.compute_group_rates(constraint)
    ]
    gains = np.concatenate(
        [points.gain[indexes] for points, indexes in zip(groups, vertices, strict=True)]
    )

    # The variables are the probabilities, followed by each rate's minimum and maximum.
    extreme_columns = [
        sparse.kron(
            sparse.eye_array(len(rate_matrices)),
            sparse.coo_array(np.tile(selector, (len(groups), 1))),
        )
        for selector in np.eye(2)
    ]
    stacked, gap_row = sparse.vstack(rate_matrices), np.tile([[-1, 1]], len(rate_matrices))
    inequalities = sparse.block_array(
        [[-stacked, extreme_columns[0]], [stacked, -extreme_columns[1]], [None, gap_row]]
    )
    gap_index = inequalities.shape[0] - 1
    limits = np.append(np.zeros(gap_index), tolerance)
    if optimizer.weight_bounds:
        accepted_weights = [
            points.accepted[indexes] for points, indexes in zip(groups, vertices, strict=True)
        ]
        accepted, scale = (
            np.concatenate([*accepted_weights, np.zeros(gap_row.size)]),
            optimizer.weight_bounds[1],
        )
        inequalities = sparse.vstack(
            [inequalities, sparse.coo_array([-accepted, accepted]) / scale]
        )
        limits = np.append(limits, [-optimizer.weight_bounds[0] / scale, 1])
    equalities = _build_block_diagonal([np.ones(len(indexes)) for indexes in vertices])
    minimise = partial(
        linprog,
        A_ub=inequalities,
        A_eq=sparse.hstack([equalities, sparse.csr_array((len(groups), gap_row.size))]),
        b_eq=np.ones(len(groups)),
        method="highs-ds",  # simplex returns a vertex, so each mixture has few thresholds
    )
    objective = np.append(-1000 * gains / max(np.abs(gains).max(), 1), np.zeros(gap_row.size))
    if not (result := minimise(objective, b_ub=limits)).success:
        limits[gap_index] = len(rate_matrices)
        min_gap = minimise(np.append(np.zeros(len(gains)), gap_row), b_ub=limits).fun
        limits[gap_index] = min_gap + GAP_MARGIN
        result = minimise(objective, b_ub=limits)
    solution = result.x[: len(gains)]

    steps, counts = [], []
    by_group = np.split(solution, np.cumsum([len(indexes) for indexes in vertices])[:-1])
    for points, indexes, probabilities in zip(groups, vertices, by_group, strict=True):
        is_used = probabilities > MIN_PROBABILITY
        support, mixture = (
            indexes[is_used][::-1],
            probabilities[is_used][::-1] / probabilities[is_used].sum(),
        )
        cumulative = np.append(mixture.cumsum()[:-1], 1.0).tolist()
        steps.append(
            [
                (points.get_threshold(point), probability)
                for point, probability in zip(support, cumulative, strict=True)
            ]
        )
        counts.append(np.tensordot(mixture, [points.get_counts(point) for point in support], 1))
    gap = sum(float(np.ptp(matrix @ solution)) for matrix in rate_matrices)
    steps, all_counts = optimizer.insert_excluded_groups(
        steps, np.array(counts), lambda threshold: [(float(threshold), 1.0)]
    )
    return RandomisedThresholds(steps, gap, all_counts)


def _build_block_diagonal(by_group: list[Floats]) -> sparse.coo_array:
    """Return a sparse matrix with each array of `by_group` in its own row and columns."""
    return sparse.block_diag([sparse.coo_array(row[None]) for row in by_group])


def _find_hull_vertices(points: OperatingPoints) -> Integers:
    """Return the indexes of the points on the convex hull of the ROC curve.

    The lower hull is included, because equalised odds can require a dominated point.
    """
    fp, tp = (points.cells[name].astype("f8") for name in ("fp", "tp"))
    if points.cost_cells:  # `fp` and `tp` do not determine the gain
        return _find_extreme_points(np.column_stack([fp, tp, points.accepted, points.gain]))
    planes = [(fp, tp)]
    # `fp` and `tp` do not determine the accepted weight.
    if "unlabelled_accepted" in points.cells:
        planes += [
            (points.accepted.astype("f8"), values) for values in (fp, tp, points.gain.astype("f8"))
        ]
    hulls = [_find_upper_hull(x, sign * y) for x, y in planes[1:] for sign in (1, -1)]
    return np.unique(np.concatenate([_find_upper_hull(fp, tp), _find_upper_hull(tp, fp), *hulls]))


def _find_extreme_points(coordinates: Floats) -> Integers:
    """Return the ascending indexes of the rows of `coordinates` that span their convex hull."""
    from scipy.spatial import ConvexHull

    ranges = np.ptp(coordinates, axis=0)
    scaled = (coordinates - coordinates[0]) / np.where(ranges > 0, ranges, 1)
    # Qhull needs full-dimensional input, so project on the points' affine span.
    basis, singular_values, _ = np.linalg.svd(scaled, full_matrices=False)
    projected = basis[:, singular_values > 1e-10 * singular_values[0]]
    if len(projected) <= 2 * coordinates.shape[1]:
        return np.arange(len(projected))
    if projected.shape[1] < 2:
        return np.array([0, len(projected) - 1])
    # "QJ" perturbs the input, which has many coplanar points.
    return np.unique(ConvexHull(projected, qhull_options="QJ").vertices).astype(np.int64)


@jit_with_cache()
def _find_upper_hull(x: Floats, y: Floats) -> Integers:
    """Return the indexes of the upper convex hull of points sorted by `x` (monotone chain)."""
    hull, size = np.empty(len(x), np.int64), 0
    for point in range(len(x)):
        while size >= 2:
            a, b = hull[size - 2], hull[size - 1]
            if (x[b] - x[a]) * (y[point] - y[a]) < (y[b] - y[a]) * (x[point] - x[a]):
                break
            size -= 1
        hull[size] = point
        size += 1
    return hull[:size]
