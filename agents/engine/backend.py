"""The interface of a compute backend, and the check for a usable GPU."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.engine.callbacks import UserCallbacks
from fairveil.agents.engine.dtypes import Column
from fairveil.agents.engine.rng import RoundKey
from fairveil.agents.engine.stage import Stage
from fairveil.mechanisms.typing import Floats

BackendName = Literal["auto", "cpu", "gpu"]
# Runs some stages on a range of tiles. If it has a method `update_values`, the scheduler calls that
# with new tables instead of preparing another launch.
Launch = Callable[[range, RoundKey], None]


class Backend(Protocol):
    """A device that holds the agents' columns and runs stages on them."""

    name: str
    xp: ModuleType
    parts_per_tile: int  # each part writes its own row of statistics

    def get_free_bytes(self) -> int:
        """Return the memory that is available on the device."""

    def to_host(self, column: Column) -> NDArray[Any]:
        """Return `column` as a NumPy array, which may share its memory."""

    def fill_repeated(self, column: Column, values: NDArray[Any], counts: NDArray[Any]) -> None:
        """Fill `column` with `np.repeat(values, counts)`, expanded on the device."""

    def prepare_launch(
        self, stages: tuple[Stage, ...], values: dict[str, Any], callbacks: UserCallbacks
    ) -> Launch:
        """Compile `stages` if needed, and bind them to `values`, keyed by kernel parameter."""

    def sum_by_group(self, statistics: Column, bounds: NDArray[np.int64]) -> Floats:
        """Return the sums of the rows between consecutive `bounds`, added in a fixed order."""


def find_gpu_problem() -> str | None:
    """Return why the GPU backend cannot run on this machine, or None if it can."""
    try:
        import cupy
    except ImportError:
        return "CuPy is not installed (the extras 'cuda12' and 'cuda13' bring it)"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA finds no device"
    except RuntimeError as error:
        return f"CUDA finds no device ({error})"
