"""Lists what a store holds, checks it, and frees what no run uses."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raycap.api.store_claims import RESULT, User, forget, note_new_place, users_of
from raycap.api.store_freeing import Freeing, if_idle
from raycap.errors import InputError
from raycap.files import Place, is_local
from raycap.job.run_folder import forget_removed_images
from raycap.job.run_record import RUN, read_run
from raycap.job.workspace import STORE, store_of
from raycap.steps.core.corrections import LOST_ROWS, VERDICTS, condemn, verdict_on
from raycap.steps.core.training_data import OF_IMAGES, TEXTS
from raycap.steps.refiners.chat_backend import REPLIES
from raycap.storage_retries import hurried
from raycap.store.digests import DIGESTS
from raycap.store.folder import Folder
from raycap.store.leases import LEASES, Seen, Watch
from raycap.store.lost_rows import short_shards
from raycap.store.results import Result
from raycap.store.usage import OWNER, RUNS
from raycap.training.settings import CHECKPOINT, WEIGHTS

_CACHES = (DIGESTS, REPLIES, VERDICTS)


def manage_store(
    place: Place,
    *,
    free: bool = False,
    unfinished: bool = False,
    models: bool = False,
    forget_runs: Sequence[str] = (),
    verify: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Return what `raycap store --json` prints. `place` is a store, or a run that uses one.

    `free` removes the results that no run uses, and with `unfinished`, those of interrupted runs too.
    In a shared store, trained models go only with `models`, or if `forget_runs` names them or their run.
    `verify` reads every file, and sets the damaged ones aside for their job's next run to compute.
    """
    if (unfinished or models or forget_runs) and not free:
        raise InputError("--unfinished, --models and --forget say what --free may remove. Add --free.")
    store, run = _store_at(place)
    if run and free and not dry_run:
        with hurried():
            note_new_place(store, run)
    # The order matters: a job notes a result before it makes it, so whatever is listed has its note by then.
    names, noted = store.names(), (store / RUNS).files()
    watch = Watch(store)
    leases = dict(watch.settle() if unfinished else watch.look())
    users = users_of(store, leases, run)
    results = [Result(f"{store.address}/{name}") for name in sorted(names) if _is_result(store, name)]
    named = {result.name for result in results}.intersection(map(str, forget_runs))
    forgotten = [user for each in forget_runs if each not in named for user in forget(users, each)]
    kept = [user for user in users if user not in forgotten]
    # A store from before runs left notes, whose run never finished.
    orphaned = not users and RUNS not in names
    is_shared = store.name != STORE or any(user.notes.run != OWNER for user in users)
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda result: _describe(result, kept, leases, orphaned, is_shared), results))
    held = [(result, row) for result, row in zip(results, rows, strict=True) if row["files"]]
    for row in rows:
        if row["name"] in named and row["runs"]:
            raise InputError(f"{row['runs'][0]} uses {row['name']}. To remove it, --forget that run.")
    named.update(*(user.needs(False) for user in forgotten))

    def is_spare(row: Mapping[str, Any]) -> bool:
        if row["state"] == "in progress" or (orphaned and not unfinished):
            return False
        is_checkpoint = unfinished and row["state"] == "unfinished" and not orphaned
        # A store that only its own run has used moves and is copied with it, so no unknown run needs it.
        return not (row["model"] and is_shared) or models or row["name"] in named or is_checkpoint

    freeing, freed = Freeing(store, watch, users, forgotten, unfinished, noted), set[str]()
    if free:
        spare = [result for result, row in held if is_spare(row)]
        freed = freeing.would_free(spare) if dry_run else freeing.free(spare)
    if free and not dry_run:
        if unfinished or not orphaned:
            freeing.forget_images([result for result, _ in held if result.name not in freed])
        freeing.tidy(users)
        if run or store.name == STORE:
            forget_removed_images(run or store.parent)
    for result, row in held:
        row["freed"] = result.name in freed
        if verify and not row["freed"] and row["state"] != "in progress":
            row["damaged"] = _verify(result, bool(row["runs"]), watch, dry_run)
    return {
        "store": store.address,
        "dry_run": dry_run,
        "runs": [{"run": user.run, "state": user.state} for user in users],
        "results": [row for _, row in held],
        "caches": {name: _size(store / name) for name in _CACHES if name in names},
        "others": sorted(names - {*_CACHES, LEASES, RUNS} - {result.name for result in results}),
        "bytes": sum(row["bytes"] for _, row in held),
        "freed_bytes": sum(row["bytes"] for _, row in held if row["freed"]),
        "copied_bytes": freeing.copied_bytes,
        "postponed": freeing.is_postponed,
        "failures": freeing.failures,
    }


def _store_at(place: Place) -> tuple[Folder, Folder | None]:
    """With the run that lies there, if one does."""
    folder, run = Folder(place), None
    names = folder.names()
    if RUN in names:
        folder, run = store_of(folder, read_run(folder)["job"]), folder
    elif STORE in names and not any(map(RESULT.fullmatch, names)):
        folder = folder / STORE
    if not any(name == DIGESTS or RESULT.fullmatch(name) for name in folder.names()):
        raise InputError(
            f"{folder.address} is not a store of raycap's, nor the folder of a run that has one."
        )
    return folder, run


def _is_result(store: Folder, name: str) -> bool:
    return bool(RESULT.fullmatch(name)) and not (
        is_local(store.fs) and os.path.islink(f"{store.path}/{name}")
    )


def _size(folder: Folder) -> int:
    return sum(entry.size for entry in folder.files().values())


def _describe(
    result: Result, users: list[User], leases: Mapping[str, Seen], orphaned: bool, is_shared: bool
) -> dict[str, Any]:
    kind, files, record = result.name.rpartition("-")[0], result.own_files(), result.record()
    state = "damaged" if record and "damaged" in record else "stored"
    if orphaned or not (record or kind == "sweep"):
        state = "unfinished"
    if result.name in leases and not leases[result.name].is_over:
        state = "in progress"
    has_weights = any(name in (WEIGHTS, CHECKPOINT) or name.startswith("model/") for name in files)
    return {
        "name": result.name,
        "kind": kind,
        "state": state,
        "files": len(files),
        "bytes": sum(entry.size for entry in files.values()),
        "runs": sorted({user.run for user in users if result.name in user.needs(False)}),
        "model": kind.endswith("-fit") and (has_weights or (is_shared and _is_of_no_image(record))),
        "freed": False,
        "damaged": [],
    }


def _is_of_no_image(record: Mapping[str, Any] | None) -> bool:
    """Such as a threshold, or the weights of a user's own step. A copy of a run needs it to predict."""
    if record is None or "caption" in record["facts"]:
        return False
    return not any(name in (*OF_IMAGES, TEXTS) for name in record.get("files", ()))


def _is_replaced(result: Result) -> bool:
    """Whether it, or rows that it was computed from, were found to lack images."""
    inputs = (result.record() or {}).get("identity", {}).get("rows", {}).values()
    earlier = (Result(f"{result.parent.address}/{name}") for group in inputs for name in group)
    return bool(verdict_on(result, LOST_ROWS)) or any(map(_is_replaced, earlier))


def _verify(result: Result, is_used: bool, watch: Watch, dry_run: bool) -> list[str]:
    if not is_used and _is_replaced(result):
        return []
    # An interrupted join may point to results that were freed since. Resuming it replaces those pointers.
    damaged, short = result.damaged(borrowed=result.record() is not None), short_shards(result)
    if (damaged or short) and not dry_run:
        with if_idle(result.name, watch) as idle:
            if idle and short:
                condemn(result, LOST_ROWS)
            if idle and (damaged := sorted({*result.damaged(damaged), *short})):
                result.reopen(damaged)
    return sorted({*damaged, *short})
