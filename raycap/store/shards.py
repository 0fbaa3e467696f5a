"""A split's rows, shard by shard: arrays as safetensors, and lists of text as Parquet.

On S3, reading a shard takes two requests, and writing one takes two, of which one checks the lease. Training
asks once for each shard's header, and then once for each 16 MiB that a node caches, or for each row that it
does not.
"""

import hashlib
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load, save

from raycap.files import is_local
from raycap.records import Candidate
from raycap.storage_retries import patiently
from raycap.store import checksums
from raycap.store.checksums import Damaged
from raycap.store.folder import Folder
from raycap.store.shard_cache import ShardCache

REJECTS = ".rejects.json"
_SHARD = re.compile(r"([0-9]{6,})\.(safetensors|parquet)")
_TYPES = {"U8": np.uint8, "F16": np.float16, "F32": np.float32}
# Enough for the header of a shard of the usual size, which then takes one request.
_HEAD = 2**15
_DOWNLOADS = 8
_LENT = "lent"
# Up to so many rows are fetched one by one, and more by reading their shard whole.
_FEW_ROWS = 8
_OPENING_CACHE = Lock()


class Rows(NamedTuple):
    ids: list[str]
    values: Any
    """An array with a row for each ID, or a list of strings for each."""

    def take(self, ids: Sequence[str]) -> "Rows":
        place = {key: row for row, key in enumerate(self.ids)}
        rows = [place[key] for key in ids]
        is_list = isinstance(self.values, list)
        return Rows(list(ids), [self.values[row] for row in rows] if is_list else self.values[rows])


def joined(inputs: Sequence[Rows]) -> list[Rows]:
    """Lined up by ID, with the images that every input has. One that is missing was rejected."""
    if all(rows.ids == inputs[0].ids for rows in inputs[1:]):
        return list(inputs)
    shared = set(inputs[0].ids).intersection(*(rows.ids for rows in inputs[1:]))
    ids = [key for key in inputs[0].ids if key in shared]
    return [rows if rows.ids == ids else rows.take(ids) for rows in inputs]


class Shard(NamedTuple):
    folder: Folder
    number: int
    is_text: bool

    @property
    def name(self) -> str:
        return f"{self.number:06}.{'parquet' if self.is_text else 'safetensors'}"

    @property
    def rejects_name(self) -> str:
        return f"{self.number:06}{REJECTS}"

    def note_rejects(self, reasons: Mapping[str, str]) -> None:
        self.folder.write(self.rejects_name, json.dumps(reasons).encode())

    def write(self, rows: Rows) -> None:
        if len(rows.ids) != len(rows.values):
            raise ValueError(f"{len(rows.ids)} images went in, and {len(rows.values)} rows came out.")
        if self.is_text:
            import pyarrow as pa

            columns = {
                "ID": pa.array(rows.ids, pa.string()),
                "values": pa.array(rows.values, pa.list_(pa.string())),
            }
            if Candidate in set(map(type, chain(*rows.values))):
                for name, kind in (("score", pa.float64()), ("is_cut", pa.bool_())):
                    marks = [[getattr(text, name, None) for text in row] for row in rows.values]
                    columns[name] = pa.array(marks, pa.list_(kind))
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
        return stored if isinstance(stored := self._stored(), Rows) else self._gathered(stored)

    def ids(self) -> list[str]:
        """Without its values."""
        if self.is_text:
            return parquet_columns(self._content(), ["ID"])["ID"]
        return list(self.holders())

    def _content(self) -> bytes:
        try:
            # Past a result's own check, because a shard is also read through a plain folder.
            content = Folder.read(self.folder, self.name)
        except FileNotFoundError:
            raise self.damage from None
        if not checksums.is_intact(self.name, content):
            raise self.damage
        return content

    def _stored(self) -> Rows | dict[str, "Shard"]:
        """For a shard that has borrowed its rows, their holders."""
        content = self._content()
        if self.is_text:
            columns = parquet_columns(content)
            if "score" in columns:
                marked = zip(columns["values"], columns["score"], columns["is_cut"], strict=True)
                columns["values"] = [list(map(Candidate, *row)) for row in marked]
            return Rows(columns["ID"], columns["values"])
        about = checksums.header_of(content)["__metadata__"]
        if _LENT in about:
            return self._holders(about)
        return Rows(json.loads(about["ids"]), load(content)["values"])

    def borrow(self, holders: Mapping[str, "Shard"]) -> None:
        """Store, in place of an array's rows, the shard of the same store in which each lies."""
        places = json.dumps({key: [each.folder.name, each.number] for key, each in holders.items()})
        content = save({}, {_LENT: places, "ids_crc32": _ids_check(places)})
        self.folder.write(self.name, checksums.sealed_tensors(content))

    def holders(self) -> dict[str, "Shard"]:
        """For each row of an array, the shard that has its values. Only the header is read."""
        try:
            about = self.header()[1]["__metadata__"]
            return self._holders(about) if _LENT in about else dict.fromkeys(json.loads(about["ids"]), self)
        except (FileNotFoundError, ValueError, LookupError):
            raise self.damage from None

    def held_ids(self) -> set[str]:
        """Of the rows whose values are in this very file."""
        return {key for key, holder in self.holders().items() if holder is self}

    def checked_holders(self, held_ids: Callable[["Shard"], set[str]] = held_ids) -> dict[str, "Shard"]:
        """A holder that has lost a row, or that has since borrowed it too, makes this shard damaged."""
        holders = self.holders()
        try:
            held = {holder: held_ids(holder) for holder in set(holders.values()) if holder is not self}
        except Damaged:
            raise self.damage from None
        if any(key not in held[holder] for key, holder in holders.items() if holder is not self):
            raise self.damage
        return holders

    def header(self) -> tuple[int, dict[str, Any]]:
        """Where its values start, and what comes before."""
        head = self.folder.read(self.name, 0, _HEAD)
        start = checksums.header_size(head)
        return start, checksums.header_of(
            head if start <= len(head) else self.folder.read(self.name, 0, start)
        )

    def _holders(self, about: Mapping[str, str]) -> dict[str, "Shard"]:
        if about.get("ids_crc32") != _ids_check(about[_LENT]):
            raise self.damage
        store = self.folder.parent.address
        return {
            key: Shard(_folder(f"{store}/{name}"), number, False)
            for key, (name, number) in json.loads(about[_LENT]).items()
        }

    def _gathered(self, holders: Mapping[str, "Shard"]) -> Rows:
        found: dict[str, np.ndarray] = {}
        try:
            for holder, count in Counter(holders.values()).items():
                keys = [key for key in holders if holders[key] == holder]
                found.update(zip(keys, holder._held(keys, count > _FEW_ROWS), strict=True))
        except (Damaged, KeyError):
            # Only this shard's result belongs to the job, and can be computed again.
            raise self.damage from None
        return Rows(list(holders), np.stack([found[key] for key in holders]))

    def _held(self, keys: Sequence[str], whole: bool) -> Any:
        """A holder's own pointers are never followed, since they may lead in a circle."""
        if whole and isinstance(stored := self._stored(), Rows):
            return stored.take(keys).values
        if not whole and not (reader := RowReader([self])).lent:
            return reader.read(keys)
        raise self.damage

    @property
    def damage(self) -> Damaged:
        return Damaged(self.folder.address, self.name)


# Shards are equal only if they have the same folder object.
_folder = lru_cache(4096)(Folder)


def shards_among(folder: Folder, names: Iterable[str]) -> list[Shard]:
    found = filter(None, map(_SHARD.fullmatch, sorted(names)))
    return [Shard(folder, int(each[1]), each[2] == "parquet") for each in found]


def is_lent(content: bytes) -> bool:
    return _LENT in checksums.header_of(content).get("__metadata__", ())


def _each(values: np.ndarray) -> list[np.ndarray]:
    return [values[row, ...] for row in range(len(values))]


def _row_check(key: str, row: np.ndarray) -> int:
    """It covers how the bytes are read, too, which a ranged read takes from the header."""
    return zlib.crc32(row.tobytes(), zlib.crc32(f"{key} {_type_name(row.dtype)} {row.shape}".encode()))


@cache
def _type_name(dtype: np.dtype) -> str:
    """NumPy takes longer to spell it than a small row's checksum takes."""
    return str(dtype)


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


def parquet_columns(content: bytes, names: list[str] | None = None) -> dict[str, list[Any]]:
    import pyarrow as pa
    from pyarrow import parquet

    return dict(parquet.ParquetFile(pa.BufferReader(content)).read(names).to_pydict())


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

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def span(self, row: int) -> tuple[int, int]:
        return self.start + row * self.row_bytes, self.start + (row + 1) * self.row_bytes


class RowReader:
    """Reads single rows of array shards by ID, with ranged reads. It holds the IDs and no values.

    From its second read on, it copies each remote shard that it touches to the node's disk.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        with ThreadPoolExecutor(16) as pool:
            own = dict(zip(shards, pool.map(self._layout, shards), strict=True))
            lent = {shard: each for shard, each in own.items() if isinstance(each, dict)}
            self._borrowers = {holder: shard for shard, each in lent.items() for holder in each.values()}
            held = dict(zip(self._borrowers, pool.map(self._lent_layout, self._borrowers), strict=True))
        rows = {shard: {key: row for row, key in enumerate(each.ids)} for shard, each in held.items()}
        self.places: dict[str, tuple[Shard, _Layout, int]] = {}
        for shard, found in own.items():
            if isinstance(found, _Layout):
                held[shard] = found
                self.places |= {key: (shard, found, row) for row, key in enumerate(found.ids)}
            elif all(key in rows[holder] for key, holder in found.items()):
                self.places |= {
                    key: (holder, held[holder], rows[holder][key]) for key, holder in found.items()
                }
            else:
                raise shard.damage
        self.lent = {key: shard for shard, each in lent.items() for key in each}
        self._remote = [(shard, layout) for shard, layout in held.items() if not is_local(shard.folder.fs)]
        self._numbers = {shard: number for number, (shard, _) in enumerate(self._remote)}
        self._has_read = False
        self._cache: ShardCache | None = None

    def _lent_layout(self, holder: Shard) -> _Layout:
        with suppress(Damaged):
            if isinstance(layout := self._layout(holder), _Layout):
                return layout
        raise self._borrowers[holder].damage

    @staticmethod
    def _layout(shard: Shard) -> _Layout | dict[str, Shard]:
        """For a shard that has borrowed its rows, their holders."""
        try:
            start, header = shard.header()
            if _LENT in header["__metadata__"]:
                return shard._holders(header["__metadata__"])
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
        rows = self._cached(keys) if self._remote and self._has_read else {}
        self._has_read = True
        if missing := [key for key in keys if key not in rows]:
            rows |= zip(missing, self._ranged(missing), strict=True)
        return np.stack([rows[key] for key in keys])

    def _ranged(self, keys: Sequence[str]) -> list[np.ndarray]:
        paths, starts, ends = [], [], []
        for key in keys:
            shard, layout, row = self.places[key]
            start, end = layout.span(row)
            paths.append(f"{shard.folder.path}/{shard.name}")
            starts.append(start)
            ends.append(end)
        # A range that fails here is asked for again on its own, which waits out an outage.
        pieces = patiently(
            f"read {shard.folder.address}",
            lambda: shard.folder.fs.cat_ranges(paths, starts, ends, on_error="return"),
        )
        return [self._row(*each) for each in zip(keys, pieces, starts, ends, strict=True)]

    def _cached(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        """Those of the rows that the cache has room for, and that no other reader is still copying."""
        cache, rows = self._opened_cache(), {}
        numbers = {key: self._numbers.get(self.places[key][0], -1) for key in keys}

        def copy(number: int) -> None:
            shard = self._remote[number][0]
            with suppress(FileNotFoundError):
                cache.fill(number, lambda start, end: shard.folder.read(shard.name, start, end))

        if claimed := [number for number in set(numbers.values()) if cache.claim(number)]:
            with ThreadPoolExecutor(_DOWNLOADS) as pool:
                list(pool.map(copy, claimed))
        for key, number in numbers.items():
            _, layout, row = self.places[key]
            if (piece := cache.read(number, *(span := layout.span(row)))) is not None:
                # Only the store's own bytes can show that the store is damaged.
                with suppress(Damaged):
                    rows[key] = self._row(key, piece, *span)
        return rows

    def _opened_cache(self) -> ShardCache:
        with _OPENING_CACHE:
            if self._cache is None:
                key = hashlib.sha256()
                for shard, layout in self._remote:
                    key.update(f"{shard.folder.address}/{shard.name} {layout[:-1]}".encode())
                    key.update(b"" if layout.checks is None else layout.checks.tobytes())
                sizes = [layout.span(len(layout.ids))[0] for _, layout in self._remote]
                self._cache = ShardCache(key.hexdigest()[:32], sizes)
            return self._cache

    def _row(self, key: str, piece: bytes | Exception, start: int, end: int) -> np.ndarray:
        shard, layout, row = self.places[key]
        try:
            content = shard.folder.read(shard.name, start, end) if isinstance(piece, Exception) else piece
            values = np.frombuffer(content, layout.dtype).reshape(layout.shape)
        except (FileNotFoundError, ValueError):
            raise self.lent.get(key, shard).damage from None
        if layout.checks is not None and layout.checks[row] != _row_check(key, values):
            raise self.lent.get(key, shard).damage
        return values
