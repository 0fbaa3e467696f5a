"""Keeps loaded models, and their encoders' outputs, in a sweep's process from one trial to the next."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_kept: dict[Hashable, Any] = {}
_used: ContextVar[set[Hashable] | None] = ContextVar("used", default=None)


def is_resident() -> bool:
    """Whether this is a trial that does its steps' work in its own process."""
    return _used.get() is not None


def kept(key: Hashable, load: Callable[[], T]) -> T:
    """`key` must cover all that determines the value. Outside such a trial, nothing is kept."""
    if (used := _used.get()) is None:
        return load()
    used.add(key)
    if key not in _kept:
        # What this trial has not asked for may be the very model that the new one replaces.
        for other in _kept.keys() - used:
            del _kept[other]
        gc.collect()
        _kept[key] = load()
    value: T = _kept[key]
    return value


@contextmanager
def resident() -> Iterator[None]:
    """One trial."""
    token = _used.set(set())
    try:
        yield
    finally:
        _used.reset(token)
