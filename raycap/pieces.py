"""Cuts work that grows with the corpus into pieces, which a cluster's free cores can do side by side."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

Each = Callable[[Sequence[Callable[[], Any]]], Iterator[Any]]
"""Calls these side by side, and gives their answers in order."""


def in_turn(works: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    return (work() for work in works)


def pieces_of(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
