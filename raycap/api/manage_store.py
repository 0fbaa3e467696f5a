"""Lists what a store holds, checks it, and frees what no run uses."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from raycap.api.store_claims import User, forget, users_of
from raycap.errors import InputError
from raycap.files import Place, is_local
from raycap.job.run_record import RUN, read_run
from raycap.job.workspace import STORE, store_of
from raycap.steps.core.corrections import VERDICTS
from raycap.steps.refiners.chat_backend import REPLIES
from raycap.storage_retries import StorageError, hurried
from raycap.store.digests import DIGESTS
from raycap.store.folder import Folder
from raycap.store.leases import LEASES, Lease, Seen, Watch
from raycap.store.results import RECORD, Result
from raycap.store.usage import JOB_LEASE, RUNS

_RESULT = re.compile(r"([a-z0-9_]+-(?:fit|rows)|sweep)-[0-9a-f]{20}")
_CACHES = (DIGESTS, REPLIES, VERDICTS)


def manage_store(
    place: Place,
    *,
    free: bool = False,
    unfinished: bool = False,
    forget_runs: Sequence[str] = (),
    verify: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Return what `raycap store --json` prints. `place` is a store, or a run that uses one.

    `free` removes the results that no run uses, and with `unfinished`, those of interrupted runs too.
    `verify` reads every file, and sets the damaged ones aside for their job's next run to compute.
    """
    if (unfinished or forget_runs) and not free:
        raise InputError("--unfinished and --forget say what --free may remove. Add --free.")
    store = _store_at(place)
    # The order matters: a job notes a result before it makes it, so whatever is listed has its note by then.
    names, noted = store.names(), (store / RUNS).files()
    watch = Watch(store)
    leases = dict(watch.settle() if unfinished else watch.look())
    users = users_of(store, leases)
    forgotten = [user for run in forget_runs for user in forget(users, run)]
    results = [Result(f"{store.address}/{name}") for name in sorted(names) if _is_result(store, name)]
    kept = [user for user in users if user not in forgotten]
    # A store from before runs left notes, whose run never finished.
    orphaned = not users and RUNS not in names
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda result: _describe(result, kept, leases, orphaned), results))
    held = [(result, row) for result, row in zip(results, rows, strict=True) if row["files"]]

    needed = (
        _with_lenders(store, {name for user in kept for name in user.needs(unfinished)}) if free else set()
    )

    def is_needed(name: str) -> bool:
        """Asks again whenever a job has left a note since."""
        nonlocal noted
        if noted != (noted := (store / RUNS).files()):
            for user in users_of(store, watch.look()):
                if user.state == "running" or all(user.notes.key != each.notes.key for each in forgotten):
                    needed.update(_with_lenders(store, user.needs(unfinished)))
        return name in needed

    spare = ("stored", "damaged", "unfinished") if unfinished else ("stored", "damaged")
    for result, row in held:
        if free and row["state"] in spare and result.name not in needed:
            row["freed"] = dry_run or _free(result, watch, is_needed)
        if verify and not row["freed"] and row["state"] != "in progress":
            row["damaged"] = _verify(result, watch, dry_run)
    if free and not dry_run:
        _tidy(store, watch, users, forgotten, unfinished)
    return {
        "store": store.address,
        "dry_run": dry_run,
        "runs": [{"run": user.run, "state": user.state} for user in users],
        "results": [row for _, row in held],
        "caches": {name: _size(store / name) for name in _CACHES if name in names},
        "others": sorted(names - {*_CACHES, LEASES, RUNS} - {result.name for result in results}),
        "bytes": sum(row["bytes"] for _, row in held),
        "freed_bytes": sum(row["bytes"] for _, row in held if row["freed"]),
    }


def _with_lenders(store: Folder, names: set[str]) -> set[str]:
    """A result that was put together after images were added has its rows in earlier ones."""
    return names.union(*(Result(f"{store.address}/{name}").lenders for name in names))


def _store_at(place: Place) -> Folder:
    folder = Folder(place)
    names = folder.names()
    if RUN in names:
        folder = store_of(folder, read_run(folder)["job"])
    elif STORE in names and not any(map(_RESULT.fullmatch, names)):
        folder = folder / STORE
    if not any(name == DIGESTS or _RESULT.fullmatch(name) for name in folder.names()):
        raise InputError(
            f"{folder.address} is not a store of raycap's, nor the folder of a run that has one."
        )
    return folder


def _is_result(store: Folder, name: str) -> bool:
    return bool(_RESULT.fullmatch(name)) and not (
        is_local(store.fs) and os.path.islink(f"{store.path}/{name}")
    )


def _size(folder: Folder) -> int:
    return sum(entry.size for entry in folder.files().values())


def _describe(
    result: Result, users: list[User], leases: Mapping[str, Seen], orphaned: bool
) -> dict[str, Any]:
    kind, files, record = result.name.rpartition("-")[0], result.own_files(), result.record()
    state = "damaged" if record and "damaged" in record else "stored"
    if orphaned or not (record or kind == "sweep"):
        state = "unfinished"
    if result.name in leases and not leases[result.name].is_over:
        state = "in progress"
    return {
        "name": result.name,
        "kind": kind,
        "state": state,
        "files": len(files),
        "bytes": sum(entry.size for entry in files.values()),
        "runs": sorted({user.run for user in users if result.name in user.needs(False)}),
        "freed": False,
        "damaged": [],
    }


@contextmanager
def _if_idle(name: str, watch: Watch) -> Iterator[bool]:
    """Holds a lease, unless a job does. A store that is too full for a lease must still be freed."""
    own = Watch(watch.folder.parent)
    own.seen = dict(watch.seen)
    lease = Lease(own, [name])
    try:
        try:
            with hurried():
                idle = lease.take() is None
        except StorageError:
            idle = all(seen.is_over for seen in own.look([name]).values())
        yield idle
    finally:
        lease.release()


def _free(result: Result, watch: Watch, is_needed: Callable[[str], bool]) -> bool:
    with _if_idle(result.name, watch) as idle:
        if not idle or is_needed(result.name):
            return False
        # The record goes first, so that half a result never passes for a whole one.
        for name in (RECORD, *result.own_files()):
            result.unlink(name)
        result.prune()
    return True


def _verify(result: Result, watch: Watch, dry_run: bool) -> list[str]:
    if (damaged := result.damaged()) and not dry_run:
        with _if_idle(result.name, watch) as idle:
            if idle and (damaged := result.damaged(damaged)):
                result.reopen(damaged)
    return damaged


def _tidy(store: Folder, watch: Watch, users: list[User], forgotten: list[User], unfinished: bool) -> None:
    """Remove the notes and leases that no longer stand for anything."""
    now = {user.notes.key: user.state for user in users_of(store, watch.look())}
    for user in users:
        state = now.get(user.notes.key)
        for name in user.files if state != "running" else ():
            if user in forgotten or state == "gone" or (unfinished and name.count(".") > 1):
                (store / RUNS).unlink(name)
    for name, seen in watch.seen.items():
        if name.startswith(JOB_LEASE) and seen.is_over:
            watch.folder.unlink(f"{name}.{seen.generation}.json")
