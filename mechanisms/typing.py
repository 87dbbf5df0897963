"""Array type aliases."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
Bools = NDArray[np.bool_]
