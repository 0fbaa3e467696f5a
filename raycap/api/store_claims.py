"""Works out which runs use a store, and which of its results each of them needs."""

import os
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from raycap.errors import InputError, RaycapError
from raycap.job.run_record import RUN, read_run
from raycap.job.workspace import STORE, store_of
from raycap.store.folder import Folder, Garbled
from raycap.store.leases import Seen
from raycap.store.usage import JOB_LEASE, OWNER, RUNS, Notes

_NOTE = re.compile(r"[0-9a-f]{20}(\.[0-9a-f]{20})?\.json")

State = Literal["running", "interrupted", "finished", "out of reach", "gone"]


@dataclass
class User:
    notes: Notes
    finished: set[str] = field(default_factory=set)
    """What its last finished command needs."""
    pending: set[str] = field(default_factory=set)
    """What its unfinished commands need."""
    files: list[str] = field(default_factory=list)
    state: State = "finished"

    @property
    def run(self) -> str:
        return self.notes.store.parent.address if self.notes.run == OWNER else self.notes.run

    def needs(self, unfinished: bool) -> set[str]:
        """With `unfinished`, an interrupted command counts for nothing."""
        return self.finished | (set() if unfinished and self.state != "running" else self.pending)


def users_of(store: Folder, leases: Mapping[str, Seen]) -> list[User]:
    owner = Notes(store, OWNER, None)
    users = {owner.key: User(owner)} if store.name == STORE else {}
    folder = store / RUNS
    for name in sorted(filter(_NOTE.fullmatch, folder.files())):
        try:
            note = folder.read_record(name)
        except FileNotFoundError:
            continue
        except Garbled as error:
            error.add_note("It says what a run needs. Run that job again, or delete the file.")
            raise
        notes = Notes(store, note["run"], note["host"])
        user = users.setdefault(notes.key, User(notes))
        (user.finished if name.count(".") == 1 else user.pending).update(note["results"])
        user.files.append(name)
    live = [name for name, seen in leases.items() if not seen.is_over]
    for key, user in users.items():
        _read_run(user)
        if any(name.startswith(JOB_LEASE + key) for name in live):
            user.state = "running"
        elif user.pending:
            user.state = "interrupted"
    return [user for user in users.values() if user.files or user.finished]


def _read_run(user: User) -> None:
    """A run's own run.json has the last word. A run that cannot be seen from here keeps what it noted.

    That is one on another machine, or one whose parent folder is missing too, as when a disk is not mounted.
    """
    notes = user.notes
    try:
        run = Folder(user.run)
        record = read_run(run) if run.exists(RUN) else None
    except RaycapError:
        if notes.run == OWNER:
            raise
        user.state = "out of reach"
        return
    named = set(_results(record["steps"].values())) if record else set()
    if record and store_of(run, record["job"]).address == notes.store.address:
        user.finished |= named
    elif notes.host and (notes.host != socket.gethostname() or not os.path.isdir(run.parent.path)):
        user.state = "out of reach"
    elif record and record["job"].get("store") and named and named <= user.finished:
        pass  # It knows this store by another address, as through a link.
    elif record or notes.run != OWNER:
        user.state, user.finished = "gone", set()


def _results(steps: Iterable[Mapping[str, Any]]) -> Iterable[str]:
    return (name for step in steps for name in (step["fit"], *step["rows"].values()) if name)


def forget(users: list[User], run: str) -> list[User]:
    """The users whose claim `--forget RUN` drops."""
    if not (named := [user for user in users if user.run in (run, Folder(run).address)]):
        raise InputError(f"No run {run} uses this store.")
    for user in named:
        if user.state == "running" or user.notes.run == OWNER:
            raise InputError(f"{run} is running, or its folder holds the store, so it cannot be forgotten.")
    return named
