"""Keeps two processes from working on one result, with nothing but files in the store.

A lease is the file `leases/NAME.GENERATION.json`, and the highest generation counts. Taking a lease over is
the exclusive creation of the next generation, so of several who try, one succeeds.

The holder renews its lease six times in a term. Another job takes it over at once if the holder was a process
on the same machine and has died, and otherwise after it has watched a whole term pass. Workers check the
lease before each write, but an upload that began before a takeover can still land. Where there is no
exclusive create, as on SFTP, two jobs may both begin, and that check then stops one.
"""

import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Any, NamedTuple
from uuid import uuid4

from raycap.errors import RaycapError
from raycap.storage_retries import StorageError, hurried, seconds_from
from raycap.store import lease_holders
from raycap.store.folder import Folder

LEASES = "leases"
TERM = "RAYCAP_LEASE_SECONDS"
_TERM_SECONDS = 60
_RENEWALS = 6
_FILE = re.compile(r"([^./]+)\.([0-9]+)\.json")
_own_tokens: set[str] = set()


class Lost(RaycapError):
    """Another process has taken the lease over."""


class Ticket(NamedTuple):
    """Lets any worker check that the lease that it works under still stands."""

    folder: Folder
    name: str
    generation: int
    token: str

    @property
    def file(self) -> str:
        return f"{self.name}.{self.generation}.json"

    def stands(self) -> bool:
        # Whoever takes over removes this file. One that does not parse is in the middle of a renewal.
        holder = _read(self.folder, self.file)
        return holder is not None and holder.get("token", self.token) == self.token

    def require(self) -> None:
        if not self.stands():
            raise Lost(f"Another job has taken over {self.name}, because this one did not renew its lease.")


class Seen(NamedTuple):
    generation: int
    holder: dict[str, Any]
    silent: float
    """For how long it has been watched and not renewed."""
    renewed: bool

    @property
    def is_over(self) -> bool:
        if lease_holders.is_here(self.holder) and self.holder["pid"] == os.getpid():
            return self.holder["token"] not in _own_tokens
        return lease_holders.has_died(self.holder) or self.silent > self.holder.get("seconds", _term())

    def __str__(self) -> str:
        return f"process {self.holder.get('pid', '?')} on {self.holder.get('host', 'another machine')}"


class Watch:
    """Tells a dead holder from a live one by this process's clock alone, since clocks may disagree."""

    def __init__(self, store: Folder) -> None:
        self.folder, self.pause = store / LEASES, min(1.0, _term() / _RENEWALS)
        self.seen: dict[str, Seen] = {}
        self.looked = time.monotonic()

    def look(self, names: Collection[str] | None = None) -> dict[str, Seen]:
        """The leases on these names, or all."""
        found = {
            name: (max(generations), _read(self.folder, f"{name}.{max(generations)}.json"))
            for name, generations in _generations(self.folder).items()
            if names is None or name in names
        }
        # While the storage was down, the holder could not renew either.
        passed, self.looked = min(time.monotonic() - self.looked, 3 * self.pause), time.monotonic()
        before, self.seen = self.seen, {}
        for name, (generation, holder) in found.items():
            if (last := before.get(name)) and last[:2] == (generation, holder):
                self.seen[name] = last._replace(silent=last.silent + passed)
            elif holder is not None:
                self.seen[name] = Seen(generation, holder, 0, last is not None)
        return self.seen

    def settle(self, names: Collection[str] | None = None) -> dict[str, Seen]:
        """Look until each holder is known to be dead or alive."""
        while not all(
            seen.is_over or seen.renewed or lease_holders.is_here(seen.holder)
            for seen in self.look(names).values()
        ):
            time.sleep(self.pause)
        return self.seen


class Lease:
    """Holds all of some names or none, so that no two holders ever wait for each other."""

    def __init__(self, watch: Watch, names: Collection[str]) -> None:
        self.watch, self.folder, self.names = watch, watch.folder, sorted(set(names))
        self.tickets: dict[str, Ticket] = {}
        self.holder = {"token": uuid4().hex, "seconds": _term(), **lease_holders.this_process()}
        self._released = Event()
        self._renewing = Thread(target=self._renew, daemon=True)

    def take(self) -> Seen | None:
        """One attempt. Returns the lease that is in the way, if there is one."""
        for _ in range(10):
            seen = self.watch.look(self.names)
            if other := next((each for each in seen.values() if not each.is_over), None):
                return other
            _own_tokens.add(self.holder["token"])
            if self._create(seen):
                self._renewing.start()
                return None
            self._drop()
        raise StorageError(f"Cannot take a lease in {self.folder.address}: its files do not read as written.")

    def _create(self, seen: dict[str, Seen]) -> bool:
        for name in self.names:
            generation = seen[name].generation + 1 if name in seen else 0
            self.tickets[name] = ticket = Ticket(self.folder, name, generation, self.holder["token"])
            if not self.folder.create(ticket.file, self._content(0)):
                del self.tickets[name]
                return False
        listed = _generations(self.folder)
        if any(max(listed.get(name, [0])) > ticket.generation for name, ticket in self.tickets.items()):
            return False
        # Since it was seen, the old lease may have been renewed, or ended and taken anew from generation 0.
        if any(
            _read(self.folder, f"{name}.{old.generation}.json") != old.holder for name, old in seen.items()
        ):
            return False
        for name, ticket in self.tickets.items():
            for older in set(listed.get(name, ())) - {ticket.generation}:
                self.folder.unlink(f"{name}.{older}.json")
        return True

    def _content(self, renewal: int) -> bytes:
        return json.dumps(self.holder | {"renewal": renewal}).encode()

    def _renew(self) -> None:
        renewal = 0
        while not self._released.wait(self.holder["seconds"] / _RENEWALS):
            renewal += 1
            with hurried(), suppress(StorageError):
                standing = [ticket for ticket in self.tickets.values() if ticket.stands()]
                for ticket in standing:
                    self.folder.write(ticket.file, self._content(renewal))
                # A takeover between the check and the write must not be undone.
                listed = _generations(self.folder)
                for ticket in standing:
                    if max(listed.get(ticket.name, [0])) > ticket.generation:
                        self.folder.unlink(ticket.file)

    def _drop(self) -> None:
        while self.tickets:
            if (ticket := self.tickets.popitem()[1]).stands():
                self.folder.unlink(ticket.file)

    def release(self) -> None:
        """Where the storage is down, the lease is left to run out."""
        self._released.set()
        try:
            if self._renewing.is_alive():
                self._renewing.join()
            with hurried(), suppress(StorageError):
                self._drop()
        finally:
            _own_tokens.discard(self.holder["token"])


@contextmanager
def leased(
    store: Folder, names: Collection[str], waiting: Callable[[Seen], None] = lambda other: None
) -> Iterator[dict[str, Ticket]]:
    """`waiting` is called about once a second while another holds a name. It may raise to give up."""
    lease = Lease(Watch(store), names)
    try:
        while other := lease.take():
            waiting(other)
            time.sleep(lease.watch.pause)
        yield dict(lease.tickets)
    finally:
        lease.release()


def _term() -> float:
    return max(0.1, seconds_from(TERM, _TERM_SECONDS))


def _generations(folder: Folder) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for match in filter(None, map(_FILE.fullmatch, folder.files())):
        found.setdefault(match[1], []).append(int(match[2]))
    return found


def _read(folder: Folder, file: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(folder.read(file, 0)))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}
