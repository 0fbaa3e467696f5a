"""An image's labels, where some are known to be neither present nor absent."""

from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any, TypeVar

T = TypeVar("T")

_NONE: frozenset[Any] = frozenset()


class PartlyKnown(list[T]):
    """The labels that are present. Those that are neither among them nor `unknown` are absent."""

    def __init__(self, present: Iterable[T] = (), unknown: Iterable[T] = ()) -> None:
        super().__init__(present)
        self.unknown = frozenset(unknown)


def partly_known(present: list[T], unknown: Iterable[T]) -> list[T]:
    """A plain list if nothing is unknown. A label that is present is known."""
    return PartlyKnown(present, rest) if (rest := set(unknown).difference(present)) else present


def unknown_in(labels: Collection[T]) -> frozenset[T]:
    return labels.unknown if isinstance(labels, PartlyKnown) else _NONE


def together(rows: Collection[Collection[T]]) -> list[T]:
    """Several images' labels as one study's: a label is absent only if each image is known to lack it."""
    return partly_known(list(dict.fromkeys(chain(*rows))), chain(*map(unknown_in, rows)))
