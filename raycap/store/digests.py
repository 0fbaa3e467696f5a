"""Digests of the content of many files, remembered so that a rerun reads none of them."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from raycap.corpus.corpus import ImageFile
from raycap.store.folder import Folder
from raycap.store.results import fingerprint

_CHUNK = 4096


class Digests:
    """A digest depends on names and content alone, so a corpus or model may be copied or moved."""

    def __init__(self, store: Folder, remember: bool = True) -> None:
        self.folder, self.remember = store / "digests", remember
        self.known: dict[str, str] = {}

    def of(self, fs: Any, files: Mapping[str, ImageFile | None]) -> str:
        listing = f"{fingerprint(sorted(files.items()))}.json"
        if listing in self.known:
            return self.known[listing]
        if self.folder.exists(listing):
            digest = str(self.folder.read_record(listing)["digest"])
        else:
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
    try:
        with fs.open(file.path, "rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        return ""
