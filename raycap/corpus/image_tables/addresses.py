"""Finds the files at the paths and addresses that tables list."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.columnar.local_stamps import DANGLING
from raycap.corpus.image_tables.image_table import is_whole
from raycap.corpus.stamps import stamped
from raycap.errors import InputError
from raycap.files import info_of, is_local, locate, name_of
from raycap.storage_retries import patiently

_REQUESTS = 16
# One request lists a thousand of a folder's files, so listing pays from a few dozen.
_LISTED_FROM = 32


class Found(NamedTuple):
    fs: Any
    address: str
    """One by which a worker opens the same file system."""
    top: str
    """The folder that holds them all."""
    files: dict[str, ImageFile]


def whole(path: str, folder: str) -> str:
    """A relative path is taken from the folder. A blank stays blank."""
    if not (path := path.strip()) or is_whole(path):
        return path.removeprefix("file://")
    if path.startswith("~/"):
        return os.path.expanduser(path)
    scheme, mark, inner = folder.rpartition("://")
    return scheme + mark + posixpath.normpath(posixpath.join(inner, path.replace("\\", "/")))


def name_in(address: str) -> str:
    """Without the query of a web address, which may sign it anew each time."""
    return address.partition("?")[0] if address.startswith(("http://", "https://")) else address


def files_at(addresses: Collection[str]) -> Found:
    """They must lie on one kind of storage. One that leads to no file gets the stamp of a dangling link."""
    hosts = {"/".join(each.split("/", 3)[:3]) if each[0] != "/" else "": each for each in addresses}
    for each in addresses:
        if "\0" in each or "::" in each.partition("?")[0].rpartition("]")[2]:
            raise InputError(f"{each[:200]!r} is not a plain path or address.")
    first, *others = hosts.values()
    fs = locate(first)[0]
    for other in others:
        if locate(other)[0].storage_options != fs.storage_options or locate(other)[0].protocol != fs.protocol:
            raise InputError(f"{first} and {other} are on different kinds of storage, and one job reads one.")
    if is_local(fs):
        paths = {each: posixpath.normpath(each) for each in addresses}
        files = {path: _on_disk(fs, path) for path in paths.values()}
    else:
        paths = {each: fs._strip_protocol(each) for each in addresses}
        files = _on_server(fs, set(paths.values()))
    top = posixpath.commonprefix([min(files), max(files)]).rpartition("/")[0]
    return Found(fs, first, top or "/", {each: files[path] for each, path in paths.items()})


def _on_disk(fs: Any, path: str) -> ImageFile:
    return stamped(fs, path, {"size": 0}) if os.path.isfile(path) else ImageFile(path, 0, DANGLING)


def _on_server(fs: Any, paths: Collection[str]) -> dict[str, ImageFile]:
    folders = defaultdict(list)
    for path in paths:
        folders[posixpath.dirname(path)].append(path)
    lists = (
        [] if "http" in fs.protocol else [name for name, own in folders.items() if len(own) >= _LISTED_FROM]
    )
    with ThreadPoolExecutor(_REQUESTS) as pool:
        infos: dict[str, Any] = {}
        for folder, listing in zip(lists, pool.map(partial(_listing, fs), lists), strict=True):
            infos |= {path: listing.get(path) for path in folders[folder] if listing}
        rest = [path for path in paths if path not in infos]
        infos.update(zip(rest, pool.map(partial(info_of, fs), rest), strict=True))
    return {path: _stamped(fs, path, info) for path, info in infos.items()}


def _listing(fs: Any, folder: str) -> dict[str, Any]:
    """Empty for a folder that is not there, or whose files may be read but not listed."""

    def ask() -> dict[str, Any]:
        fs.invalidate_cache(folder)
        try:
            return {info["name"]: info for info in fs.ls(folder, detail=True)}
        except (FileNotFoundError, PermissionError):
            return {}

    return patiently(f"list {name_of(fs, folder)}", ask)


def _stamped(fs: Any, path: str, info: dict[str, Any] | None) -> ImageFile:
    if not info or info["type"] == "directory":
        return ImageFile(path, 0, DANGLING)
    if info.get("size") is None:
        raise InputError(
            f"The server of {name_of(fs, path)} does not tell the file's size, which raycap needs."
        )
    return stamped(fs, path, info)
