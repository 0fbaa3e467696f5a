"""Records the number format that a result's workers used. Under `auto`, only they know it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from raycap.store.folder import Folder

PRECISION = "precision"
"""The fact that lists them. Workers note each as an empty file, such as `precision.bf16`."""
_chosen: ContextVar[set[str] | None] = ContextVar("chosen", default=None)


class PrecisionNotes:
    """The number formats of one worker's model."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._noted: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around the loading of the model, and collects what `chose` is told meanwhile."""
        token = _chosen.set(self._used)
        try:
            yield
        finally:
            _chosen.reset(token)

    def leave_in(self, result: Folder) -> None:
        """Call it before anything is stored that was computed in them."""
        if result.address not in self._noted:
            note_precision(result, self._used)
            self._noted.add(result.address)


def chose(precision: str) -> None:
    if (found := _chosen.get()) is not None:
        found.add(precision)


def note_precision(result: Folder, used: Iterable[str]) -> None:
    for precision in used:
        result.write(f"{PRECISION}.{precision}", b"")


def precisions_of(result: Folder) -> list[str]:
    return sorted(name.partition(".")[2] for name in result.names() if name.startswith(f"{PRECISION}."))
