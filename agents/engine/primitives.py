"""The operations that each backend implements in its own way.

Kernel code is plain Python that both Numba and CuPy compile. It processes one *tile*, up to `TILE`
agents of one group, as a series of short loops over `lanes`. The CPU turns each loop into vector
instructions. The GPU splits a tile into parts, and distributes each part's lanes over the threads
of one warp. Reductions are over one part, so warps never synchronise. The definitions here specify
each operation, and let a kernel run uncompiled under a debugger.

Portable code uses only scalars, flat arrays, `if`, `for` and `while`.
"""

import numpy as np

from fairveil.agents.engine.dtypes import Column, Real


def lanes(count: int) -> range:
    """Return the indices of this thread's agents, which may run in any order or in parallel."""
    return range(count)


def at(column: Column, offset: int) -> Column:
    """Return a pointer to `column[offset]`."""
    return column[offset:]


def maximum(a: Real, b: Real) -> Real:
    """Return the greater of two float32 values."""
    return max(a, b)


def minimum(a: Real, b: Real) -> Real:
    """Return the lesser of two float32 values."""
    return min(a, b)


def accumulate(total: Real, term: Real) -> Real:
    """Return `total + term`, as an addition that the backend may reorder."""
    return total + term


def reduce_sum(partial: Real) -> Real:
    """Return the sum of the `partial` sums that a loop over `lanes` left in each thread."""
    return partial


def reduce_max(partial: Real) -> Real:
    """Return the maximum of the `partial` maxima that a loop over `lanes` left in each thread."""
    return partial


def sqrt(x: Real) -> Real:
    """Return the square root of `x`."""
    return np.sqrt(x)


def exp(x: Real) -> Real:
    """Return `e**x` for `x <= 80`. Below -80, any value up to `exp(-80)` is allowed."""
    return np.exp(x)


def log1p(x: Real) -> Real:
    """Return `log(1 + x)` for `0 <= x <= 1e30`."""
    return np.log1p(x)
