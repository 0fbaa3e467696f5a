"""Works out which runs use a store, and which of its results each of them needs."""

import json
import os
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from raycap.errors import InputError, RaycapError
from raycap.job.run_record import RUN, read_run
from raycap.job.workspace import STORE, store_of
from raycap.store.folder import Folder, Garbled
from raycap.store.leases import Seen
from raycap.store.results import Result
from raycap.store.usage import IMAGES, JOB_LEASE, OWNER, RUNS, Notes

RESULT = re.compile(r"(?:[a-z0-9_]+-(?:fit|rows)|sweep)-[0-9a-f]{20}")
_NOTE = re.compile(r"[0-9a-f]{20}(\.[0-9a-f]{20})?\.json")

State = Literal["running", "interrupted", "finished", "out of reach", "gone"]


@dataclass
class User:
    notes: Notes
    finished: set[str] = field(default_factory=set)
    """What its last finished command needs."""
    pending: set[str] = field(default_factory=set)
    """What its unfinished commands need."""
    noted: set[str] = field(default_factory=set)
    """What its last finished command noted, even if it is gone."""
    files: list[str] = field(default_factory=list)
    state: State = "finished"

    @property
    def run(self) -> str:
        return self.notes.store.parent.address if self.notes.run == OWNER else self.notes.run

    def needs(self, unfinished: bool) -> set[str]:
        """With `unfinished`, an interrupted command counts for nothing."""
        return self.finished | (set() if unfinished and self.state != "running" else self.pending)


def users_of(store: Folder, leases: Mapping[str, Seen], run: Folder | None = None) -> list[User]:
    """`run` is one that may have been moved or copied, and so have left no note."""
    known = [Notes(store, OWNER, None)] * (store.name == STORE) + ([Notes.of(store, run)] if run else [])
    users = {notes.key: User(notes) for notes in known}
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
        user.noted = set(user.finished)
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
        user.state, user.finished = "gone", _for_predicting(notes.store, user.finished)


def _for_predicting(store: Folder, names: set[str]) -> set[str]:
    """A run that is gone may only have moved. It keeps its fits, and the rows that they look things up in."""
    records = {name: Result(f"{store.address}/{name}").record() for name in names if "-fit-" in name}
    if not (fits := {name: each["facts"] for name, each in records.items() if each}):
        return set()
    return {*fits, *RESULT.findall(json.dumps(fits)), *(name for name in names if name.startswith(IMAGES))}


def note_new_place(store: Folder, run: Folder) -> None:
    """A run that was moved or copied notes what it needs. One that was moved takes its old note along."""
    notes = Notes.of(store, run)
    if notes.run == OWNER or not run.exists(RUN) or notes.finished():
        return
    with suppress(RaycapError):
        users = users_of(store, {}, run)
        needs = {name for user in users if user.notes == notes for name in user.finished}
        former = [user for user in users if user.state == "gone" and needs and needs <= user.noted]
        notes.record(needs.union(*(user.noted for user in former[:1])))
        for name in (name for user in former[:1] for name in user.files):
            (store / RUNS).unlink(name)


def _results(steps: Iterable[Mapping[str, Any]]) -> Iterable[str]:
    return (name for step in steps for name in (step["fit"], *step["rows"].values()) if name)


def forget(users: list[User], run: str) -> list[User]:
    """The users whose claim `--forget RUN` drops."""
    if not (named := [user for user in users if user.run in (run, Folder(run).address)]):
        raise InputError(f"No run {run} uses this store, and it has no result of that name.")
    for user in named:
        if user.state == "running" or user.notes.run == OWNER:
            raise InputError(f"{run} is running, or its folder holds the store, so it cannot be forgotten.")
    return named
