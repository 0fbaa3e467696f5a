"""Moves between Python, NumPy and Arrow by buffers.

`pa.array`, `pa.scalar` and `to_numpy` import pandas, which takes longer than opening a small corpus.
"""

import ctypes
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

T = TypeVar("T")

BATCH = 1024


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, BATCH)), [])


class TextBuilder:
    """Gathers a column of text, of which only one batch is ever Python strings."""

    def __init__(self) -> None:
        self._bytes, self._lengths = bytearray(), array("I", [0])

    def extend(self, values: Iterable[str]) -> None:
        encoded = list(map(str.encode, values))
        self._bytes += b"".join(encoded)
        self._lengths.fromlist(list(map(len, encoded)))

    def finish(self) -> pa.Array:
        return from_bytes(self._bytes, np.cumsum(self._lengths, dtype=np.int64))


def from_bytes(content: bytearray | np.ndarray, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def to_bytes(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The UTF-8 of all the strings, and the offsets at which they start and end."""
    _, offsets, content = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return np.frombuffer(content or b"", np.uint8), bounds


def texts(values: Iterable[str]) -> pa.Array:
    builder = TextBuilder()
    for batch in batches(values):
        builder.extend(batch)
    return builder.finish()


def numbers(values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    kind = pa.from_numpy_dtype(values.dtype)
    content = _bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(kind, len(values), [None if valid is None else _bits(valid), content])


def in_numpy(values: pa.Array) -> np.ndarray:
    """Of an array with no nulls."""
    if pa.types.is_boolean(values.type):
        return in_numpy(values.cast(pa.uint8())).view(bool)
    return np.from_dlpack(values)


def taken(values: pa.Array, rows: np.ndarray) -> pa.Array:
    """Null where the row is -1."""
    return values.take(numbers(rows, rows >= 0 if rows.min(initial=0) < 0 else None))


def positions(values: pa.Array, among: pa.Array) -> np.ndarray:
    """Where each value is, or -1."""
    if values.equals(among):
        return np.arange(len(values), dtype=np.int32)
    return in_numpy(pc.coalesce(pc.index_in(values, among), numbers(np.array([-1], np.int32))[0]))


def matching(strings: pa.Array, pattern: str) -> np.ndarray:
    """Whether each has a match of the pattern, which is in RE2's syntax."""
    return in_numpy(pc.match_substring_regex(strings, pattern))


def encoded(strings: pa.Array) -> tuple[list[str], np.ndarray]:
    """The distinct strings as they first come, and each string's place among them."""
    coded = strings.dictionary_encode()
    return coded.dictionary.to_pylist(), in_numpy(coded.indices)


def _bits(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def release_unused() -> None:
    """Arrow and the C library keep the memory that they worked in, which is more than the tables take."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
