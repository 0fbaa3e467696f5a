"""A split's rows, shard by shard: arrays as safetensors, and lists of text as Parquet."""

import json
import math
import zlib
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load, save

from raycap.stopwatch import phase
from raycap.storage_retries import patiently
from raycap.store import checksums
from raycap.store.checksums import Damaged
from raycap.store.folder import Folder

_TYPES = {"U8": np.uint8, "F16": np.float16, "F32": np.float32}
# Enough for the header of a shard of the usual size, which then takes one request.
_HEAD = 2**15


class Rows(NamedTuple):
    ids: list[str]
    values: Any
    """An array with a row for each ID, or a list of strings for each."""

    def take(self, ids: Sequence[str]) -> "Rows":
        place = {key: row for row, key in enumerate(self.ids)}
        rows = [place[key] for key in ids]
        is_array = isinstance(self.values, np.ndarray)
        return Rows(list(ids), self.values[rows] if is_array else [self.values[row] for row in rows])


class Shard(NamedTuple):
    folder: Folder
    number: int
    is_text: bool

    @property
    def name(self) -> str:
        return f"{self.number:06}.{'parquet' if self.is_text else 'safetensors'}"

    @phase("write")
    def write(self, rows: Rows) -> None:
        if len(rows.ids) != len(rows.values):
            raise ValueError(f"{len(rows.ids)} images went in, and {len(rows.values)} rows came out.")
        if self.is_text:
            import pyarrow as pa

            columns = {
                "ID": pa.array(rows.ids, pa.string()),
                "values": pa.array(rows.values, pa.list_(pa.string())),
            }
            self.folder.write(self.name, parquet_bytes(columns))
        else:
            values = np.ascontiguousarray(rows.values)
            ids = json.dumps(rows.ids)
            checks = "".join(
                f"{_row_check(key, row):08x}" for key, row in zip(rows.ids, _each(values), strict=True)
            )
            content = save(
                {"values": values}, {"ids": ids, "row_crc32": checks, "ids_crc32": _ids_check(ids)}
            )
            self.folder.write(self.name, checksums.sealed_tensors(content))

    def read(self) -> Rows:
        try:
            # Past a result's own check, because a shard is also read through a plain folder.
            content = Folder.read(self.folder, self.name)
        except FileNotFoundError:
            raise self.damage from None
        if not checksums.is_intact(self.name, content):
            raise self.damage
        if self.is_text:
            columns = parquet_columns(content)
            return Rows(columns["ID"], columns["values"])
        return Rows(json.loads(checksums.header_of(content)["__metadata__"]["ids"]), load(content)["values"])

    @property
    def damage(self) -> Damaged:
        return Damaged(self.folder.address, self.name)


def _each(values: np.ndarray) -> list[np.ndarray]:
    return [values[row, ...] for row in range(len(values))]


def _row_check(key: str, row: np.ndarray) -> int:
    """It covers how the bytes are read, too, which a ranged read takes from the header."""
    return zlib.crc32(row.tobytes(), zlib.crc32(f"{key} {row.dtype} {row.shape}".encode()))


def _ids_check(ids: str) -> str:
    return f"{zlib.crc32(ids.encode()):08x}"


def parquet_bytes(columns: dict[str, Any]) -> bytes:
    import pyarrow as pa
    from pyarrow import parquet

    sink, table = pa.BufferOutputStream(), pa.table(columns)
    with parquet.ParquetWriter(sink, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(checksums.BLANK)
    return checksums.sealed_table(bytes(sink.getvalue()))


def parquet_columns(content: bytes) -> dict[str, list[Any]]:
    import pyarrow as pa
    from pyarrow import parquet

    return dict(parquet.ParquetFile(pa.BufferReader(content)).read().to_pydict())


def read_all(shards: Sequence[Shard], only: Container[str] | None = None) -> Rows:
    """All rows in memory at once, which suits scores and predictions but never pixels or features."""
    parts = []
    for shard in shards:
        rows = shard.read()
        if ids := [key for key in rows.ids if only is None or key in only]:
            parts.append(rows.take(ids))
    ids, values = [key for part in parts for key in part.ids], [part.values for part in parts]
    return Rows(ids, list(chain(*values)) if shards[0].is_text or not parts else np.concatenate(values))


class _Layout(NamedTuple):
    ids: list[str]
    start: int
    shape: list[int]
    dtype: np.dtype[Any]
    checks: np.ndarray | None


class RowReader:
    """Reads single rows of array shards by ID, with ranged reads. It holds the IDs and no values."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        with ThreadPoolExecutor(16) as pool:
            layouts = list(pool.map(self._layout, shards))
        self.places = {
            key: (shard, layout, row)
            for shard, layout in zip(shards, layouts, strict=True)
            for row, key in enumerate(layout.ids)
        }

    @staticmethod
    def _layout(shard: Shard) -> _Layout:
        try:
            head = shard.folder.read(shard.name, 0, _HEAD)
            start = checksums.header_size(head)
            header = checksums.header_of(
                head if start <= len(head) else shard.folder.read(shard.name, 0, start)
            )
            values, about, checks = header["values"], header["__metadata__"], None
            if about.keys() != {"ids"}:
                checks = np.frombuffer(bytes.fromhex(about["row_crc32"]), ">u4").reshape(values["shape"][0])
                if about["ids_crc32"] != _ids_check(about["ids"]):
                    raise shard.damage
            dtype = np.dtype(_TYPES[values["dtype"]])
            return _Layout(json.loads(about["ids"]), start, values["shape"][1:], dtype, checks)
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            raise shard.damage from None

    def read(self, keys: Sequence[str]) -> np.ndarray:
        paths, starts, ends = [], [], []
        for key in keys:
            shard, layout, row = self.places[key]
            size = math.prod(layout.shape) * layout.dtype.itemsize
            paths.append(f"{shard.folder.path}/{shard.name}")
            starts.append(layout.start + row * size)
            ends.append(starts[-1] + size)
        # A range that fails here is asked for again on its own, which waits out an outage.
        pieces = patiently(
            f"read {shard.folder.address}",
            lambda: shard.folder.fs.cat_ranges(paths, starts, ends, on_error="return"),
        )
        return np.stack([self._row(*each) for each in zip(keys, pieces, starts, ends, strict=True)])

    def _row(self, key: str, piece: bytes | Exception, start: int, end: int) -> np.ndarray:
        shard, layout, row = self.places[key]
        try:
            content = shard.folder.read(shard.name, start, end) if isinstance(piece, Exception) else piece
            values = np.frombuffer(content, layout.dtype).reshape(layout.shape)
        except (FileNotFoundError, ValueError):
            raise shard.damage from None
        if layout.checks is not None and layout.checks[row] != _row_check(key, values):
            raise shard.damage
        return values
