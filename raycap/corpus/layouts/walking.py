"""Lists every file below a folder, through links too, but for hidden ones and what macOS adds to archives."""

import os
import re
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from raycap.corpus.columnar.arrays import BATCH, TextBuilder, batches, numbers
from raycap.corpus.columnar.file_table import FileRows, FileTable, ImageFile, escaped
from raycap.corpus.columnar.local_stamps import NO_STAT, packed_stat, stat_columns
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.layouts.status import Status
from raycap.corpus.stamps import stamped
from raycap.errors import InputError
from raycap.files import find, is_local, name_of
from raycap.storage_retries import patiently

STRAY = re.compile(r"(?:^|/)(?:\.|~\$|__MACOSX(?:/|$))")


def list_files(fs: Any, folder: str) -> Iterator[ImageFile]:
    """In the order of their paths."""
    return iter(sorted(listed(fs, "", folder, Status()).values()))


def listed(fs: Any, prefix: str, name: str, status: Status) -> FileTable:
    """What is at `prefix + name`, a folder or one file, by the paths without the prefix."""
    shown = name_of(fs, prefix + name)

    def walk() -> FileTable:
        status.doing = f"Listing {shown}"
        if not is_local(fs):
            return _on_server(fs, prefix, name)
        paths, stats, count = TextBuilder(), bytearray(), 0
        for batch in batches(_on_disk(prefix, name)):
            names, packed = zip(*batch, strict=True)
            paths.extend(names if "".join(names).isascii() else map(escaped, names))
            stats += b"".join(packed)
            status.doing = f"Listing {shown}: {(count := count + len(batch)):,} files"
        columns = {"path": paths.finish(), **stat_columns(stats)}
        return FileTable(Texts(columns["path"]), FileRows(prefix, columns))

    return patiently(f"list {shown}", walk)


def _on_server(fs: Any, prefix: str, name: str) -> FileTable:
    found = find(fs, folder := (prefix + name).rstrip("/") or "/")
    paths, stamps, sizes = TextBuilder(), TextBuilder(), array("q")
    while found:
        batch = (found.popitem() for _ in range(min(BATCH, len(found))))
        files = [stamped(fs, path, info) for path, info in batch if not STRAY.search(path[len(folder) :])]
        paths.extend(escaped(file.path[len(prefix) :]) for file in files)
        stamps.extend(file.stamp for file in files)
        sizes.extend(file.size for file in files)
    columns = {"path": paths.finish(), "size": numbers(np.array(sizes)), "stamp": stamps.finish()}
    return FileTable(Texts(columns["path"]), FileRows(prefix, columns))


def _on_disk(prefix: str, name: str) -> Iterator[tuple[str, bytes]]:
    """fsspec's listing takes several times as long, and holds a dict for each file."""
    if not os.path.isdir(top := prefix + name):
        if os.path.lexists(top):
            yield name, packed_stat(os.stat(top)) if os.path.exists(top) else NO_STAT
        return
    due = [(name and f"{name.rstrip('/')}/", [os.path.realpath(top)])]
    while due:
        folder, entered = due.pop()
        for entry in _entries(prefix + folder):
            if (own := entry.name).startswith((".", "~$")) or own in ("__MACOSX", "lost+found"):
                continue
            path = folder + own
            if entry.is_dir(follow_symlinks=False):
                due.append((f"{path}/", entered))
            elif entry.is_symlink() and not os.path.isfile(prefix + path):
                if not os.path.isdir(prefix + path):
                    yield path, NO_STAT
                elif (target := os.path.realpath(prefix + path)) not in entered:
                    due.append((f"{path}/", [*entered, target]))
            else:
                try:
                    stat = entry.stat()
                except FileNotFoundError:
                    continue
                except PermissionError:
                    raise _closed(prefix + folder) from None
                yield path, packed_stat(stat)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """By the folder's descriptor, so that the kernel does not resolve the whole path for each file."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return
    except PermissionError:
        raise _closed(folder) from None
    try:
        with os.scandir(descriptor) as entries:
            yield from entries
    finally:
        os.close(descriptor)


def _closed(folder: str) -> InputError:
    return InputError(f"No permission to open {folder}. Get it, or move that folder away from the images.")
