"""Detection of sentinel values (numeric codes for "unknown") and data entry errors.

One such value can dominate a column's standard deviation, and so every result. Only the user knows
what it means, so `ColumnReader` reports these values as errors.
"""

import re

import numpy as np

from fairveil.mechanisms.typing import Floats, Indexes

MIN_ROW_COUNT = 30
MAX_SENTINEL_COUNT, MAX_OUTLIER_COUNT = 3, 10
MAX_ORDINAL_LEVEL_COUNT = 20  # distinct values
MIN_TAIL_SIZE, MAX_TAIL_SIZE = 10, 50
NEGATIVE_CODE = re.compile(r"-(\d)\1*\d?")  # -9, -99, -998, -1111
SENTINEL = re.compile(r"9+[6-9](\.9+)?|-(\d)\2*\d?|(\d)\3{3,}")  # 99, 9999998, -9, -999, 8888
NINES = re.compile(r"9{3,}(\.9+)?")


def find_suspect_values(column: Floats) -> list[float]:
    """Return the sorted distinct values of `column` that may be sentinels or data entry errors."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    return sorted({*find_rare_sentinels(values, counts), *_find_frequent_sentinels(values, counts)})


def _find_frequent_sentinels(values: Floats, counts: Indexes) -> list[float]:
    """Return the few extreme `values` that are far from all others, however high their `counts`.

    The tests of `find_rare_sentinels` use the median, which a frequent sentinel shifts.
    """
    if counts.sum() < MIN_ROW_COUNT:
        return []
    sentinels = []
    for sign, sorted_values, sorted_counts in (
        (1, values, counts),
        (-1, -values[::-1], counts[::-1]),
    ):
        for start in range(max(len(values) - MAX_SENTINEL_COUNT, 2), len(values)):
            candidates, inliers = sorted_values[start:], sorted_values[:start]
            if sorted_counts[start:].sum() <= counts.sum() / 5 and len(inliers) > 5:
                continue
            relative_gap = (candidates[0] - inliers[-1]) / (inliers[-1] - inliers[0])
            is_sentinel_like = all(
                SENTINEL.fullmatch(f"{sign * value:.15g}") for value in candidates
            )
            is_only_negative = sign < 0 and inliers[-1] <= 0 and candidates[-1] > 1
            if (is_sentinel_like and relative_gap > 4) or (
                len(inliers) > MAX_ORDINAL_LEVEL_COUNT
                and (
                    (is_sentinel_like and is_only_negative)
                    or (relative_gap > 30 and abs(candidates[0]) > 1)
                )
            ):
                sentinels += (sign * candidates).tolist()
                break
    return sentinels


def find_rare_sentinels(values: Floats, counts: Indexes) -> list[float]:
    """Return the negative codes and the outliers among a column's sorted distinct `values`.

    `counts` has the number of rows with each value.
    """
    if counts.sum() < MIN_ROW_COUNT or len(values) < 4:
        return []
    sentinels = _find_negative_codes(values, counts)
    values, counts = values[len(sentinels) :], counts[len(sentinels) :]
    # Probabilities are exempt: they can be tiny in most rows and 1 in a few.
    if values[0] < 0 or values[-1] > 1:
        sentinels += _find_upper_outliers(values, counts) + [
            -value for value in _find_upper_outliers(-values[::-1], counts[::-1])
        ]
    return sorted(set(sentinels))


def _find_negative_codes(values: Floats, counts: Indexes) -> list[float]:
    """Return the negative `values` if they are a few codes that do not extend the scale."""
    negative_count = int(values.searchsorted(0))
    codes, non_negative = values[:negative_count], values[negative_count:]
    if not 0 < negative_count <= MAX_SENTINEL_COUNT or len(non_negative) < 3:
        return []
    # A value in over half of the rows encodes a state, such as "never contacted", and is not
    # missing.
    if counts[0] > counts.sum() / 2 or not all(
        NEGATIVE_CODE.fullmatch(f"{code:.15g}") for code in codes
    ):
        return []
    is_contiguous = np.isclose(non_negative[0] - codes[-1], [1, np.diff(non_negative).min()]).any()
    is_spike = (
        len(non_negative) > MAX_ORDINAL_LEVEL_COUNT
        and counts[:negative_count].max() > 10 + 3 * counts[negative_count]
    )
    is_repeated = counts[:negative_count].max() >= 3 or set(f"{codes[0]:.0f}") == {"-", "9"}
    return codes.tolist() if is_spike or (is_repeated and not is_contiguous) else []


def _find_upper_outliers(values: Floats, counts: Indexes) -> list[float]:
    """Return the highest `values` if the gap below them is much wider than the tail predicts.

    In a Pareto tail, `k` times the logarithm of the ratio across the `k`th gap from the top is
    exponentially distributed. Hill's estimator gives its mean from the rows below the gap, so a
    heavier tail permits wider gaps.
    """
    row_count, cumulative_counts = counts.sum(), counts.cumsum()
    deviations = values - values[cumulative_counts.searchsorted(row_count / 2)]
    squares, top_deviations = counts * deviations**2, np.repeat(deviations[-200:], counts[-200:])
    for start in range(max(len(values) - MAX_OUTLIER_COUNT, 3), len(values)):
        outlier_row_count, inlier_deviation = (
            row_count - cumulative_counts[start - 1],
            deviations[start - 1],
        )
        tail = top_deviations[:-outlier_row_count][-MAX_TAIL_SIZE:]
        tail = tail[tail > 0]
        if (
            len(tail) < MIN_TAIL_SIZE
            or outlier_row_count > row_count / 5
            or deviations[start] <= 5 * inlier_deviation
        ):
            continue
        log_gap, hill_estimate = (
            np.log(deviations[start] / inlier_deviation),
            np.log(tail / tail[0]).mean(),
        )
        is_influential = squares[start:].sum() > squares.sum() / 5
        is_nines = bool(NINES.fullmatch(f"{values[start]:.15g}"))
        if (
            (
                is_influential
                and ((len(values) - start) * log_gap > 9 * hill_estimate or log_gap > np.log(100))
            )
            or (is_nines and log_gap > 6 * hill_estimate)
            or ((is_nines or counts[start] >= 3) and log_gap > np.log(30))
        ):
            return values[start:].tolist()
    return []
