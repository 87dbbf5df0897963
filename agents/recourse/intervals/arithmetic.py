"""Interval arithmetic for the opcodes of a formula.

An interval encloses every value of an operation that is not NaN. On single points it gives the
value that NumPy does. A missing value is the interval (NaN, NaN).
"""

import numpy as np

from fairveil.agents.recourse.batching import jit_inline
from fairveil.mechanisms.formulas.formula import (
    ABS,
    ADD,
    DIVIDE,
    LOG,
    MAX,
    MIN,
    MULTIPLY,
    NEGATE,
    SUBTRACT,
)

type Interval = tuple[float, float]


@jit_inline
def apply_opcode(opcode: int, left: Interval, right: Interval) -> Interval:
    """Return the interval of `opcode` on `left` and `right`, which a unary opcode has twice."""
    (a, b), (c, d) = left, right
    if a != a or c != c:
        return np.nan, np.nan
    if opcode == DIVIDE:
        if c < 0 <= d:
            return -np.inf, np.inf
        low, high = _compute_hull(a / c, a / d, b / c, b / d)
    elif opcode == MULTIPLY:
        low, high = _compute_hull(a * c, a * d, b * c, b * d)
    elif opcode == ADD:
        low, high = a + c, b + d
    elif opcode == SUBTRACT:
        low, high = a - d, b - c
    elif opcode == MIN:
        low, high = min(a, c), min(b, d)
    elif opcode == MAX:
        low, high = max(a, c), max(b, d)
    elif opcode == NEGATE:
        low, high = -b, -a
    elif opcode == ABS:
        low, high = max(a, -b, 0.0), max(b, -a)
    elif opcode == LOG:
        if b < 0:
            return np.nan, np.nan
        low, high = np.log(max(a, 0.0)), np.log(b)
    else:
        low, high = _raise_to_power(a, b, c, d)
    if a == b and c == d:
        return low, high
    return (low if low == low else -np.inf), (high if high == high else np.inf)


@jit_inline
def _raise_to_power(a: float, b: float, c: float, d: float) -> Interval:
    """Return the interval of `x ** y` for `x` from `a` to `b`, and `y` from `c` to `d`."""
    is_integer = c == d and c == np.floor(c)
    if a < 0 and (c < d or (is_integer and c < 0 <= b)):
        return -np.inf, np.inf
    if a < 0 <= b and not is_integer:
        a = 0.0
    low, high = _compute_hull(a**c, a**d, b**c, b**d)
    return (min(low, 0.0) if a < 0 < b and c else low), high


@jit_inline
def _compute_hull(first: float, second: float, third: float, fourth: float) -> Interval:
    """Return the minimum and the maximum of four values, or NaN if any of them is."""
    if first != first or second != second or third != third or fourth != fourth:
        return np.nan, np.nan
    return min(first, second, third, fourth), max(first, second, third, fourth)
