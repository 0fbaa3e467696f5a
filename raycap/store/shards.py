"""A split's rows, shard by shard: arrays as safetensors, and lists of text as Parquet."""

import json
import math
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load, save

from raycap.store.folder import Folder

_TYPES = {"U8": np.uint8, "F16": np.float16, "F32": np.float32}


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
            self.folder.write(self.name, save({"values": values}, {"ids": json.dumps(rows.ids)}))

    def read(self) -> Rows:
        content = self.folder.read(self.name)
        if self.is_text:
            columns = parquet_columns(content)
            return Rows(columns["ID"], columns["values"])
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return Rows(json.loads(header["__metadata__"]["ids"]), load(content)["values"])


def parquet_bytes(columns: dict[str, Any]) -> bytes:
    import pyarrow as pa
    from pyarrow import parquet

    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table(columns), sink)
    return bytes(sink.getvalue())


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
        start = 8 + int.from_bytes(shard.folder.read(shard.name, 0, 8), "little")
        header = json.loads(shard.folder.read(shard.name, 8, start))
        values = header["values"]
        dtype = np.dtype(_TYPES[values["dtype"]])
        return _Layout(json.loads(header["__metadata__"]["ids"]), start, values["shape"][1:], dtype)

    def read(self, keys: Sequence[str]) -> np.ndarray:
        paths, starts, ends = [], [], []
        for key in keys:
            shard, layout, row = self.places[key]
            size = math.prod(layout.shape) * layout.dtype.itemsize
            paths.append(f"{shard.folder.path}/{shard.name}")
            starts.append(layout.start + row * size)
            ends.append(starts[-1] + size)
        pieces = shard.folder.fs.cat_ranges(paths, starts, ends, on_error="raise")
        return np.stack([np.frombuffer(piece, layout.dtype).reshape(layout.shape) for piece in pieces])
