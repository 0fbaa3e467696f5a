"""A folder whose files appear whole or not at all."""

import base64
import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO, Any, NamedTuple
from uuid import uuid4

from raycap.errors import InputError
from raycap.files import Place, address, fetch, find, info_of, is_local, locate
from raycap.storage_retries import patiently

FORMAT = 1
PARTIAL = ".partial"
# From this size s3fs uploads in parts, and an upload that is not completed replaces nothing.
_IN_PARTS = 100 * 2**20


class Garbled(InputError):
    """A record that cannot be parsed."""


class Entry(NamedTuple):
    size: int
    modified: float
    """By the storage's own clock, or 0 where it tells none."""


class Folder:
    def __init__(self, place: Place) -> None:
        self.address = address(place)
        self.fs, self.path = locate(self.address)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker opens the address itself, with its own credentials.
        return type(self), (self.address,)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.address}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        return Folder(self.address.rpartition("/")[0])

    @property
    def is_file(self) -> bool:
        info = info_of(self.fs, self.path)
        return info is not None and info["type"] == "file"

    def require_no_file(self) -> None:
        if self.is_file:
            raise InputError(f"{self.address} is a file, and the results need a folder.")

    @property
    def is_atomic(self) -> bool:
        """Elsewhere a rename may be a copy, which a crash can cut short."""
        return bool(self.fs.async_impl) or is_local(self.fs)

    def exists(self, name: str) -> bool:
        return info_of(self.fs, f"{self.path}/{name}") is not None

    def names(self) -> set[str]:
        def listed() -> list[str]:
            self.fs.invalidate_cache(self.path)
            try:
                return list(self.fs.ls(self.path, detail=False))
            except (FileNotFoundError, NotADirectoryError):
                return []

        paths = {path.rstrip("/") for path in patiently(f"list {self.address}", listed)}
        return {path.rpartition("/")[2] for path in paths - {self.path}}

    def files(self) -> dict[str, Entry]:
        """Every file below the folder, by its path from here."""
        found = patiently(f"list {self.address}", lambda: find(self.fs, self.path))
        found.pop(self.path, None)
        return {path[len(self.path) + 1 :]: Entry(info["size"], _time(info)) for path, info in found.items()}

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        read = partial(fetch, self.fs, f"{self.path}/{name}", start, end)
        return patiently(f"read {self.address}/{name}", read, (FileNotFoundError,))

    def write(self, name: str, content: bytes) -> None:
        """An object store's upload is atomic. On other file systems, a rename is."""
        target = f"{self.path}/{name}"

        def put() -> None:
            if self.fs.async_impl:
                self.fs.pipe_file(target, content, **_digest(self.fs, content))
                return
            with self._staged(target, content) as staged:
                (os.replace if is_local(self.fs) else self.fs.mv)(staged, target)

        patiently(f"write {self.address}/{name}", put)

    @contextmanager
    def writing(self, name: str, header: bytes) -> Iterator[IO[bytes]]:
        """`write`, for a file too large for memory. Yields a file on a disk, open just after its header."""
        target = f"{self.path}/{name}"
        if is_local(self.fs):
            with self._staged(target, header) as staged:
                with open(staged, "r+b") as file:
                    file.seek(len(header))
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(staged, target)
            return
        with NamedTemporaryFile() as copy:
            copy.write(header)
            yield copy
            copy.flush()
            if os.path.getsize(copy.name) < _IN_PARTS:
                Folder.write(self, name, Path(copy.name).read_bytes())
            else:
                patiently(f"write {self.address}/{name}", partial(self._put, copy.name, target))

    def _put(self, source: str, target: str) -> None:
        if self.fs.async_impl:
            self.fs.put_file(source, target)
            return
        with self._staged(target, b"") as staged:
            self.fs.put_file(source, staged)
            self.fs.mv(staged, target)

    @contextmanager
    def local_file(self, name: str) -> Iterator[Path]:
        """`read`, for a file too large for memory: the file itself, or a temporary copy of a remote one."""
        if is_local(self.fs):
            yield Path(self.path, name)
            return
        with NamedTemporaryFile() as copy:
            get = partial(self.fs.get_file, f"{self.path}/{name}", copy.name)
            patiently(f"read {self.address}/{name}", get, (FileNotFoundError,))
            yield Path(copy.name)

    def create(self, name: str, content: bytes) -> bool:
        """Write a file unless it exists. Of several who try at once with different content, one wins."""
        target = f"{self.path}/{name}"

        def put() -> None:
            if is_local(self.fs):
                with self._staged(target, content) as staged, suppress(FileExistsError):
                    _link(staged, target)
                return
            if not self.fs.async_impl:
                self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
            try:
                self.fs.pipe_file(target, content, mode="create")
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOSYS) and not isinstance(error, FileExistsError):
                    raise
                # s3fs reports a failed condition, and a server that knows no conditions, in these ways.
                if error.errno == errno.ENOSYS and not self.exists(name):
                    self.fs.pipe_file(target, content)

        patiently(f"write {self.address}/{name}", put)
        # The content decides, because a request whose answer was lost is repeated, and fails on its own file.
        try:
            return self.read(name, 0) == content
        except FileNotFoundError:
            return False

    @contextmanager
    def _staged(self, target: str, content: bytes) -> Iterator[str]:
        parent, _, leaf = target.rpartition("/")
        staged = f"{parent}/.{leaf}.{uuid4().hex}{PARTIAL}"
        self.fs.makedirs(parent, exist_ok=True)
        try:
            with self.fs.open(staged, "wb") as file:
                file.write(content)
                if is_local(self.fs):
                    file.flush()
                    os.fsync(file.fileno())
            yield staged
        finally:
            # On a full disk, it would hold on to the space that the next run needs.
            with suppress(OSError):
                self.fs.rm_file(staged)

    def unlink(self, name: str) -> None:
        """A file, if it is there."""
        with suppress(FileNotFoundError):
            remove = partial(self.fs.rm_file, f"{self.path}/{name}")
            patiently(f"remove {self.address}/{name}", remove, (FileNotFoundError,))

    def remove(self, name: str) -> None:
        """A file, or a folder with all that it holds. fsspec's own `rm` would take the path for a pattern."""
        info = info_of(self.fs, f"{self.path}/{name}")
        if info and info["type"] == "directory" and not info.get("islink"):
            inner = Folder(f"{self.address}/{name}")
            for file in inner.files():
                inner.unlink(file)
            inner.prune()
        elif info:
            self.unlink(name)

    def prune(self) -> None:
        """Remove the folder and those inside it, where they are empty. An object store's go by themselves."""
        if self.fs.async_impl:
            return
        with suppress(OSError):
            for info in self.fs.ls(self.path, detail=True):
                if info["type"] == "directory" and not info.get("islink"):
                    Folder(f"{self.address}/{info['name'].rstrip('/').rpartition('/')[2]}").prune()
            self.fs.rmdir(self.path)

    def write_record(self, name: str, record: dict[str, Any], indent: int | None = 1) -> None:
        """Write JSON that carries the format version."""
        self.write(
            name, json.dumps({"format": FORMAT, **record}, indent=indent, allow_nan=False).encode() + b"\n"
        )

    def read_record(self, name: str) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.read(name, 0))
            newer = record["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise Garbled(f"{self.address}/{name} is damaged, or was not written by raycap.") from error
        if newer:
            raise InputError(
                f"{self.address}/{name} has format {record['format']}. Upgrade raycap to open it."
            )
        return record

    def upload(self, source: Path) -> None:
        def put(file: Path) -> None:
            if not self.fs.async_impl:
                self.fs.makedirs(self.path, exist_ok=True)
            self.fs.put_file(str(file), f"{self.path}/{file.name}")

        for file in source.iterdir():
            patiently(f"write {self.address}/{file.name}", partial(put, file))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The folder itself, or a temporary copy of a remote one."""
        if is_local(self.fs):
            yield Path(self.path)
            return
        with TemporaryDirectory() as copy:
            for name in self.files():
                (target := Path(copy, name)).parent.mkdir(parents=True, exist_ok=True)
                get = partial(self.fs.get_file, f"{self.path}/{name}", str(target))
                patiently(f"copy {self.address}/{name} to {copy}", get)
            yield Path(copy)


def _link(staged: str, target: str) -> None:
    try:
        os.link(staged, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # A disk without hard links.
        with open(target, "xb") as file:
            file.write(Path(staged).read_bytes())


def _time(info: dict[str, Any]) -> float:
    stamp = next(filter(None, map(info.get, ("mtime", "LastModified", "last_modified", "created"))), 0)
    return (
        stamp.timestamp() if isinstance(stamp, datetime) else stamp if isinstance(stamp, int | float) else 0
    )


def _digest(fs: Any, content: bytes) -> dict[str, str]:
    """Without it, SeaweedFS replaces a file with an empty one when the client dies after the headers."""
    if "s3" not in fs.protocol or len(content) >= _IN_PARTS:
        return {}
    return {"ContentMD5": base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()}
