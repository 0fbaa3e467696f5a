"""Where each image is."""

import os
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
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
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.layouts.archives import Member
from raycap.corpus.layouts.parquet_images import Cell
from raycap.files import name_of

_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_ESCAPED = re.compile("\0(.)", re.DOTALL)
_LOOSE, _MEMBER, _CELL = range(3)


class ImageFile(NamedTuple):
    path: str
    size: int
    stamp: str
    """Changes whenever the content may have."""
    inside: Member | Cell | None = None
    """Where the image lies, if `path` is a zip or a Parquet file. A cell's `size` is not known, and is 0."""

    def shown(self, fs: Any) -> str:
        return name_of(fs, self.path) + (f"/{self.inside.name}" if isinstance(self.inside, Member) else "")


def escaped(path: str) -> str:
    """Arrow holds only UTF-8, so any other byte of a name is marked by a NUL, which no name has."""
    return path if path.isascii() else _NOT_UTF8.sub(lambda byte: f"\0{chr(ord(byte[0]) - 0xDC00)}", path)


def unescaped(path: str) -> str:
    return _ESCAPED.sub(lambda byte: chr(ord(byte[1]) + 0xDC00), path) if "\0" in path else path


def shared_start(paths: list[str]) -> str:
    """Letter by letter, so that the members of a zip share all of its path."""
    return os.path.commonprefix(paths)  # noqa: RUF071


class FileRows:
    """The columns path, size and stamp, and six more if any image lies inside another file."""

    def __init__(self, prefix: str, columns: dict[str, pa.Array]) -> None:
        self.prefix, self.columns = prefix, columns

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
        return FileRows, (self.prefix, self.columns)

    def one(self, row: int) -> ImageFile:
        if "kind" in self.columns:
            return self._file(*(column[row].as_py() for column in self.columns.values()))
        paths, sizes, stamps = self._direct
        return ImageFile(self.prefix + unescaped(paths.one(row)), sizes[row], stamps.one(row))

    def at(self, rows: np.ndarray) -> list[ImageFile]:
        return list(map(self._file, *(taken(column, rows).to_pylist() for column in self.columns.values())))

    def only(self, rows: np.ndarray) -> "FileRows":
        """A copy of these rows, with nulls for -1. The folder that all of them share joins the prefix."""
        columns = {name: taken(column, rows) for name, column in self.columns.items()}
        shared = shared_start([each or "" for each in pc.min_max(columns["path"]).as_py().values()])
        if folder := shared[: shared.rfind("/") + 1]:
            columns["path"] = pc.utf8_replace_slice(columns["path"], 0, len(folder), "")
        return FileRows(self.prefix + unescaped(folder), columns)

    @cached_property
    def _direct(self) -> tuple[Texts, memoryview, Texts]:
        sizes = self.columns["size"]
        plain = np.frombuffer(sizes.buffers()[1], np.int64, len(sizes), 8 * sizes.offset)
        return Texts(self.columns["path"]), plain.data, Texts(self.columns["stamp"])

    def _file(self, path: str, size: int, stamp: str, *place: Any) -> ImageFile:
        return ImageFile(self.prefix + unescaped(path), size, stamp, _inside(*place) if place else None)


def _flat(inside: Member | Cell | None) -> tuple[int, str, int, int, bool, int]:
    if isinstance(inside, Member):
        return _MEMBER, inside.name, inside.offset, inside.packed, inside.is_deflated, inside.crc
    if isinstance(inside, Cell):
        return _CELL, inside.column, inside.group, inside.row, False, 0
    return _LOOSE, "", 0, 0, False, 0


def _inside(kind: int, name: str, first: int, second: int, deflated: bool, crc: int) -> Member | Cell | None:
    if kind == _MEMBER:
        return Member(first, name, second, deflated, crc)
    return Cell(first, second, name) if kind == _CELL else None


class FileTable(Column[ImageFile]):
    """The file of each ID, or of each name in a listing. `run(start, stop)` gives many at once."""

    cells: FileRows

    def __init__(self, ids: Texts, cells: FileRows) -> None:
        """The cells have a row for each ID, which is null where it has no file."""
        has_file = in_numpy(cells.columns["size"].is_valid())
        super().__init__(ids, cells, np.where(has_file, np.arange(len(ids), dtype=np.int32), -1))

    @staticmethod
    def listing(files: Mapping[str, ImageFile]) -> "FileTable":
        return FileTable(Texts(map(escaped, files)), FileRows.of(list(files.values())))

    @staticmethod
    def of_ids(ids: Texts, files: Mapping[str, ImageFile]) -> "FileTable":
        whole = files if isinstance(files, FileTable) else FileTable.listing(files)
        return whole.picked(positions(ids.array, whole.ids.array), ids)

    @property
    def prefix(self) -> str:
        """What goes before each path in `table`."""
        return self.cells.prefix

    @property
    def table(self) -> pa.Table:
        """A row for each of the split's IDs, in their order: ID, path, size and stamp, or nulls for no file.

        Further columns say where an image lies in a zip or a Parquet file, if any does. Nothing is copied.
        """
        return pa.Table.from_arrays(
            [self.ids.array, *self.cells.columns.values()], ["ID", *self.cells.columns]
        )

    def picked(self, rows: np.ndarray, ids: Texts | None = None) -> "FileTable":
        """These rows, under other IDs if they are given. -1 stands for no file."""
        return FileTable(Texts(taken(self.ids.array, rows)) if ids is None else ids, self.cells.only(rows))

    def where(self, kept: np.ndarray) -> "FileTable":
        return self if kept.all() else self.picked(np.flatnonzero(kept))

    def in_dict(self, kept: np.ndarray) -> dict[str, ImageFile]:
        """A few of a listing's files, sorted by name."""
        rows = np.flatnonzero(kept)
        return dict(sorted(zip(map(unescaped, self.ids.at(rows)), self.cells.at(rows), strict=True)))

    def named(self, pattern: str) -> dict[str, ImageFile]:
        return self.in_dict(matching(self.ids.array, pattern))


def joined_files(listings: Iterable[FileTable]) -> FileTable:
    parts = list(listings)
    if len(parts) == 1:
        return parts[0]
    if not parts or any("kind" in part.cells.columns for part in parts):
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
