"""Holds a table's other columns in memory, and gives them as the rows that a text table would have."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from raycap.corpus.columnar.arrays import BATCH, numbers, texts
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.tables.concept_cells import MISSING
from raycap.corpus.tables.rows import MAX_FIELD, Held, Row, Rows, Wanted, cell_text
from raycap.errors import InputError

_LISTS = (list, tuple, set, np.ndarray)


@dataclass(frozen=True, eq=False)
class Parsed(Held):
    columns: pa.Table
    """As `text_column` gives them."""
    header: list[str]
    lines: Sequence[int]
    files: list[ImageFile]
    notes: Sequence[str]
    has_studies: bool

    def rows(self, wanted: Wanted) -> Rows:
        names = self.columns.column_names
        at = wanted.match(self, 1, names) or wanted.located(names)
        for role, position in ((role, position) for role, each in at.items() for position in each):
            kind = self.columns.field(position).type
            if pa.types.is_binary(kind):
                raise InputError(f"{self}: the column '{names[position]}' holds neither text nor numbers.")
            if pa.types.is_list(kind) and role == "captions":
                raise InputError(f"{self}: '{names[position]}' holds lists, where one caption should stand.")
        return Rows(self.header, names, at, self._rows(at.get("concepts", ())), self.notes)

    def _rows(self, labels: Sequence[int]) -> Iterator[Row]:
        def cells(batch: pa.RecordBatch) -> Iterator[list[str]]:
            for at, column in enumerate(batch.columns):
                is_listed = at in labels and pa.types.is_list(column.type)
                yield cells_of(column, MISSING if is_listed else "")

        rows = (row for batch in self.columns.to_batches(BATCH) for row in zip(*cells(batch), strict=True))
        return zip(self.lines, map(list, rows), strict=True)


def text_column(values: Sequence[Any]) -> pa.Array:
    """Texts or lists of texts. Nulls where all are blank, and of the type bytes for anything else."""
    with suppress(TypeError, UnicodeError):
        if any(isinstance(value, _LISTS) for value in values):
            lists = list(map(_items, values))
            offsets = numbers(np.cumsum([0, *map(len, lists)], dtype=np.int32))
            is_null = numbers(np.array([value is None or isinstance(value, float) for value in values]))
            return pa.ListArray.from_arrays(offsets, texts(chain.from_iterable(lists)), mask=is_null)
        cells = list(map(_text, values))
        return texts(cells) if any(cells) else pa.nulls(len(cells))
    return pa.nulls(len(values), pa.binary())


def cells_of(column: pa.Array | pa.ChunkedArray, null: str = "") -> list[str]:
    if pa.types.is_large_string(column.type) and not column.null_count:
        return list(column.to_pylist())
    return [null if value is None else cell_text(value) for value in column.to_pylist()]


def _text(value: Any) -> str:
    if isinstance(value, _LISTS):
        raise TypeError
    if isinstance(value, bytes) and len(value) > MAX_FIELD:
        raise TypeError
    return cell_text(value.item() if isinstance(value, np.floating) else value)


def _items(value: Any) -> list[str]:
    if not isinstance(value, _LISTS):
        value = [_text(value)]
    first = next(iter(value), None)
    if isinstance(first, float | np.floating) and first == first:
        raise TypeError
    # ROCOv2's copy on the hub has ["nan"] for no concepts.
    items = [text for text in map(_text, value) if text not in ("", "nan")]
    return sorted(items) if isinstance(value, set) else items
