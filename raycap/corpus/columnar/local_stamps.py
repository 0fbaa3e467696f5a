"""The stamp of a file on disk, which a listing keeps as 32 bytes."""

import os
from struct import Struct

import numpy as np
import pyarrow as pa

from raycap.corpus.columnar.arrays import numbers

DANGLING = "dangling"
"""The stamp of a link that led nowhere when its folder was listed."""
INODE = "#"
"""What comes before the inode's number, at the end of a stamp."""
NO_STAT = bytes(32)

_STAT = Struct("=4Q")
_BITS = 2**64 - 1


def packed_stat(stat: os.stat_result) -> bytes:
    """Renaming a folder or a link puts another file at a path, and changes neither file's times."""
    return _STAT.pack(stat.st_size, stat.st_mtime_ns & _BITS, stat.st_ctime_ns & _BITS, stat.st_ino & _BITS)


def local_stamp(stat: os.stat_result) -> str:
    return stamp_of(*_STAT.unpack(packed_stat(stat)))


def stamp_of(size: int, modified: int, changed: int, inode: int) -> str:
    if not (size or modified or changed or inode):
        return DANGLING
    return f"{size} {modified:x} {changed:x}{INODE}{inode:x}"


def stat_columns(packed: bytearray) -> dict[str, pa.Array]:
    """Of many files' `packed_stat`, one after another."""
    size, *rest = np.frombuffer(packed, np.uint64).reshape(-1, 4).T
    names = "size", "modified", "changed", "inode"
    return dict(zip(names, map(numbers, (size.astype(np.int64), *rest)), strict=True))
