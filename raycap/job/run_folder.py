"""Keeps a run folder's submissions those of the one job that last finished there."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO, StringIO
from typing import Any
from uuid import uuid4

from raycap.corpus.tables.labels import TASKS
from raycap.errors import InputError
from raycap.files import Place, is_local
from raycap.storage_retries import StorageError, hurried
from raycap.store.folder import Folder
from raycap.store.leases import LEASES, Watch, leased
from raycap.store.results import fingerprint

PREVIOUS = "previous"
"""Where the submissions go that a later command has outdated."""
PREDICTIONS = "predictions.parquet"
PREDICTED = "predicted.json"
"""What `predict` leaves in place of run.json."""
_WRITING = "writing-"


@contextmanager
def writing_to(place: Place, job: Any, read_only: bool = False) -> Iterator[None]:
    """Goes around a command. Others may work in the folder meanwhile only on the same `job`."""
    if read_only:
        yield
        return
    is_new = is_local((out := Folder(place)).fs) and not os.path.exists(out.path)
    _make(out)
    own = f"{_WRITING}{fingerprint(job)}-"
    try:
        with leased(out, [own + uuid4().hex]):
            _refuse_others(out, own)
            try:
                yield
            except BaseException:
                with hurried(), suppress(StorageError):
                    set_submissions_aside(out)
                raise
    finally:
        (out / LEASES).prune()
        if is_new:
            with suppress(OSError):
                os.rmdir(out.path)  # If the command was refused before it wrote anything.


def _make(out: Folder) -> None:
    out.require_no_file()
    try:
        if is_local(out.fs):
            os.makedirs(out.path, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {out.address}: {error.strerror}.") from error


def _refuse_others(out: Folder, own: str) -> None:
    watch = Watch(out)
    others = [name for name in watch.look() if name.startswith(_WRITING) and not name.startswith(own)]
    for name, seen in watch.settle(others).items() if others else ():
        if not seen.is_over:
            raise InputError(
                f"Another job ({seen}) is writing to {out.address}. Wait for it, or choose another --out. "
                "Two runs can share their results through --store."
            )
        watch.folder.unlink(f"{name}.{seen.generation}.json")


def set_submissions_aside(out: Folder, tasks: tuple[str, ...] = TASKS) -> None:
    names = [f"{task}/submission.{ending}" for task in tasks for ending in ("csv", "zip")]
    for name in names + [PREDICTIONS, PREDICTED] * (tasks == TASKS):
        with suppress(FileNotFoundError):
            out.write(f"{PREVIOUS}/{name}", out.read(name, 0))
            out.unlink(name)


def forget_removed_images(out: Folder) -> None:
    """Removes what was set aside, where it tells of an image that the folder's predictions no longer have."""
    for name in (PREDICTIONS, *(f"{task}/submission.csv" for task in TASKS)):
        with suppress(FileNotFoundError, ValueError, csv.Error):
            if _ids(out / PREVIOUS, name) - _ids(out, PREDICTIONS):
                (out / PREVIOUS).unlink(name.replace(".csv", ".zip"))
                (out / PREVIOUS).unlink(name)


def _ids(folder: Folder, name: str) -> set[str]:
    from pyarrow import parquet

    content = folder.read(name, 0)
    if name == PREDICTIONS:
        return set(parquet.ParquetFile(BytesIO(content)).read(["ID"])["ID"].to_pylist())
    return {row[0] for row in list(csv.reader(StringIO(content.decode(), newline="")))[1:] if row}
