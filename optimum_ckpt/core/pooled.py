"""Caches that the threads of one pool share, and that end with it. Nothing stays open or in memory after a call."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

Result = TypeVar("Result")

_thread = threading.local()


def cache_sharing() -> Callable[[], None]:
    """The initializer for a pool's threads."""
    caches: dict[object, Any] = {}
    return lambda: setattr(_thread, "caches", caches)


def pooled(function: Callable[..., Result], most: int) -> Callable[..., Result]:
    """`function`, remembering its `most` latest results while it is called from a pool."""

    def call(*arguments: Any) -> Result:
        if (caches := getattr(_thread, "caches", None)) is None:
            return function(*arguments)
        return (caches.get(function) or caches.setdefault(function, lru_cache(most)(function)))(*arguments)

    return call
