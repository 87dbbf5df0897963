"""Types and constants of portable kernel code.

Every float is written as `f32`, since a bare literal would promote the CPU's arithmetic to float64.
"""

from typing import Any

import numpy as np

# Scalars and pointers take their actual types from the compiler.
Real = Any
Column = Any

f32 = np.float32
u32 = np.uint32
i64: Any = np.int64

TILE = 512  # the maximum number of agents in a tile
# The stride between rows of scratch, padded so that they map to different sets of the CPU's cache.
# The GPU backend links in its own value.
ROW = TILE + 16
ZERO, HALF, ONE, TWO, THREE = f32(0), f32(0.5), f32(1), f32(2), f32(3)
HUGE = f32(1e30)
