"""Caches that are bounded in bytes: a layout may take four bytes or four megabytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")
_OVERHEAD = 1000  # Bytes of an entry's small objects.


class Cache:
    """Forgets what was used longest ago, but never its only entry."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, default: Any = None) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return default
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            self._bytes += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size
            while self._bytes > self._most_bytes and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]


def bytes_in(value: Any) -> int:
    """Count the arrays in nested tuples and lists."""
    if isinstance(value, bytes):
        return len(value)
    return sum(map(bytes_in, value)) if isinstance(value, tuple | list) else getattr(value, "nbytes", 0)


_results = Cache(2**24)
_UNKNOWN = object()


def get_or_compute(key: Hashable, compute: Callable[[], T]) -> T:
    if (value := _results.get(key, _UNKNOWN)) is _UNKNOWN:
        value = compute()
        _results.put(key, value, bytes_in((key, value)) + _OVERHEAD)
    return value


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, for positional arguments. All such functions share one bound."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return get_or_compute((function, *args), lambda: function(*args, **kwargs))

    return call


def on_device(values: Sequence[int] | np.ndarray, device: torch.device) -> Tensor:
    """Return integers as a tensor that is shared, so that they travel to a device once."""
    array = np.asarray(values, np.int64)
    key = array.tobytes(), array.shape, device
    return get_or_compute(key, lambda: torch.tensor(array, device=device))
