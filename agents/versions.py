"""Cache invalidation: each input has a version, and each cached value names its inputs."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import wraps
from operator import itemgetter
from typing import Any, Protocol


class Versions:
    """A counter for each named input, and the values that were computed from those inputs."""

    def __init__(self) -> None:
        self._counters: defaultdict[str, int] = defaultdict(int)
        # By key: a function that reads the inputs' versions, its result back then, and the value.
        self._entries: dict[Hashable, tuple[Callable[[Any], Any], Any, Any]] = {}

    def mark_changed(self, *inputs: str) -> None:
        """Increment the version of each of `inputs`, which invalidates what depends on it."""
        for name in inputs:
            self._counters[name] += 1

    def get_snapshot(self, *inputs: str) -> tuple[int, ...]:
        """Return the current version of each of `inputs`."""
        return tuple(map(self._counters.__getitem__, inputs))

    def get_cached[Value](
        self, key: Hashable, inputs: tuple[str, ...], compute: Callable[..., Value], *arguments: Any
    ) -> Value:
        """Return the value under `key`, as `compute(*arguments)` if any of `inputs` has changed.

        The versions are recorded after `compute` returns, so it may change its own inputs.
        """
        entry = self._entries.get(key)
        if entry is None or entry[0](self._counters) != entry[1]:
            value, read_versions = compute(*arguments), itemgetter("", *inputs)
            entry = self._entries[key] = read_versions, read_versions(self._counters), value
        return entry[2]


class Versioned(Protocol):
    """An object whose methods can be decorated with `cache_on`."""

    versions: Versions


def cache_on[Owner: Versioned, Value](
    *inputs: str,
) -> Callable[[Callable[[Owner], Value]], Callable[[Owner], Value]]:
    """Return a decorator that runs a method again only after one of `inputs` has changed."""

    def decorate(method: Callable[[Owner], Value]) -> Callable[[Owner], Value]:
        @wraps(method)
        def get_value(owner: Owner) -> Value:
            return owner.versions.get_cached(method.__qualname__, inputs, method, owner)

        return get_value

    return decorate
