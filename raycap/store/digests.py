"""Digests of the content of many files, remembered so that a rerun reads none of them."""

import hashlib
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import content_of, in_stored_order, read_listed
from raycap.corpus.image_tables.spans import Span
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.layouts.parquet_images import forget_groups
from raycap.store.folder import Folder, Garbled
from raycap.store.results import fingerprint

DIGESTS = "digests"
_CHUNK = 4096
_SMALL = 2**23
_one_large_member = Lock()


class Digests:
    """A digest depends on names and content alone, so a corpus or model may be copied or moved."""

    def __init__(self, store: Folder, remember: bool = True) -> None:
        self.folder, self.remember = store / DIGESTS, remember
        self.known: dict[str, str] = {}

    def of(self, fs: Any, files: Mapping[str, ImageFile | None]) -> str:
        places = ((name, file if not file or file.inside else file[:3]) for name, file in files.items())
        listing = f"{fingerprint(sorted(places))}.json"
        if listing in self.known:
            return self.known[listing]
        with suppress(FileNotFoundError, Garbled, KeyError):
            return self.known.setdefault(listing, str(self.folder.read_record(listing)["digest"]))
        digest = _digest(fs, files)
        if self.remember:
            self.folder.write_record(listing, {"digest": digest})
        return self.known.setdefault(listing, digest)


def _digest(fs: Any, files: Mapping[str, ImageFile | None]) -> str:
    due, whole = deque(sorted(files)), hashlib.sha256()
    order, ready = in_stored_order(files, due), dict[str, str]()
    with ThreadPoolExecutor(16) as pool:
        for start in range(0, len(order), _CHUNK):
            chunk = order[start : start + _CHUNK]
            ready.update(zip(chunk, pool.map(partial(file_digest, fs), map(files.get, chunk)), strict=True))
            while due and due[0] in ready:
                name = due.popleft()
                whole.update(f"{name}\0{ready.pop(name)}\0".encode())
    forget_groups()
    return whole.hexdigest()


def digest_in_listing(file: ImageFile) -> str:
    """The copy of a table from memory has its images' digests, so the driver need not read them."""
    return file.inside.digest if isinstance(file.inside, Span) else ""


def file_digest(fs: Any, file: ImageFile | None) -> str:
    """Empty for a file that cannot be read."""
    if file is None:
        return ""
    if digest := digest_in_listing(file):
        return digest

    def streamed() -> str:
        with fs.open(file.path, "rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()

    try:
        if file.size > _SMALL and file.inside:
            with _one_large_member:
                return hashlib.sha256(content_of(fs, file)).hexdigest()
        if file.size > _SMALL:
            return read_listed(fs, file, streamed)
        return hashlib.sha256(content_of(fs, file)).hexdigest()
    except Unreadable:
        return ""
