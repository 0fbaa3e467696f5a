"""The index of stored embeddings. A large one is built once, kept beside them, and mapped from there."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import faiss
import numpy as np

from raycap.progress import Progress
from raycap.retrieval.cells import index_of
from raycap.retrieval.index import units_of
from raycap.searching.embedded_run import rows_in, shards_of
from raycap.storage_retries import StorageError, hurried
from raycap.store.folder import Folder, Garbled
from raycap.store.results import Result

INDEX, ABOUT = "search.faiss", "search.json"
_ROWS_AT_ONCE = 8192


def index_for(result: Result, progress: Progress) -> tuple[Any, list[str]]:
    """The index, and the ID of each of its vectors. A vector that is zero or not finite is left out."""
    # Past the result's own checks, which are for the files that its record lists.
    folder = Folder(result.address)
    if stored := _stored(folder):
        return stored
    shards, ids = shards_of(result), list[str]()
    count = sum(len(rows.ids) for rows in rows_in(shards))
    width = next(rows_in(shards)).values.shape[1]

    def units(on_rows: Callable[[int], None]) -> Iterator[np.ndarray]:
        ids.clear()
        waiting: list[np.ndarray] = []
        for rows in rows_in(shards):
            vectors, usable = units_of(rows.values)
            ids.extend(key for key, is_usable in zip(rows.ids, usable, strict=True) if is_usable)
            waiting.append(vectors[usable])
            if sum(map(len, waiting)) >= _ROWS_AT_ONCE:
                yield np.concatenate(waiting)
                waiting.clear()
                on_rows(len(ids))
        yield from waiting

    with progress.meter("Indexing", count) as meter:
        index = index_of(lambda: units(meter.update), count, width, "SQfp16")
    if isinstance(index, faiss.IndexIVF):
        _keep(folder, index, ids, progress)
    return _stored(folder) or (index, ids)


def _stored(folder: Folder) -> tuple[Any, list[str]] | None:
    with suppress(FileNotFoundError, Garbled):
        about = folder.read_record(ABOUT)
        with folder.local_file(INDEX) as file:
            if file.stat().st_size == about["bytes"]:
                return faiss.read_index(str(file), faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY), about["ids"]
    return None


def _keep(folder: Folder, index: Any, ids: list[str], progress: Progress) -> None:
    try:
        with hurried():
            with folder.writing(INDEX, b"") as file:
                faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))
                size = file.tell()
            folder.write_record(ABOUT, {"bytes": size, "ids": ids}, indent=None)
    # FAISS reports a failed write as a RuntimeError.
    except (OSError, RuntimeError, StorageError):
        progress.say(f"Note: the index cannot be saved in {folder.address}, so each search builds it again.")
