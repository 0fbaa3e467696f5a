"""Records the number format that a result's workers used. Under `auto`, only they know it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from raycap.store.folder import Folder

PRECISION = "precision"
"""The fact that lists them. Workers note each as an empty file, such as `precision.bf16`."""
_chosen: ContextVar[set[str] | None] = ContextVar("chosen", default=None)


@contextmanager
def watching_precision() -> Iterator[set[str]]:
    """Goes around the loading of a model, and collects what `chose` is told meanwhile."""
    token = _chosen.set(found := set[str]())
    try:
        yield found
    finally:
        _chosen.reset(token)


def chose(precision: str) -> None:
    if (found := _chosen.get()) is not None:
        found.add(precision)


def note_precision(result: Folder, used: set[str]) -> None:
    """Call it before anything is stored that was computed in them."""
    for precision in used:
        result.write(f"{PRECISION}.{precision}", b"")


def precisions_of(result: Folder) -> list[str]:
    return sorted(name.partition(".")[2] for name in result.names() if name.startswith(f"{PRECISION}."))
