"""Batching, progress reporting and Numba utilities for the recourse solvers."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numba
import numpy as np
import pandas as pd

from fairveil.agents.actions.constrained.frontier import ParetoFrontiers
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime import memory
from fairveil.mechanisms.runtime.jit import jit_with_cache
from fairveil.mechanisms.runtime.threads import get_thread_pool
from fairveil.mechanisms.typing import Floats, Indexes

MAX_ACTIONS = 50_000_000
ACTION_TABLE_COPIES = 5  # made between the solver and the kernel
# An optional progress callback, which receives the number of finished rows and the total.
SEARCH_PROGRESS: ContextVar[Callable[[int, int], None] | None] = ContextVar("search", default=None)

# Internal functions allocate nothing, so they can skip reference counting of array arguments.
INTERNAL_JIT_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
jit_internal: Any = numba.njit(**INTERNAL_JIT_OPTIONS)
jit_inline: Any = numba.njit(**INTERNAL_JIT_OPTIONS, forceinline=True)
jit_entry_point: Any = jit_with_cache(error_model="numpy", nogil=True)


def solve_in_batches(
    solve_batch: Callable[[slice], ParetoFrontiers],
    row_count: int,
    batch_size: int,
    use_threads: bool,
) -> ParetoFrontiers:
    """Call `solve_batch` on slices of `row_count` rows, and concatenate the frontiers.

    The total memory is extrapolated from the first batch, so that an oversized search fails early.
    """
    batches = [
        slice(start, start + batch_size) for start in range(0, max(row_count, 1), batch_size)
    ]
    parts, report_progress = list[ParetoFrontiers](), SEARCH_PROGRESS.get()
    for part in (get_thread_pool().map if use_threads and len(batches) > 1 else map)(
        solve_batch, batches
    ):
        if not parts:
            check_action_count(len(part.actions) * len(batches), part.actions.shape[1])
        parts.append(part)
        if report_progress and len(batches) > 1:
            report_progress(min(len(parts) * batch_size, row_count), row_count)
    return ParetoFrontiers.from_parts(parts)


def find_unique_rows(rows: Floats) -> tuple[Indexes, Indexes]:
    """Return the index of the first occurrence of each unique row, and the inverse mapping.

    Unique rows are numbered in order of appearance.
    """
    inverse = np.zeros(len(rows), np.intp)
    for index, column in enumerate(rows.T[(rows != rows[:1]).any(axis=0)]):
        codes = pd.factorize(column)[0]
        inverse = pd.factorize(inverse * len(rows) + codes)[0] if index else codes
    return np.flatnonzero(np.diff(np.maximum.accumulate(inverse), prepend=-1)), inverse


def check_action_count(action_count: int, column_count: int) -> None:
    """Raise `InputError` if `action_count` actions exceed `MAX_ACTIONS` or the free memory."""
    max_actions = MAX_ACTIONS
    if action_count > MAX_ACTIONS // 100:
        max_actions = min(
            max_actions, memory.get_free_bytes() // (ACTION_TABLE_COPIES * 8 * column_count)
        )
    if action_count > max_actions:
        raise InputError(
            f"the menus would hold about {action_count:,} moves, and the limit is {max_actions:,}.",
            key="population.mutable",
            hint="Give the features coarser steps, use fewer rows, or raise decision_maker.noise.",
        )


@jit_entry_point
def append_rows(table: Floats, used_count: int, rows: Floats, row_count: int) -> Floats:
    """Copy `row_count` of `rows` into `table` at `used_count`, and return it, reallocated if full.

    Columns beyond the width of `table` are dropped.
    """
    if used_count + row_count > len(table):
        larger = np.empty((2 * (used_count + row_count), table.shape[1]))
        _copy_rows(table, used_count, larger, 0)
        table = larger
    _copy_rows(rows, row_count, table, used_count)
    return table


@jit_internal
def _copy_rows(rows: Floats, row_count: int, table: Floats, start: int) -> None:
    """Copy the first `row_count` of `rows` into `table`, from row `start`."""
    for row in range(row_count):
        copy_row(rows[row], table[start + row])


@jit_inline
def copy_row(source: Floats, target: Floats) -> None:
    """Copy as many leading elements of `source` as fit in `target`."""
    for index in range(min(len(source), len(target))):
        target[index] = source[index]
