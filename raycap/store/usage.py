"""Notes in a store that say which run needs which results.

`runs/RUN.json` names those of a run's last finished command. `runs/RUN.PART.json` names those of a command,
or a sweep's trial, that has not finished.
"""

import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from raycap.files import is_local
from raycap.storage_retries import StorageError, hurried
from raycap.store.folder import Folder, Garbled
from raycap.store.leases import leased
from raycap.store.results import fingerprint

RUNS = "runs"
OWNER = ".."
"""Stands for the run whose folder holds the store, wherever that is moved."""
JOB_LEASE = "job-"
IMAGES = "images-"
"""Before a split's token, among the names of results."""


@dataclass(frozen=True)
class Notes:
    store: Folder
    run: str
    host: str | None
    """Set where `run` is a path, which other machines may not see."""

    @classmethod
    def of(cls, store: Folder, out: Folder) -> "Notes":
        if store.parent.address == out.address:
            return cls(store, OWNER, None)
        return cls(store, out.address, socket.gethostname() if is_local(out.fs) else None)

    @property
    def key(self) -> str:
        return fingerprint([self.run, self.host])

    def need(self, results: Iterable[str]) -> None:
        names = sorted(results)
        self._write(f"{self.key}.{fingerprint(names)}.json", names)

    def finished(self) -> set[str]:
        with suppress(FileNotFoundError, Garbled):
            return set((self.store / RUNS).read_record(f"{self.key}.json")["results"])
        return set()

    def record(self, results: set[str]) -> None:
        if results != self.finished():
            self._write(f"{self.key}.json", sorted(results))

    def finish(self, results: set[str]) -> None:
        self.record(results)
        for name in (self.store / RUNS).files():
            if name.startswith(f"{self.key}.") and name != f"{self.key}.json":
                (self.store / RUNS).unlink(name)

    def _write(self, name: str, results: list[str]) -> None:
        note: dict[str, Any] = {"run": self.run, "host": self.host, "results": results}
        (self.store / RUNS).write_record(name, note)


class Usage:
    """One command's use of a store. While it lasts, a lease shows that the command is alive."""

    def __init__(self, notes: Notes, stack: ExitStack) -> None:
        self.notes, self._stack, self._announced = notes, stack, False
        self.results: set[str] = set()

    def need(self, results: set[str]) -> None:
        """Call it before the results are read or made."""
        self.results |= results
        self.need_meanwhile(results)

    def need_meanwhile(self, results: set[str]) -> None:
        """The same for results that the run no longer needs once the command has finished."""
        if not results <= self.notes.finished():
            self.announce()
            self.notes.need(results)

    def announce(self) -> None:
        if not self._announced:
            self._stack.enter_context(
                leased(self.notes.store, [f"{JOB_LEASE}{self.notes.key}-{uuid4().hex}"])
            )
            self._announced = True


@contextmanager
def using(store: Folder, out: Folder, read_only: bool = False) -> Iterator[Usage]:
    with ExitStack() as stack:
        usage = Usage(Notes.of(store, out), stack)
        if not read_only:
            # A job that finds everything stored can do with a store that it cannot write to.
            with hurried(), suppress(StorageError):
                usage.announce()
        yield usage
        if usage.results:
            usage.notes.finish(usage.results)
