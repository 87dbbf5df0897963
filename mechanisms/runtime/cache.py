"""An in-memory cache, so that a sweep's grid points and a dashboard's runs share their fits."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import RLock
from typing import Any


class LruCache:
    """A thread-safe cache of the `max_size` most recently used values. It unpickles empty."""

    def __init__(self, max_size: int) -> None:
        self._max_size, self._lock = max_size, RLock()
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()

    def get_or_compute[Value](self, key: Any, compute: Callable[[], Value]) -> Value:
        """Return the value for `key`, calling `compute` under the lock if it is not cached."""
        with self._lock:
            if key not in self._entries:
                while len(self._entries) >= self._max_size:
                    self._entries.popitem(last=False)
                self._entries[key] = compute()
            self._entries.move_to_end(key)
            return self._entries[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return LruCache, (self._max_size,)
