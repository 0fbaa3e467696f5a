"""Reads a user's matrix of numbers with named rows and columns: Parquet, NumPy's .npz, or text."""

import csv
from collections import Counter
from itertools import chain, islice, pairwise
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from raycap.corpus.tables.columns import ID_HEADERS
from raycap.corpus.tables.rows import DELIMITERS, HEADER_LINES, open_text
from raycap.errors import InputError, sample
from raycap.files import Place, locate, reading


class Matrix(NamedTuple):
    rows: list[str]
    columns: list[str]
    values: np.ndarray


def read_matrix(place: Place) -> Matrix:
    """The rows are named by the column `ID`, or else by the first column."""
    name = str(place).lower()
    read = _from_parquet if name.endswith(".parquet") else _from_npz if name.endswith(".npz") else _from_text
    with reading(place):
        rows, columns, values = read(place)
    if values.shape != (len(rows), len(columns)) or not values.size:
        raise InputError(
            f"{place} has {len(rows):,} row names, {len(columns):,} column names and {values.shape} numbers."
        )
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise InputError(f"{place} has no finite number for {rows[row]} and {columns[column]}.")
    return Matrix([row.strip() for row in rows], [column.strip() for column in columns], values)


def require_distinct(names: list[str], what: str, place: Place) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{place} has these {what} more than once: {sample(repeated)}.")


def _key_column(names: list[str]) -> int:
    return next((at for at, name in enumerate(names) if name.strip().lower() in ID_HEADERS), 0)


def _from_parquet(place: Place) -> Matrix:
    import pyarrow as pa
    from pyarrow import parquet

    fs, path = locate(place)
    try:
        with fs.open(path, "rb") as file:
            table = parquet.ParquetFile(file).read()
        key = _key_column(table.column_names)
        rows, table = table.column(key).cast(pa.string()).fill_null("").to_pylist(), table.remove_column(key)
        values = np.array([column.cast(pa.float32(), safe=False).to_numpy() for column in table.columns]).T
    except MemoryError:  # Arrow's is an ArrowException too.
        raise
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {place} as IDs and numbers: {error}") from error
    return Matrix(rows, table.column_names, values)


def _from_npz(place: Place) -> Matrix:
    fs, path = locate(place)
    try:
        with fs.open(path, "rb") as file:
            arrays = np.load(file, allow_pickle=False)
            ids, cuis = (arrays[name].astype(str).ravel().tolist() for name in ("ids", "cuis"))
            return Matrix(ids, cuis, arrays["scores"].astype(np.float32, copy=False))
    except (KeyError, IndexError, ValueError, BadZipFile) as error:
        raise InputError(f"{place} must hold the plain arrays ids, cuis and scores: {error}") from error


def _from_text(place: Place) -> Matrix:
    with open_text(place) as file:
        head = list(islice(file, HEADER_LINES))
        first, delimiter = _find_header(place, head)
        reader = csv.reader(chain(head[first:], file), delimiter=delimiter)
        names = next(reader)
        key, rows, values = _key_column(names), [], []
        kept = [at for at, name in enumerate(names) if at != key and name.strip()]
        for fields in reader:
            if not "".join(fields).strip():
                continue
            try:
                if "".join(fields[len(names) :]).strip():
                    raise IndexError
                values.append(np.array([fields[at].replace(",", ".") for at in kept], np.float32))
                rows.append(fields[key])
            except (ValueError, IndexError):
                line = first + reader.line_num
                raise InputError(
                    f"{place}, line {line}: expected a name and {len(kept):,} numbers."
                ) from None
    return Matrix(rows, [names[at] for at in kept], np.array(values, np.float32))


def _find_header(place: Place, head: list[str]) -> tuple[int, str]:
    """The header is the line above the first row of numbers, which passes over a title."""
    filled = [number for number, line in enumerate(head) if line.strip(DELIMITERS + " \r\n")]
    for above, below in pairwise(filled):
        delimiter = max(DELIMITERS, key=head[above].count)
        fields = [field for field in next(csv.reader([head[below]], delimiter=delimiter)) if field.strip()]
        if delimiter in head[above] and sum(map(_is_number, fields)) >= max(1, len(fields) - 1):
            return above, delimiter
    raise InputError(
        f"{place} has no header with rows of numbers below it in its first {HEADER_LINES} lines."
    )


def _is_number(field: str) -> bool:
    try:
        float(field.replace(",", "."))
    except ValueError:
        return False
    return True
