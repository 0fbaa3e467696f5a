"""Lets the steps that run in one process, together or one after another, load a model once."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class Keeper:
    """What it is not asked for is dropped before anything is loaded, so two large models never meet."""

    def __init__(self, cache: dict[Hashable, Any]) -> None:
        self.cache = cache
        self._used: set[Hashable] = set()

    def kept(self, key: Hashable, load: Callable[[], T]) -> T:
        self._used.add(key)
        if key not in self.cache:
            self.drop_others()
            self.cache[key] = load()
        value: T = self.cache[key]
        return value

    def drop_others(self) -> None:
        if others := self.cache.keys() - self._used:
            for other in others:
                del self.cache[other]
            gc.collect()


_keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)


@contextmanager
def keeping(cache: dict[Hashable, Any], drops: bool = True) -> Iterator[None]:
    """Goes around the loading of stages. With `drops`, `cache` then holds only what they asked `kept` for.

    Inside another `keeping`, such as a trial's, it leaves the models to that one.
    """
    if _keeper.get():
        yield
        return
    token = _keeper.set(keeper := Keeper(cache))
    try:
        yield
    finally:
        _keeper.reset(token)
        if drops:
            keeper.drop_others()


def drop_kept() -> None:
    """Makes room for a training in this process."""
    if keeper := _keeper.get():
        keeper.cache.clear()


def kept(key: Hashable, load: Callable[[], T]) -> T:
    """What `load` gives, or gave earlier in this process. `key` must cover all that determines it."""
    return keeper.kept(key, load) if (keeper := _keeper.get()) else load()
