"""Whether another node can use a store: it reads a file that was just written, and writes one of its own."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from uuid import uuid4

from raycap.errors import RaycapError
from raycap.files import Place
from raycap.storage_retries import StorageError, hurried, reason
from raycap.store.folder import Folder


class NotShared(RaycapError):
    """The node has a place of that name, but not the same one."""


@contextmanager
def probing(place: Place) -> Iterator[Callable[[], float]]:
    """Yields a function to call on other nodes. It raises, or gives the seconds that a small read takes."""
    folder, name = Folder(place), _new_name()
    with _trying("write to", folder.address):
        folder.write(name, b"probe")
    try:
        yield partial(_use, folder.address, name)
    finally:
        with hurried(), suppress(StorageError):
            folder.unlink(name)


def _use(address: str, name: str) -> float:
    with _trying("list", address):
        if name not in (folder := Folder(address)).names():
            raise NotShared(f"It does not find a file that was just written to {address}.")
    with _trying("write to", address):
        folder.write(own := _new_name(), b"probe")
        folder.unlink(own)
    with _trying("read", address):
        started = time.perf_counter()
        folder.read(name, 0)
        return time.perf_counter() - started


def _new_name() -> str:
    return f".{uuid4().hex}.probe"


@contextmanager
def _trying(action: str, address: str) -> Iterator[None]:
    try:
        with hurried():
            yield
    except StorageError as error:
        raise StorageError(f"It cannot {action} {address}: {reason(error.__cause__ or error)}.") from error
