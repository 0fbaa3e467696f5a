"""A value for each ID, such as its caption or its concepts."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from raycap.corpus.columnar.arrays import BATCH, encoded, positions, texts
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.columnar.unknown import partly_known, unknown_in

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Cells(Protocol[T_co]):
    """Values by their row."""

    def one(self, row: int) -> T_co: ...

    def at(self, rows: np.ndarray) -> Sequence[T_co]: ...


@dataclass(frozen=True)
class Lists(Generic[T]):
    """A list for each row, whose items are rows of `items`."""

    offsets: np.ndarray
    codes: np.ndarray
    items: Cells[T]
    unknown: "Lists[T] | None" = None
    """The labels of each row that are not known to be absent either."""

    @staticmethod
    def of(lists: Sequence[Sequence[str]]) -> "Lists[str]":
        unknown = [sorted(unknown_in(row)) for row in lists] if any(map(unknown_in, lists)) else []
        names, codes = encoded(texts(chain.from_iterable(chain(lists, unknown))))
        offsets, items = np.cumsum([0, *map(len, lists)]), Names(names)
        rest = Lists(np.cumsum([0, *map(len, unknown)]), codes[offsets[-1] :], items) if unknown else None
        return Lists(offsets, codes[: offsets[-1]], items, rest)

    def one(self, row: int) -> list[T]:
        codes = self.codes[self.offsets.item(row) : self.offsets.item(row + 1)]
        listed = list(map(self.items.one, codes.tolist()))
        return partly_known(listed, self.unknown.one(row)) if self.unknown else listed

    def at(self, rows: np.ndarray) -> list[list[T]]:
        starts, lengths = self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]
        bounds = np.append(0, np.cumsum(lengths))
        flat = list(
            self.items.at(self.codes[np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1])])
        )
        lists = [flat[start:end] for start, end in pairwise(bounds.tolist())]
        return list(map(partly_known, lists, self.unknown.at(rows))) if self.unknown else lists


class Names(list[str]):
    """A vocabulary, whose strings all its lists share."""

    def one(self, row: int) -> str:
        return self[row]

    def at(self, rows: np.ndarray) -> list[str]:
        return list(map(self.__getitem__, rows.tolist()))


class Column(Mapping[str, T]):
    """Reads like a dict. The columns of a split share its IDs, and those of its subsets share the cells."""

    def __init__(
        self, ids: Texts, cells: Cells[T], rows: np.ndarray | None = None, order: np.ndarray | None = None
    ) -> None:
        self.ids, self.cells = ids, cells
        self.rows = np.arange(len(ids), dtype=np.int32) if rows is None else rows
        """Each ID's row among the cells, or -1 if it has no value."""
        if order is None:
            order = self.rows if rows is None else np.flatnonzero(rows >= 0).astype(np.int32)
        self.order = order
        """The places of the IDs that have a value, in the order in which they are iterated."""

    @staticmethod
    def of(values: Mapping[str, Any]) -> "Column[Any]":
        """Of texts, or of lists of them."""
        if isinstance(values, Column):
            return values
        given = list(values.values())
        cells: Cells[Any] = Texts(given) if all(isinstance(each, str) for each in given) else Lists.of(given)
        return Column(Texts(values), cells)

    def __len__(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[str]:
        return _each(self.ids, self.order)

    def __getitem__(self, key: str) -> T:
        if (row := self._row(key)) < 0:
            raise KeyError(key)
        return self.cells.one(row)

    def __contains__(self, key: object) -> bool:
        return self._row(key) >= 0

    def __or__(self, other: Mapping[str, T]) -> dict[str, T]:
        return dict(chain(self.items(), other.items()))

    def __ror__(self, other: Mapping[str, T]) -> dict[str, T]:
        return dict(chain(other.items(), self.items()))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} IDs>"

    def values(self) -> ValuesView[T]:
        return _Values(self)

    def items(self) -> ItemsView[str, T]:
        return _Items(self)

    def run(self, start: int, stop: int) -> list[T | None]:
        """The values of `ids[start:stop]`, with None for an ID that has none."""
        rows = self.rows[start:stop]
        found = iter(self.cells.at(rows[rows >= 0]))
        return [next(found) if has else None for has in (rows >= 0).tolist()]

    def aligned(self) -> Iterator[T | None]:
        """The value of each of the IDs, or None."""
        return chain.from_iterable(self.run(start, start + BATCH) for start in range(0, len(self.ids), BATCH))

    def lacking(self) -> list[str]:
        """The IDs that have no value."""
        return self.ids.at(np.flatnonzero(self.rows < 0))

    def moved_to(self, ids: Texts, places: np.ndarray | None = None) -> "Column[T]":
        """The values of these IDs, in the order that they had. `places` has each own ID's among them."""
        places = positions(self.ids.array, ids.array) if places is None else places
        kept = self.order[places[self.order] >= 0]
        rows = np.full(len(ids), -1, np.int32)
        rows[places[kept]] = self.rows[kept]
        # A table that is in the order of its IDs needs one array for all three.
        order = places if np.array_equal(places[kept], places) else places[kept]
        return Column(ids, self.cells, order if np.array_equal(rows, order) else rows, order)

    def copied(self: "Column[str]") -> "Column[str]":
        """The same texts, without the cells that only other columns use."""
        used, rows = np.unique(np.append(self.rows, -1), return_inverse=True)
        return Column(self.ids, Texts(self.cells.at(used[1:])), (rows[:-1] - 1).astype(np.int32), self.order)

    def _row(self, key: object) -> int:
        place = self.ids.find(key)
        return -1 if place < 0 else int(self.rows.item(place))


def _each(cells: Cells[T], rows: np.ndarray) -> Iterator[T]:
    return chain.from_iterable(cells.at(rows[start : start + BATCH]) for start in range(0, len(rows), BATCH))


class _Values(ValuesView[T]):
    _mapping: Column[T]

    def __iter__(self) -> Iterator[T]:
        return _each(self._mapping.cells, self._mapping.rows[self._mapping.order])


class _Items(ItemsView[str, T]):
    _mapping: Column[T]

    def __iter__(self) -> Iterator[tuple[str, T]]:
        return zip(self._mapping, self._mapping.values(), strict=True)


def _with_unknown(row: list[str]) -> Any:
    return {"present": row, "unknown": sorted(unknown)} if (unknown := unknown_in(row)) else row


def as_json(value: Iterable[Any]) -> Any:
    """For the `default` of `json.dumps`: a column is written as a dict, and texts as a list."""
    if isinstance(value, Column):
        if isinstance(value.cells, Lists) and value.cells.unknown:
            return {key: _with_unknown(row) for key, row in value.items()}
        return dict(value.items())
    if isinstance(value, Texts):
        return list(value)
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
