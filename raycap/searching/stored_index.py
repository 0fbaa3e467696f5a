"""The index of stored embeddings. A large one is built once, and kept beside them."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

import faiss
import numpy as np

from raycap.errors import InputError
from raycap.pieces import pieces_of
from raycap.progress import Progress
from raycap.retrieval.index import on_gpus, units_of
from raycap.searching.embedded_run import shards_of
from raycap.searching.scanning import Scan, coder_for
from raycap.storage_retries import StorageError
from raycap.store.folder import Folder, Garbled
from raycap.store.results import Result
from raycap.store.shards import Rows, Shard, read_all

CODES, VECTORS, ABOUT = "search.faiss", "search.fp16", "search.json"
EXACT_UP_TO, EXACT_ON_A_GPU_UP_TO = 20_000, 2_000_000
_ROWS_AT_ONCE = 4096


def index_for(result: Result, progress: Progress) -> tuple[Any, list[str]]:
    """The index, and the ID of each of its vectors. A vector that is zero or not finite is left out."""
    # Past the result's own checks, which are for the files that its record lists.
    folder, has_gpu = Folder(result.address), bool(faiss.get_num_gpus())
    if not has_gpu and (stored := _opened(folder)):
        return stored
    shards = shards_of(result)
    count = sum(len(shard.ids()) for shard in shards)
    if count <= (EXACT_ON_A_GPU_UP_TO if has_gpu else EXACT_UP_TO):
        return _exact(shards, count, progress)
    with suppress(OSError, StorageError):
        return _opened(folder) or _built(folder, shards, count, progress)
    progress.say(f"Note: the index cannot be saved in {folder.address}, so each search builds it again.")
    with TemporaryDirectory() as scratch:
        return _built(Folder(scratch), shards, count, progress)


def _units(shards: list[Shard], count: int, progress: Progress) -> Iterator[Rows]:
    done, found = 0, False
    with progress.meter("Indexing", count) as meter:
        for part in pieces_of(len(shards), max(1, _ROWS_AT_ONCE * len(shards) // count)):
            if (rows := read_all(shards[part.start : part.stop])).ids:
                vectors, usable = units_of(rows.values)
                if usable.any():
                    found = True
                    yield Rows([rows.ids[row] for row in np.flatnonzero(usable)], vectors[usable])
            meter.update(done := done + len(rows.ids))
    if not found:
        raise InputError("The run's embeddings are all zero or not finite. Embed with another model.")


def _exact(shards: list[Shard], count: int, progress: Progress) -> tuple[Any, list[str]]:
    index, ids = None, list[str]()
    for rows in _units(shards, count, progress):
        index = index or on_gpus(faiss.IndexFlatIP(rows.values.shape[1]))
        index.add(rows.values)
        ids += rows.ids
    return index, ids


def _built(folder: Folder, shards: list[Shard], count: int, progress: Progress) -> tuple[Scan, list[str]]:
    sample = _units(shards[:: max(1, count // _ROWS_AT_ONCE)], count, Progress(False))
    codes, ids = coder_for(np.concatenate([rows.values for rows in sample])), list[str]()
    with folder.writing(VECTORS, b"") as file:
        for rows in _units(shards, count, progress):
            codes.add(rows.values)
            file.write(rows.values.astype(np.float16).tobytes())
            ids += rows.ids
    folder.write(CODES, content := faiss.serialize_index(codes).tobytes())
    folder.write_record(ABOUT, {"crc32": zlib.crc32(content), "ids": ids}, indent=None)
    return Scan(codes, _mapped(folder).reshape(len(ids), codes.d)), ids


def _opened(folder: Folder) -> tuple[Scan, list[str]] | None:
    """None if a file is missing, or does not fit the others."""
    with suppress(FileNotFoundError, Garbled, KeyError, ValueError):
        about, content = folder.read_record(ABOUT), folder.read(CODES)
        if zlib.crc32(content) == about["crc32"]:
            codes = faiss.deserialize_index(np.frombuffer(content, np.uint8))
            return Scan(codes, _mapped(folder).reshape(len(about["ids"]), codes.d)), about["ids"]
    return None


def _mapped(folder: Folder) -> np.ndarray:
    """The mapping outlasts a temporary copy's name."""
    with folder.local_file(VECTORS) as file:
        return np.memmap(file, np.float16, "r")
