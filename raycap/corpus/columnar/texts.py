"""A list of strings, such as a split's IDs, that takes little more memory than their text."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import eq
from typing import Any, overload

import numpy as np
import pyarrow as pa

from raycap.corpus.columnar.arrays import BATCH, taken, texts, to_bytes


class Texts(Sequence[str]):
    """Reads like a list, and its slices are lists. `in` and `index` take constant time, or nearly."""

    def __init__(self, values: "pa.Array | Iterable[str]" = ()) -> None:
        given = values.array if isinstance(values, Texts) else values
        self.array: pa.Array = given if isinstance(given, pa.Array) else texts(given)
        self._content, self._offsets = (each.data for each in to_bytes(self.array))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> list[str]: ...
    def __getitem__(self, row: int | slice) -> str | list[str]:
        if isinstance(row, slice):
            return self.at(np.arange(*row.indices(len(self))))
        return self.one(range(len(self))[row])

    def __iter__(self) -> Iterator[str]:
        starts = range(0, len(self), BATCH)
        return chain.from_iterable(self.array.slice(start, BATCH).to_pylist() for start in starts)

    def __contains__(self, value: object) -> bool:
        return self.find(value) >= 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Texts) and len(self) == len(other) and all(map(eq, self, other))

    def __add__(self, other: Iterable[str]) -> list[str]:
        return [*self, *other]

    def __radd__(self, other: Iterable[str]) -> list[str]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"Texts({self[:10]}{', ...' * (len(self) > 10)})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process hashes strings in another way, so it makes its own index.
        return Texts, (self.array,)

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        if start or stop is not None:
            return super().index(value, start, len(self) if stop is None else stop)
        if (row := self.find(value)) < 0:
            raise ValueError(f"{value!r} is not in the list")
        return row

    def one(self, row: int) -> str:
        return str(self._content[self._offsets[row] : self._offsets[row + 1]], "utf-8")

    def at(self, rows: np.ndarray) -> list[str]:
        return list(taken(self.array, rows).to_pylist())

    def find(self, value: object) -> int:
        """The first row that holds the value, or -1."""
        (hashes, rows), wanted = self._index, hash(value)
        place = bisect_left(hashes, wanted)
        while place < len(hashes) and hashes[place] == wanted:
            if self.one(row := rows[place]) == value:
                return row
            place += 1
        return -1

    @cached_property
    def _index(self) -> tuple[memoryview, memoryview]:
        """Sorted hashes and their rows: 12 bytes a string, where a dict with its keys takes over 150."""
        hashes = np.fromiter(map(hash, self), np.int64, len(self))
        rows = np.argsort(hashes, kind="stable").astype(np.int32)
        return hashes[rows].data, rows.data
