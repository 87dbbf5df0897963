"""A process-wide thread pool for work that releases the GIL."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba


def get_thread_count() -> int:
    """Return the size of the pool, which `NUMBA_NUM_THREADS` sets."""
    return numba.config.NUMBA_NUM_THREADS


def get_thread_pool() -> ThreadPoolExecutor:
    """Return the current process's pool."""
    return _create_pool(os.getpid())


@cache
def _create_pool(process_id: int) -> ThreadPoolExecutor:
    """Create one pool per `process_id`, because a fork inherits a pool without its threads."""
    return ThreadPoolExecutor(get_thread_count(), "fairveil")


def run_on_threads[Result](function: Callable[[int], Result], count: int) -> list[Result]:
    """Return `function(i)` for each `i` below `count`, in parallel. Index 0 runs on this thread."""
    futures = [get_thread_pool().submit(function, index) for index in range(1, count)]
    return [function(0), *(future.result() for future in futures)]
