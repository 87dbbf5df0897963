"""Validation of the matrices in a scenario."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fairveil.mechanisms.errors import InputError


def validate_matrix(rows: Any, row_count: int, key: str) -> NDArray[np.float64]:
    """Return `rows` as an array. Raise under `key` unless it has `row_count` equally long rows."""
    if len(rows) != row_count or len({len(row) for row in rows}) != 1 or not len(rows[0]):
        raise InputError(f"give {row_count} rows of equal length.", key=key)
    return np.array(rows, "f8")


def validate_covariance(
    rows: Any, size: int, key: str, allow_singular: bool = False
) -> NDArray[np.float64]:
    """Return `rows` as a `size` × `size` array, or raise `InputError` under `key`.

    The matrix must be symmetric and positive definite, or semi-definite with `allow_singular`.
    """
    values = validate_matrix(rows, size, key)
    is_symmetric = values.shape == (size, size) and np.allclose(values, values.T, atol=0)
    try:
        if is_symmetric:
            np.linalg.cholesky(values + allow_singular * np.diag(1e-9 * np.diag(values) + 1e-300))
            return values
    except np.linalg.LinAlgError:
        pass
    raise InputError(f"give a symmetric, positive definite matrix of {size} by {size}.", key=key)
