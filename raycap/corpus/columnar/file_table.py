"""Where each image is."""

import os
import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import (
    TextBuilder,
    batches,
    in_numpy,
    matching,
    numbers,
    positions,
    taken,
    texts,
)
from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.local_stamps import stamp_of
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.image_tables.spans import Span
from raycap.corpus.layouts.archives import Member
from raycap.corpus.layouts.parquet_images import Cell
from raycap.files import name_of

_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_ESCAPED = re.compile("\0(.)", re.DOTALL)
_LOOSE, _MEMBER, _CELL, _SPAN = range(4)
_FIRST, _SECOND = numbers(np.arange(2))

Inside = Member | Cell | Span | None


class ImageFile(NamedTuple):
    path: str
    size: int
    stamp: str
    """Changes whenever the content may have."""
    inside: Inside = None
    """Where the image lies, if `path` holds several. A cell's `size` is not known, and is 0."""

    def shown(self, fs: Any) -> str:
        return name_of(fs, self.path) + (
            f"/{self.inside.name}" if isinstance(self.inside, Member | Span) else ""
        )


def escaped(path: str) -> str:
    """Arrow holds only UTF-8, so any other byte of a name is marked by a NUL, which no name has."""
    return path if path.isascii() else _NOT_UTF8.sub(lambda byte: f"\0{chr(ord(byte[0]) - 0xDC00)}", path)


def unescaped(path: str) -> str:
    return _ESCAPED.sub(lambda byte: chr(ord(byte[1]) + 0xDC00), path) if "\0" in path else path


def shared_start(paths: list[str]) -> str:
    """Letter by letter, so that the members of a zip share all of its path."""
    return os.path.commonprefix(paths)  # noqa: RUF071


class FileRows:
    """The columns path, size and stamp, and six more if any image lies inside another file.

    A listing of a disk has each stamp as three numbers. With `stems`, a path is only its ending.
    """

    def __init__(self, prefix: str, columns: dict[str, pa.Array], stems: Texts | None = None) -> None:
        self.prefix, self.columns, self.stems = prefix, columns, stems

    @staticmethod
    def of(files: Sequence[ImageFile]) -> "FileRows":
        prefix = shared_start([file.path for file in files])
        paths, stamps, sizes = TextBuilder(), TextBuilder(), array("q")
        for batch in batches(files):
            paths.extend([escaped(file.path[len(prefix) :]) for file in batch])
            stamps.extend([file.stamp for file in batch])
            sizes.extend(file.size for file in batch)
        columns = {"path": paths.finish(), "size": numbers(np.array(sizes)), "stamp": stamps.finish()}
        if any(file.inside for file in files):
            kinds, names, firsts, seconds, deflated, crcs = zip(
                *(_flat(file.inside) for file in files), strict=True
            )
            columns |= {
                "kind": numbers(np.array(kinds, np.uint8)),
                "name": texts(names),
                "first": numbers(np.array(firsts, np.int64)),
                "second": numbers(np.array(seconds, np.int64)),
                "deflated": numbers(np.array(deflated, bool)),
                "crc": numbers(np.array(crcs, np.uint32)),
            }
        return FileRows(prefix, columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileRows, (self.prefix, self.columns, self.stems)

    def one(self, row: int) -> ImageFile:
        return self._file(self._path(row), *(cell(row) for cell in self._readers))

    def at(self, rows: np.ndarray) -> list[ImageFile]:
        return list(map(self._file, *(column.to_pylist() for column in self.whole(rows).values())))

    def whole(self, rows: np.ndarray) -> dict[str, pa.Array]:
        """The columns of these rows, with nulls for -1, and with no path left to its stem."""
        columns = {name: taken(column, rows) for name, column in self.columns.items()}
        if self.stems is None:
            return columns
        parts = taken(self.stems.array, rows), columns.pop("ending").dictionary_decode(), texts(".")[0]
        return {"path": pc.binary_join_element_wise(*parts), **columns}

    def only(self, rows: np.ndarray, ids: Texts | None = None) -> "FileRows":
        """A copy of these rows. The folder that all of them share joins the prefix.

        Where the paths are then these `ids` with an ending, only the endings are kept.
        """
        columns = self.whole(rows)
        shared = shared_start([each or "" for each in pc.min_max(columns["path"]).as_py().values()])
        if folder := shared[: shared.rfind("/") + 1]:
            columns["path"] = pc.utf8_replace_slice(columns["path"], 0, len(folder), "")
        if ids is None or (endings := _endings(columns["path"], ids.array)) is None:
            return FileRows(self.prefix + unescaped(folder), columns)
        del columns["path"]
        return FileRows(self.prefix + unescaped(folder), {"ending": endings, **columns}, ids)

    @cached_property
    def _path(self) -> Callable[[int], str]:
        if (stems := self.stems) is None:
            return Texts(self.columns["path"]).one
        endings, code = self.columns["ending"].dictionary.to_pylist(), _reader(self.columns["ending"].indices)
        return lambda row: f"{stems.one(row)}.{endings[code(row)]}"

    @cached_property
    def _readers(self) -> list[Callable[[int], Any]]:
        return list(map(_reader, list(self.columns.values())[1:]))

    def _file(self, path: str, size: int, stamp: str | int, *more: Any) -> ImageFile:
        if isinstance(stamp, int):
            return ImageFile(self.prefix + unescaped(path), size, stamp_of(size, stamp, *more))
        return ImageFile(self.prefix + unescaped(path), size, stamp, _inside(*more) if more else None)


def _reader(column: pa.Array) -> Callable[[int], Any]:
    """Gives one cell, several times as fast as Arrow does."""
    if pa.types.is_large_string(column.type):
        return Texts(column).one
    if not pa.types.is_integer(column.type):
        return lambda row: column[row].as_py()
    return in_numpy(
        pa.Array.from_buffers(column.type, len(column), [None, column.buffers()[1]], 0, column.offset)
    ).item


def _endings(paths: pa.Array, stems: pa.Array) -> pa.Array | None:
    """What follows each stem and a dot in its path. None unless every path is of that form."""
    parts = pc.split_pattern(paths, ".", max_splits=1, reverse=True)
    if pc.min(pc.list_value_length(parts)).as_py() != 2:
        return None
    is_alike = pc.all(pc.equal(pc.list_element(parts, _FIRST), stems)).as_py()
    return pc.list_element(parts, _SECOND).dictionary_encode() if is_alike else None


def _flat(inside: Inside) -> tuple[int, str, int, int, bool, int]:
    if isinstance(inside, Member):
        return _MEMBER, inside.name, inside.offset, inside.packed, inside.is_deflated, inside.crc
    if isinstance(inside, Cell):
        return _CELL, inside.column, inside.group, inside.row, False, 0
    if isinstance(inside, Span):
        return _SPAN, inside.digest + inside.name, inside.offset, len(inside.digest), False, 0
    return _LOOSE, "", 0, 0, False, 0


def _inside(kind: int, name: str, first: int, second: int, deflated: bool, crc: int) -> Inside:
    if kind == _MEMBER:
        return Member(first, name, second, deflated, crc)
    if kind == _SPAN:
        return Span(first, name[second:], name[:second])
    return Cell(first, second, name) if kind == _CELL else None


class FileTable(Column[ImageFile]):
    """The file of each ID, or of each name in a listing. `run(start, stop)` gives many at once."""

    cells: FileRows

    def __init__(self, ids: Texts, cells: FileRows) -> None:
        """The cells have a row for each ID, which is null where it has no file."""
        has_file = in_numpy(cells.columns["size"].is_valid())
        super().__init__(
            ids,
            cells,
            None if has_file.all() else np.where(has_file, np.arange(len(ids), dtype=np.int32), -1),
        )

    @staticmethod
    def listing(files: Mapping[str, ImageFile]) -> "FileTable":
        return FileTable(Texts(map(escaped, files)), FileRows.of(list(files.values())))

    @staticmethod
    def of_ids(ids: Texts, files: Mapping[str, ImageFile]) -> "FileTable":
        whole = files if isinstance(files, FileTable) else FileTable.listing(files)
        return whole.picked(positions(ids.array, whole.ids.array), ids)

    @property
    def prefix(self) -> str:
        """What goes before each path."""
        return self.cells.prefix

    @property
    def table(self) -> pa.Table:
        """A row for each ID, in their order: the ID and the columns of `FileRows`, or nulls for no file."""
        return pa.Table.from_arrays(
            [self.ids.array, *self.cells.columns.values()], ["ID", *self.cells.columns]
        )

    def picked(self, rows: np.ndarray, ids: Texts | None = None) -> "FileTable":
        """These rows, under other IDs if they are given. -1 stands for no file."""
        return FileTable(
            Texts(taken(self.ids.array, rows)) if ids is None else ids, self.cells.only(rows, ids)
        )

    def where(self, kept: np.ndarray) -> "FileTable":
        return self if kept.all() else self.picked(np.flatnonzero(kept))

    def in_dict(self, kept: np.ndarray) -> dict[str, ImageFile]:
        """A few of a listing's files, sorted by name."""
        rows = np.flatnonzero(kept)
        return dict(sorted(zip(map(unescaped, self.ids.at(rows)), self.cells.at(rows), strict=True)))

    def named(self, pattern: str) -> dict[str, ImageFile]:
        return self.in_dict(matching(self.ids.array, pattern))


def joined_files(listings: Iterable[FileTable]) -> FileTable:
    """Of listings, whose paths are whole."""
    parts = list(listings)
    if len(parts) == 1:
        return parts[0]
    if not parts or "kind" in parts[0].cells.columns or len({(*part.cells.columns,) for part in parts}) > 1:
        return FileTable.listing({unescaped(name): file for part in parts for name, file in part.items()})
    prefix = shared_start([part.prefix for part in parts])
    columns = [
        part.cells.columns
        | {
            "path": pc.utf8_replace_slice(
                part.cells.columns["path"], 0, 0, escaped(part.prefix[len(prefix) :])
            )
        }
        for part in parts
    ]
    whole = {name: pa.concat_arrays([each[name] for each in columns]) for name in columns[0]}
    return FileTable(Texts(pa.concat_arrays([part.ids.array for part in parts])), FileRows(prefix, whole))
