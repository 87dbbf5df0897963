"""The CPU backend, which compiles each stage with Numba and runs tiles on several threads.

Each stage is a C function of its own, compiled on first use and cached on disk. A launch calls its
stages in turn on one tile before it starts the next, so the tile stays in the CPU's cache.
"""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from threading import get_ident
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.engine.backend import Launch
from fairveil.agents.engine.callbacks import UserCallbacks
from fairveil.agents.engine.cpu_intrinsics import (
    PRIMITIVES,
    STAGE_SIGNATURE,
    at,
    call_stage,
    create_argument_loader,
    jit_inline,
)
from fairveil.agents.engine.dtypes import ROW, Column, u32
from fairveil.agents.engine.layout import AGENT_COUNT, MAX_CANDIDATES, SCRATCH_ROWS
from fairveil.agents.engine.linker import Linker
from fairveil.agents.engine.rng import RoundKey
from fairveil.agents.engine.stage import Stage, generate_kernel, list_kernel_parameters
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime import memory
from fairveil.mechanisms.runtime.jit import compile_c_function, jit_with_cache
from fairveil.mechanisms.runtime.threads import get_thread_count, run_on_threads
from fairveil.mechanisms.typing import Floats

MIN_TILES_PER_BATCH = 8
MIN_TILES_PER_THREAD = 64  # with fewer, waking a thread costs more than it saves

linker = Linker(jit_inline, PRIMITIVES)


class CpuBackend:
    """The backend that keeps columns in NumPy arrays. `Backend` documents its methods."""

    name = "cpu"
    xp: ModuleType = np
    parts_per_tile = 1

    def get_free_bytes(self) -> int:
        return memory.get_free_bytes()

    def to_host(self, column: Column) -> NDArray[Any]:
        return column

    def fill_repeated(self, column: Column, values: NDArray[Any], counts: NDArray[Any]) -> None:
        column[:] = np.repeat(values, counts)

    def prepare_launch(
        self, stages: tuple[Stage, ...], values: dict[str, Any], callbacks: UserCallbacks
    ) -> Launch:
        return _CpuLaunch(stages, values, callbacks)

    def sum_by_group(self, statistics: Column, bounds: NDArray[np.int64]) -> Floats:
        return _sum_rows(statistics, bounds)


class _CpuLaunch:
    """Compiled stages with their arguments, encoded as the program that `_run_tiles` reads."""

    def __init__(
        self, stages: tuple[Stage, ...], values: dict[str, Any], callbacks: UserCallbacks
    ) -> None:
        # The program holds raw addresses, so these references keep their targets alive.
        self._values, self._functions, self._callbacks = dict[str, Any](), [], callbacks
        self._offsets: dict[str, list[int]] = {name: [] for name in values}  # in the program
        type_codes = {
            name: value.dtype.char if isinstance(value, np.ndarray) else "_"
            for name, value in values.items()
        }
        program: list[int] = []
        for stage in stages:
            names = list_kernel_parameters((stage,))
            signature = "".join(map(type_codes.__getitem__, names))
            function = _compile_stage(stage, signature, callbacks.select_for_stages([stage]))
            self._functions.append(function)
            program += [function.address, len(names)]
            for name in names:
                self._offsets[name].append(len(program))
                program.append(0)
        self._program = np.array(program, np.int64)
        self.update_values(values)

    def update_values(self, values: dict[str, Any]) -> None:
        """Bind some arguments to `values`, which have the same types as before."""
        for name, value in values.items():
            if value is not self._values.get(name):
                self._values[name] = value
                word = _get_address(value) if isinstance(value, np.ndarray) else value
                for offset in self._offsets[name]:
                    self._program[offset] = word

    def __call__(self, tiles: range, key: RoundKey) -> None:
        """Run the stages on `tiles`, on as many threads as pay off."""
        max_workers = len(tiles) // MIN_TILES_PER_THREAD
        if max_workers < 2 or (worker_count := min(get_thread_count(), max_workers)) < 2:
            return self._run_batch(tiles, key)
        pending = deque([*_split_batches(tiles, worker_count), *[None] * worker_count])

        def run_worker(worker: int) -> None:
            for batch in iter(pending.popleft, None):
                self._run_batch(batch, key)

        run_on_threads(run_worker, worker_count)

    def _run_batch(self, batch: range, key: RoundKey) -> None:
        """Run the stages on the tiles of `batch`, on the calling thread."""
        tiles, scratch = self._values["table_tiles"], _get_scratch(get_ident())
        if not _run_tiles(batch.start, batch.stop, tiles, self._program, scratch, *key):
            raise InputError("your function raised an exception.", key=self._callbacks.key)


@lru_cache(maxsize=128)
def _compile_stage(stage: Stage, type_codes: str, callbacks: UserCallbacks) -> Any:
    """Return `stage` as a C function of `STAGE_SIGNATURE`, for arguments of these `type_codes`."""
    name = f"{stage.function.__name__}_{type_codes}"
    source = generate_kernel((stage,), f"run_{name}")
    kernel = jit_inline(linker.link_function(source, callbacks.replacements))
    load_arguments = create_argument_loader(type_codes)

    def run_stage(
        tile: int, count: int, scratch: Column, low_key: int, high_key: int, words: Column
    ) -> int:
        kernel(tile, tile, 0, count, scratch, low_key, high_key, *load_arguments(words))
        return 1  # Numba returns 0 instead if the function raises an exception

    run_stage.__name__ = run_stage.__qualname__ = name
    is_built_in = stage.function.__module__.startswith("fairveil.") and not callbacks.replacements
    return compile_c_function(
        run_stage, STAGE_SIGNATURE, cache=is_built_in, error_model="numpy", _nrt=False
    )


@jit_with_cache(nogil=True, _nrt=False)
def _run_tiles(
    start: int, stop: int, tiles: Column, program: Column, scratch: Column, low: int, high: int
) -> bool:
    """Run `program` on each tile, and return whether every stage succeeded.

    For each stage, `program` holds its address, its number of arguments and those arguments.
    """
    for tile in range(start, stop):
        count, offset = tiles[tile, AGENT_COUNT], 0
        while offset < len(program):
            words = at(program, offset + 2)
            if not call_stage(
                program[offset], tile, count, at(scratch, 0), u32(low), u32(high), words
            ):
                return False
            offset += 2 + program[offset + 1]
    return True


@jit_with_cache()
def _sum_rows(statistics: NDArray[np.float32], bounds: NDArray[np.int64]) -> Floats:
    """Return the float64 sums of the rows between consecutive `bounds`."""
    totals = np.zeros((len(bounds) - 1, statistics.shape[1]))
    for group in range(len(totals)):
        for tile in range(bounds[group], bounds[group + 1]):
            for field in range(statistics.shape[1]):
                totals[group, field] += statistics[tile, field]
    return totals


def _get_address(array: NDArray[Any]) -> int:
    """Return the address of `array`'s first element, which kernels index as a flat array."""
    assert array.flags.c_contiguous
    return array.ctypes.data


def _split_batches(tiles: range, worker_count: int) -> Iterator[range]:
    """Yield batches of decreasing size, so that workers of unequal speed finish together."""
    while tiles:
        size = max(MIN_TILES_PER_BATCH, len(tiles) // (3 * worker_count))
        yield tiles[:size]
        tiles = tiles[size:]


@lru_cache(maxsize=256)
def _get_scratch(thread_id: int) -> NDArray[np.float32]:
    """Return a thread's scratch, aligned since a store across cache lines is twice as slow."""
    buffer = np.empty((SCRATCH_ROWS + MAX_CANDIDATES) * ROW + 16, "f4")
    return buffer[-buffer.ctypes.data % 64 // 4 :]
