"""Keeps copies of remote shards on the node's disk, for as long as a process reads them.

The copies are medical data, so they lie in a file that has no name: the system frees it when its last
reader ends, even by a kill. A node's workers share it by opening one another's descriptor under /proc.
A private folder says who holds which, in the names of empty files.

The caches keep to half of the disk's free space, and take memory if that is a tmpfs. A row that finds no
room, or fails its checksum, is read from the store. If others can enter the private folder, nothing is
cached.
"""

import fcntl
import logging
import math
import os
import re
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from raycap.errors import InputError

LIMIT, FOLDER = "RAYCAP_CACHE_GB", "RAYCAP_CACHE_DIR"
_LIMIT_GB = 100
_PIECE = 2**24
# The file starts with one of these for each shard.
_ABSENT, _CLAIMED, _WHOLE = b"\0", b"\1", b"\2"
_HOLDER = re.compile(r"([0-9a-f]+)-([0-9]+)-([0-9]+)-([0-9]+)")

_log = logging.getLogger(__name__)


def limit_bytes() -> int:
    try:
        gigabytes = float(os.environ.get(LIMIT) or _LIMIT_GB)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise InputError(
            f"{LIMIT} must be a number of gigabytes, or 0 for no cache, not {os.environ[LIMIT]!r}."
        )
    return int(gigabytes * 2**30)


class ShardCache:
    """Holds as many of the first shards as fit. Rows come in random order, so eviction gains nothing."""

    def __init__(self, key: str, sizes: Sequence[int]) -> None:
        """`key`, in hexadecimal, stands for the shards' content."""
        self.sizes, self.starts = sizes, {}
        if not (limit := limit_bytes()):
            return
        try:
            with _registry() as folder:
                self.file = _joined(folder, key, len(sizes) + sum(sizes), limit)
                about = os.fstat(self.file)
                holder = folder / f"{key}-{os.getpid()}-{self.file}-{about.st_ino}"
                weakref.finalize(self, _leave, self.file, holder)
                holder.touch(0o600)
        except OSError as error:
            _log.warning(f"Reading without a cache on this node's disk: {error}. {FOLDER} names its place.")
            return
        start = len(sizes)
        for number, size in enumerate(sizes):
            if start + size <= about.st_size:
                self.starts[number] = start
            start += size

    def claim(self, number: int) -> bool:
        """Whether the caller should `fill` this shard. Two who claim it at once write the same bytes."""
        if self._state(number) != _ABSENT:
            return False
        return self._write(_CLAIMED, number)

    def fill(self, number: int, read: Callable[[int, int], bytes]) -> None:
        """`read` gives a range of the shard. One that comes short, or finds the disk full, stays remote."""
        for start in range(0, self.sizes[number], _PIECE):
            end = min(start + _PIECE, self.sizes[number])
            piece = read(start, end)
            if len(piece) != end - start or not self._write(piece, self.starts[number] + start):
                return
        self._write(_WHOLE, number)

    def read(self, number: int, start: int, end: int) -> bytes | None:
        if self._state(number) != _WHOLE:
            return None
        return os.pread(self.file, end - start, self.starts[number] + start)

    def _state(self, number: int) -> bytes | None:
        return os.pread(self.file, 1, number) if number in self.starts else None

    def _write(self, content: bytes, place: int) -> bool:
        try:
            return os.pwrite(self.file, content, place) == len(content)
        except OSError:
            return False


@contextmanager
def _registry() -> Iterator[Path]:
    """The user's own folder, locked."""
    folder = Path(os.environ.get(FOLDER) or tempfile.gettempdir(), f"raycap-cache-{os.getuid()}").expanduser()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        about = os.fstat(lock)
        if about.st_uid != os.getuid() or stat.S_IMODE(about.st_mode) & 0o077:
            raise PermissionError(f"{folder} is not private to this user")
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder
    finally:
        os.close(lock)


class _Held(NamedTuple):
    key: str
    path: str
    about: os.stat_result


def _held(folder: Path) -> list[_Held]:
    """The caches that live processes hold. The notes of dead ones are removed."""
    found, disk = [], folder.stat().st_dev
    for note in folder.iterdir():
        if not (named := _HOLDER.fullmatch(note.name)):
            continue
        key, process, descriptor, inode = named.groups()
        with suppress(OSError):
            about = os.stat(path := f"/proc/{process}/fd/{descriptor}")
            if (about.st_dev, about.st_ino, about.st_nlink) == (disk, int(inode), 0):
                found.append(_Held(key, path, about))
                continue
        note.unlink(missing_ok=True)
    return found


def _joined(folder: Path, key: str, wanted: int, limit: int) -> int:
    """A descriptor of the cache for this key. A new one is a sparse file, whose length reserves its room."""
    held = _held(folder)
    for each in (each for each in held if each.key == key):
        with suppress(OSError):
            if os.path.samestat(os.fstat(file := os.open(each.path, os.O_RDWR)), each.about):
                return file
            os.close(file)
    others = {each.about.st_ino: each.about for each in held}.values()
    reserved, filled = sum(each.st_size for each in others), sum(512 * each.st_blocks for each in others)
    room = min(limit, (shutil.disk_usage(folder).free + filled) // 2) - reserved
    with tempfile.TemporaryFile(dir=folder) as nameless:
        nameless.truncate(max(0, min(wanted, room)))
        return os.dup(nameless.fileno())


def _leave(file: int, holder: Path) -> None:
    with suppress(OSError):
        holder.unlink()
    os.close(file)
