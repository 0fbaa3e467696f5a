"""Reads the images that a Parquet file holds in its cells, a row group at a time."""

from collections import OrderedDict
from functools import lru_cache
from pathlib import PurePath
from threading import Lock
from traceback import walk_tb
from typing import Any, NamedTuple

from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.blame import raise_if_machines_fault

MAX_GROUP_BYTES = 2**31
# A row group's text columns lie together between its images, and a longer read would fetch those too.
READ_AHEAD = 2**16
_KEPT_BYTES = 2**27

_groups: OrderedDict[tuple[Any, ...], Any] = OrderedDict()
_one_reader = Lock()


class Cell(NamedTuple):
    group: int
    row: int
    """Within the row group."""
    column: str
    """With `.bytes` at its end where it is a struct, as Hugging Face writes images."""


def read_cell(fs: Any, path: str, stamp: str, cell: Cell) -> bytes:
    """The last few row groups are kept, so images read in their file's order cost one read of each."""
    key = (fs, path, stamp, cell.group, cell.column)
    with _one_reader:
        if key not in _groups:
            while len(_groups) > 1 and sum(each.nbytes for each in _groups.values()) > _KEPT_BYTES:
                _groups.popitem(last=False)
            _groups[key] = _read_group(*key)
        _groups.move_to_end(key)
        content = _groups[key][cell.row].as_py()
    if content is None:
        raise Unreadable("the Parquet row holds no image")
    return bytes(content)


def forget_groups() -> None:
    with _one_reader:
        _groups.clear()


def is_damage(error: Exception) -> bool:
    """Arrow raises a bare OSError for a file that it cannot parse, and so may the storage below it."""
    raise_if_machines_fault(error)
    *_, (frame, _line) = walk_tb(error.__traceback__)
    return "pyarrow" in PurePath(frame.f_code.co_filename).parts


@lru_cache(64)
def _footer(fs: Any, path: str, stamp: str) -> Any:
    import pyarrow.parquet as pq

    with fs.open(path, "rb", block_size=READ_AHEAD) as file:
        return pq.read_metadata(file)


def _read_group(fs: Any, path: str, stamp: str, group: int, column: str) -> Any:
    import pyarrow.parquet as pq

    try:
        with fs.open(path, "rb", block_size=READ_AHEAD) as file:
            # As a dictionary, an image that is stored once and repeated takes its memory once.
            opened = pq.ParquetFile(
                file, metadata=_footer(fs, path, stamp), read_dictionary=[column], pre_buffer=False
            )
            return opened.read_row_group(group, [column], use_threads=False).flatten().column(0)
    except Exception as error:
        if is_damage(error):
            raise Unreadable("damaged Parquet row group") from None
        raise
