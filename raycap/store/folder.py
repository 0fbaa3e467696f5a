"""A folder whose files appear whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from raycap.errors import InputError, RaycapError
from raycap.files import Place, address, is_local, locate

FORMAT = 1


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

    def exists(self, name: str) -> bool:
        self.fs.invalidate_cache(self.path)
        return bool(self.fs.exists(f"{self.path}/{name}"))

    def names(self) -> set[str]:
        self.fs.invalidate_cache(self.path)
        try:
            return {path.rstrip("/").rpartition("/")[2] for path in self.fs.ls(self.path, detail=False)}
        except FileNotFoundError:
            return set()

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self.fs.cat_file(f"{self.path}/{name}", start, end))

    def write(self, name: str, content: bytes) -> None:
        """An object store's upload is atomic. On other file systems, a rename is."""
        target = f"{self.path}/{name}"
        parent, _, leaf = target.rpartition("/")
        partial = f"{parent}/.{leaf}.{uuid4().hex}.partial"
        try:
            if self.fs.async_impl:
                self.fs.pipe_file(target, content)
                return
            self.fs.makedirs(parent, exist_ok=True)
            with self.fs.open(partial, "wb") as file:
                file.write(content)
                if is_local(self.fs):
                    file.flush()
                    os.fsync(file.fileno())
            self.fs.mv(partial, target)
        except OSError as error:
            raise RaycapError(
                f"Cannot write {self.address}/{name}: {error}. Finished work is kept for the next run."
            ) from error

    def remove(self, name: str) -> None:
        """A file, or a folder with all that it holds. fsspec's own `rm` would take the path for a pattern."""
        target = f"{self.path}/{name}"
        if self.fs.isdir(target):
            for inner in (self / name).names():
                (self / name).remove(inner)
            with suppress(OSError):  # An object store's folders go with their last file.
                self.fs.rmdir(target)
        elif self.exists(name):
            self.fs.rm_file(target)

    def write_record(self, name: str, record: dict[str, Any]) -> None:
        """Write JSON that carries the format version."""
        self.write(name, json.dumps({"format": FORMAT, **record}, indent=1, allow_nan=False).encode() + b"\n")

    def read_record(self, name: str) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.read(name))
            newer = record["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.address}/{name} is damaged, or was not written by raycap.") from error
        if newer:
            raise InputError(
                f"{self.address}/{name} has format {record['format']}. Upgrade raycap to open it."
            )
        return record

    def upload(self, source: Path) -> None:
        self.fs.makedirs(self.path, exist_ok=True)
        for file in source.iterdir():
            self.fs.put_file(str(file), f"{self.path}/{file.name}")

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The folder itself, or a temporary copy of a remote one."""
        if is_local(self.fs):
            yield Path(self.path)
            return
        with TemporaryDirectory() as copy:
            for name in self.names():
                self.fs.get_file(f"{self.path}/{name}", f"{copy}/{name}")
            yield Path(copy)
