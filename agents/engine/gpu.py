"""The GPU backend, which fuses the stages of each launch into one CUDA kernel."""

from functools import lru_cache
from itertools import pairwise
from types import ModuleType
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from fairveil.agents.engine import cuda_codegen
from fairveil.agents.engine.backend import Launch
from fairveil.agents.engine.callbacks import UserCallbacks
from fairveil.agents.engine.dtypes import Column
from fairveil.agents.engine.rng import RoundKey
from fairveil.agents.engine.stage import Stage
from fairveil.mechanisms.typing import Floats

FILL_BATCH_SIZE = 2**25  # agents
PARTIAL_SUM_COUNT = 2048


class GpuBackend:
    """The backend that keeps columns in CuPy arrays. `Backend` documents its methods."""

    name = "gpu"
    xp: ModuleType = cupy
    parts_per_tile = cuda_codegen.WARPS

    def get_free_bytes(self) -> int:
        return cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()

    def to_host(self, column: Column) -> NDArray[Any]:
        return cupy.asnumpy(column)

    def fill_repeated(self, column: Column, values: NDArray[Any], counts: NDArray[Any]) -> None:
        device_values, ends = cupy.asarray(values), cupy.asarray(np.cumsum(counts))
        for start in range(0, len(column), FILL_BATCH_SIZE):
            stop = min(start + FILL_BATCH_SIZE, len(column))
            agents = cupy.arange(start, stop, dtype="i8")
            column[start:stop] = device_values[ends.searchsorted(agents, "right")]

    def prepare_launch(
        self, stages: tuple[Stage, ...], values: dict[str, Any], callbacks: UserCallbacks
    ) -> Launch:
        arguments, specification = cuda_codegen.specify_kernel(stages, values, callbacks)
        kernel = _compile_kernel(specification)

        def launch(tiles: range, key: RoundKey) -> None:
            leading = np.int64(tiles.start), np.uint32(key[0]), np.uint32(key[1])
            kernel((len(tiles),), (cuda_codegen.THREADS,), (*leading, *arguments))

        return launch

    def sum_by_group(self, statistics: Column, bounds: NDArray[np.int64]) -> Floats:
        sums = [_sum_rows(statistics[start:stop]) for start, stop in pairwise(bounds.tolist())]
        return cupy.asnumpy(cupy.stack(sums))


@lru_cache(maxsize=64)
def _compile_kernel(specification: cuda_codegen.KernelSpecification) -> Any:
    """Return the kernel, which NVRTC compiles on its first call and CuPy caches on disk."""
    source = cuda_codegen.generate_source(specification)
    return cupy.RawKernel(source, cuda_codegen.ENTRY_POINT, cuda_codegen.NVRTC_OPTIONS)


def _sum_rows(rows: Column) -> Column:
    """Return the sum of `rows`, in two steps because CuPy gives a sum one thread per result."""
    if not (split := len(rows) // PARTIAL_SUM_COUNT * PARTIAL_SUM_COUNT):
        return rows.sum(axis=0, dtype="f8")
    partial = rows[:split].reshape(-1, PARTIAL_SUM_COUNT * rows.shape[1]).sum(axis=0, dtype="f8")
    return cupy.concatenate([partial.reshape(PARTIAL_SUM_COUNT, -1), rows[split:]]).sum(axis=0)
