"""The memory available to this process, under the machine's, ulimit's and cgroups' limits."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Threads and compiled code reserve address space that they never use.
RESERVED_ADDRESS_BYTES = 400 * 10**6
MIN_FREE_BYTES = 100 * 10**6  # estimates are too coarse to reject a smaller job
CGROUP_MEMBERSHIP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for cgroup v2 and v1: the file with the limit, the file with the usage, and the key
# in `memory.stat` of the reclaimable page cache.
CGROUP_FIELDS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def get_free_bytes() -> int:
    """Return the bytes that this process can still allocate, but at least `MIN_FREE_BYTES`."""
    available = min(
        psutil.virtual_memory().available, *_iter_rlimit_headroom(), *_iter_cgroup_headroom(), 2**62
    )
    return max(MIN_FREE_BYTES, available)


def describe_shortage(required_bytes: float, free_bytes: int, location: str = "") -> str:
    """Return a phrase such as "need 2.0 GB, and 500 MB is free", to follow a plural subject."""
    message = (
        f"need {_format_bytes(required_bytes)}{location}, and {_format_bytes(free_bytes)} is free"
    )
    is_limited = any(headroom <= 1.1 * free_bytes for headroom in _iter_rlimit_headroom())
    return message + " under ulimit" * is_limited


def estimate_max_count(free_bytes: int, bytes_per_item: float) -> int:
    """Return how many items fit, rounded down with a 10% margin because free memory varies."""
    max_count = 0.9 * free_bytes / bytes_per_item
    step = 10 ** max(0, int(math.log10(max_count + 1)) - 1)
    return int(max_count // step * step)


def _format_bytes(byte_count: float) -> str:
    """Return `byte_count` in GB or MB."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.0f} MB"


def _iter_rlimit_headroom() -> Iterator[int]:
    """Yield the bytes that remain under each finite resource limit, on Linux."""
    process = psutil.Process()
    for limit_name, usage_field in (
        (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")) if psutil.LINUX else ()
    ):
        if (limit := process.rlimit(getattr(psutil, limit_name))[0]) != psutil.RLIM_INFINITY:
            yield limit - getattr(process.memory_info(), usage_field) - RESERVED_ADDRESS_BYTES


def _iter_cgroup_headroom() -> Iterator[int]:
    """Yield the bytes that remain in this process's cgroup and in each of its ancestors."""
    for line in (
        CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else ()
    ):
        _, controller, path = line.split(":", 2)
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents) if controller in CGROUP_FIELDS else ():
            (limit_file, usage_file, cache_key), directory = (
                CGROUP_FIELDS[controller],
                CGROUP_ROOT / controller / ancestor,
            )
            # The cgroup is not visible, or its limit is "max".
            with suppress(OSError, ValueError):
                limit, usage = (
                    int((directory / name).read_text()) for name in (limit_file, usage_file)
                )
                statistics = dict(
                    map(str.split, (directory / "memory.stat").read_text().splitlines())
                )
                yield limit - usage + int(statistics.get(cache_key, 0))
