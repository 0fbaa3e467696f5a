"""Digests of the content of many files, remembered so that a rerun reads none of them."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from raycap.corpus.corpus import ImageFile, content_of, read_listed
from raycap.corpus.images import Unreadable
from raycap.store.folder import Folder, Garbled
from raycap.store.results import fingerprint

DIGESTS = "digests"
_CHUNK = 4096
_SMALL = 2**23


class Digests:
    """A digest depends on names and content alone, so a corpus or model may be copied or moved."""

    def __init__(self, store: Folder, remember: bool = True) -> None:
        self.folder, self.remember = store / DIGESTS, remember
        self.known: dict[str, str] = {}

    def of(self, fs: Any, files: Mapping[str, ImageFile | None]) -> str:
        listing = f"{fingerprint(sorted(files.items()))}.json"
        if listing in self.known:
            return self.known[listing]
        with suppress(FileNotFoundError, Garbled, KeyError):
            return self.known.setdefault(listing, str(self.folder.read_record(listing)["digest"]))
        digest = _digest(fs, files)
        if self.remember:
            self.folder.write_record(listing, {"digest": digest})
        return self.known.setdefault(listing, digest)


def _digest(fs: Any, files: Mapping[str, ImageFile | None]) -> str:
    names, whole = sorted(files), hashlib.sha256()
    with ThreadPoolExecutor(16) as pool:
        for start in range(0, len(names), _CHUNK):
            chunk = names[start : start + _CHUNK]
            for name, digest in zip(chunk, pool.map(partial(_file, fs), map(files.get, chunk)), strict=True):
                whole.update(f"{name}\0{digest}\0".encode())
    return whole.hexdigest()


def _file(fs: Any, file: ImageFile | None) -> str:
    if file is None:
        return ""

    def streamed() -> str:
        with fs.open(file.path, "rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()

    try:
        if file.size > _SMALL:
            return read_listed(fs, file, streamed)
        return hashlib.sha256(content_of(fs, file)).hexdigest()
    except Unreadable:
        return ""
