"""Lets a command take a table from memory, by writing a copy of it where the workers can read it."""

import csv
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import StringIO
from os import PathLike
from typing import Any

import pyarrow as pa

from raycap.corpus.image_tables.batches import columns_of, stacked, values_of
from raycap.corpus.image_tables.copies import Copier, shown_as, write_rows
from raycap.corpus.layouts.file_roles import ALIASES, NAME_TABLES
from raycap.corpus.tables.columns import USUAL, Columns
from raycap.corpus.tables.rows import cell_text
from raycap.engine.cluster.runtime import Runtime
from raycap.errors import InputError
from raycap.files import Place, is_local
from raycap.job.spec.schema import validate
from raycap.job.workspace import JobSource, job_document
from raycap.storage_retries import StorageError, hurried
from raycap.store.folder import Folder

Table = Any
"""An Arrow, pandas, Hugging Face or Ray Data table, or a mapping from the splits' names to such tables."""

COPY = "table"
_OF_A_COPY = re.compile(r"table-[0-9a-f]{20}\.[a-z]+")
_ROWS_AT_ONCE = 1024


@contextmanager
def as_place(
    given: Place | Table, out: Place, columns: Columns = USUAL, address: str | None = None, keep: bool = True
) -> Iterator[Any]:
    """The address of a table's copy in the folder `out`. Paths, and lists of them, stay as they are.

    Once the command has succeeded, earlier copies are removed. Without `keep`, this one is instead.
    """
    if not is_table(given):
        yield given
        return
    (parent := Folder(out)).require_no_file()
    folder, is_new = parent / COPY, is_local(parent.fs) and not os.path.exists(parent.path)
    kept = folder.names()
    try:
        names = _copy(given, folder, columns, address)
        try:
            yield f"{folder.address}/{names[0]}"
        except BaseException as error:
            # A command that was stopped will be run again, and one that was refused needs another table.
            kept |= set(names) if keep and not isinstance(error, InputError) else set()
            raise
        kept = set(names) if keep else kept
    finally:
        with hurried(), suppress(StorageError):
            for name in filter(_OF_A_COPY.fullmatch, folder.names() - kept):
                folder.unlink(name)
            folder.prune()
            if is_new and not parent.names():
                parent.prune()


@contextmanager
def job_with_data(
    job: JobSource,
    data: Place | Table | None,
    overrides: Mapping[str, Any] | None,
    store: Place | None,
    out: Place,
    address: str | None,
    keep: bool,
) -> Iterator[dict[str, Any]]:
    """`job_document`, for data that may be a table."""
    if not is_table(data):
        yield job_document(job, data, overrides, store)
        return
    document = job_document(job, None, overrides, store)
    with as_place(data, out, validate(document).columns, address, keep) as place:
        yield document | {"data": place}


def is_table(given: object) -> bool:
    if given is None or isinstance(given, str | PathLike):
        return False
    is_known = _is(given, "ray.data", "Dataset") or _is(given, "datasets", "Dataset", "IterableDataset")
    return is_known or _is(given, "pandas", "DataFrame") or isinstance(given, Mapping) or _is_arrow(given)


def _is(given: object, module: str, *classes: str) -> bool:
    """A library that has not been imported has made no table."""
    return module in sys.modules and isinstance(
        given, tuple(getattr(sys.modules[module], each) for each in classes)
    )


def _is_arrow(given: object) -> bool:
    """Polars and DuckDB give their tables in Arrow's form too. One column of paths is no table."""
    is_column = isinstance(given, pa.ChunkedArray) or type(given).__name__ == "Series"
    return hasattr(given, "__arrow_c_stream__") and not is_column


def _copy(given: Table, folder: Folder, columns: Columns, address: str | None) -> list[str]:
    tables, label_names = _by_split(given) if isinstance(given, Mapping) else ({"": given}, "")

    def write(name: str, content: bytes) -> None:
        if not folder.exists(name):
            folder.write(name, content)

    parts = []
    for split, table in tables.items():
        own = _copied(table, Copier(write, columns, split, os.getcwd()), address)
        if not any(map(len, own)):
            raise InputError(f"There are no rows in {shown_as(split)}.")
        parts += own
    return write_rows(write, stacked(parts, "the table"), label_names)


def _by_split(given: Mapping[Any, Table]) -> tuple[dict[str, Table], str]:
    """And the labels' names, as the text of a cui_mapping.csv."""
    tables, label_names = dict[str, Table](), ""
    for key, table in given.items():
        name = ALIASES.get(str(key).lower(), str(key))
        if (
            name not in (*ALIASES, *NAME_TABLES)
            or name in tables
            or isinstance(table, Mapping)
            or not is_table(table)
        ):
            raise InputError(
                f"A mapping of tables takes one table each under train, valid, test and {NAME_TABLES[0]}, "
                f"and has a {type(table).__name__} under '{key}'."
            )
        if name in NAME_TABLES:
            label_names = _as_csv(table)
        else:
            tables[name] = table
    if not tables:
        raise InputError("The mapping has no table under train, valid or test.")
    return tables, label_names


def _as_csv(table: Table) -> str:
    writer = csv.writer(text := StringIO())
    for number, batch in enumerate(map(columns_of, _batches(table))):
        writer.writerows([list(batch)] * (not number))
        writer.writerows(zip(*(map(cell_text, values_of(each)) for each in batch.values()), strict=True))
    return text.getvalue()


def _copied(table: Table, copier: Copier, address: str | None) -> list[pa.Table]:
    if not _is(table, "ray.data", "Dataset"):
        return list(map(copier, _batches(table)))
    from raycap.engine.given_datasets import of_each_block

    with Runtime(address) as runtime:
        runtime.libraries = []
        runtime.start()
        return of_each_block(table, copier)


def _batches(table: Table) -> Iterator[Any]:
    if _is(table, "pandas", "DataFrame"):
        named = [name for name in table.index.names if name is not None and name not in table.columns]
        yield table.reset_index(named) if named else table
    elif _is(table, "datasets", "Dataset", "IterableDataset"):
        described = table.features.arrow_schema.metadata if table.features else None
        for batch in table.with_format("arrow").iter(_ROWS_AT_ONCE):
            yield batch.replace_schema_metadata(described)
    elif _is(table, "ray.data", "Dataset"):
        yield from table.iter_batches(batch_size=_ROWS_AT_ONCE)
    else:
        yield from [table] if isinstance(table, pa.Table) else pa.RecordBatchReader.from_stream(table)
