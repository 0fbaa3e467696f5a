"""Lists every file below a folder, through links too, but for hidden ones and what macOS adds to archives."""

import os
import re
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from raycap.corpus.columnar.arrays import TextBuilder, batches, numbers
from raycap.corpus.columnar.file_table import FileRows, FileTable, ImageFile, escaped
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import DANGLING
from raycap.corpus.layouts.status import Status
from raycap.corpus.stamps import local_stamp, stamped
from raycap.files import find, is_local, name_of
from raycap.storage_retries import patiently

STRAY = re.compile(r"(?:^|/)(?:\.|~\$|__MACOSX(?:/|$))")

_Entry = tuple[str, int, str]


def list_files(fs: Any, folder: str) -> Iterator[ImageFile]:
    """In the order of their paths."""
    return iter(sorted(listed(fs, "", folder, Status()).values()))


def listed(fs: Any, prefix: str, name: str, status: Status) -> FileTable:
    """What is at `prefix + name`, a folder or one file, by the paths without the prefix."""
    shown = name_of(fs, prefix + name)

    def walk() -> FileTable:
        paths, stamps, sizes = TextBuilder(), TextBuilder(), array("q")
        status.doing = f"Listing {shown}"
        for batch in batches(_on_disk(fs, prefix, name) if is_local(fs) else _on_server(fs, prefix, name)):
            names, lengths, marks = zip(*batch, strict=True)
            paths.extend(list(map(escaped, names)))
            sizes.extend(lengths)
            stamps.extend(marks)
            status.doing = f"Listing {shown}: {len(sizes):,} files"
        columns = {"path": paths.finish(), "size": numbers(np.array(sizes)), "stamp": stamps.finish()}
        return FileTable(Texts(columns["path"]), FileRows(prefix, columns))

    return patiently(f"list {shown}", walk)


def _on_server(fs: Any, prefix: str, name: str) -> Iterator[_Entry]:
    found = find(fs, folder := (prefix + name).rstrip("/") or "/")
    while found:
        path, info = found.popitem()
        if not STRAY.search(path[len(folder) :]):
            yield path[len(prefix) :], *stamped(fs, path, info)[1:3]


def _on_disk(fs: Any, prefix: str, name: str) -> Iterator[_Entry]:
    """fsspec's listing takes several times as long, and holds a dict for each file."""
    if not os.path.isdir(top := prefix + name):
        if os.path.lexists(top):
            yield name, *stamped(fs, top, {"size": 0})[1:3]
        return
    due = [(name and f"{name.rstrip('/')}/", [os.path.realpath(top)])]
    while due:
        folder, entered = due.pop()
        for entry in _entries(prefix + folder):
            if entry.name.startswith((".", "~$")) or entry.name == "__MACOSX":
                continue
            path = folder + entry.name
            if entry.is_dir(follow_symlinks=False):
                due.append((f"{path}/", entered))
            elif entry.is_symlink() and not os.path.isfile(prefix + path):
                if not os.path.isdir(prefix + path):
                    yield path, 0, DANGLING
                elif (target := os.path.realpath(prefix + path)) not in entered:
                    due.append((f"{path}/", [*entered, target]))
            else:
                try:
                    stat = entry.stat()
                except (FileNotFoundError, PermissionError):
                    continue
                yield path, stat.st_size, local_stamp(stat)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """By the folder's descriptor, so that the kernel does not resolve the whole path for each file."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return
    try:
        with os.scandir(descriptor) as entries:
            yield from entries
    finally:
        os.close(descriptor)
