"""A folder that Hugging Face's `save_to_disk` wrote. Its Arrow files hold the images as they are."""

import json
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.image_tables.addresses import name_in, whole
from raycap.corpus.image_tables.batches import columns_of, image_column, image_in, other_columns, stacked
from raycap.corpus.image_tables.image_table import ImageTable
from raycap.corpus.image_tables.shards import open_container
from raycap.corpus.image_tables.spans import Span, ending_of
from raycap.corpus.images.signatures import PREAMBLE
from raycap.corpus.layouts.listing import Files, Tree, last
from raycap.corpus.tables.columns import Columns
from raycap.corpus.tables.rows import open_text
from raycap.errors import InputError
from raycap.files import is_local, reading
from raycap.storage_retries import patiently

STATE = "state.json"
DESCRIPTIONS = (STATE, "dataset_info.json", "dataset_dict.json")


def saved_files(tree: Tree, files: Files) -> Files:
    """The Arrow files that each state.json lists. Others beside them are caches, or from an earlier save."""
    found = Files()
    for state in (name for name in files if last(name) == STATE):
        with reading(tree.shown(files[state])), open_text(tree.source(files[state])) as file:
            text = file.read()
        names = []
        with suppress(ValueError, KeyError, TypeError):
            names = [each["filename"] for each in json.loads(text)["_data_files"]]
        for name in (posixpath.join(posixpath.dirname(state), name) for name in names):
            if name not in files:
                raise InputError(f"{tree.shown(files[state])} lists {last(name)}, which is not there.")
            if files[name].inside:
                raise InputError(f"{tree.shown(files[name])} lies in a zip. Unpack the zip.")
            found[name] = files[name]
    return found


def read_saved(fs: Any, path: str, file: ImageFile, columns: Columns) -> ImageTable:
    shown = file.shown(fs)

    def read() -> ImageTable:
        table, parts = ImageTable(path, shown, pa.table({}), [], []), []
        for batch, memory in _batches(fs, file):
            table.held_in = image_column(batch.schema.names, columns, shown)
            parts.append(other_columns(columns_of(batch), table.held_in, columns))
            for span, size, name in _images(batch.column(table.held_in), memory, shown):
                place = whole(name, posixpath.dirname(shown))
                table.images.append(ImageFile(file.path, size, file.stamp, span) if span else place)
                table.names.append(name_in(name))
        table.columns = stacked(parts, shown) if parts else table.columns
        return table

    return patiently(f"read {shown}", read)


def _batches(fs: Any, file: ImageFile) -> Iterator[tuple[pa.RecordBatch, range]]:
    """With each comes the range of memory that the file would fill, if all of it lay as this batch does."""
    shown = file.shown(fs)
    with reading(shown):
        opened = (
            pa.memory_map(file.path) if is_local(fs) else pa.PythonFile(open_container(fs, file.path), "r")
        )
        try:
            with opened:
                messages = pa.ipc.MessageReader.open_stream(opened)
                schema = pa.ipc.read_schema(next(messages))
                for message in messages:
                    start = message.body.address + message.body.size - opened.tell()
                    (batch := pa.ipc.read_record_batch(message, schema)).validate()
                    yield batch, range(start, start + opened.tell())
        except (pa.ArrowException, StopIteration) as error:
            raise InputError(f"{shown} is not a whole Arrow file: {error}") from error


def _images(column: pa.Array, memory: range, shown: str) -> Iterator[tuple[Span | None, int, str]]:
    """Each row's place in the file and its size, if it has bytes, and its path."""
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        items = list(_images(column.values, memory, shown))
        for first, end in pairwise(column.offsets.to_pylist()):
            image_in([None] * (end - first))  # It refuses a row with several.
            yield items[first] if end > first else (None, 0, "")
        return
    fields = {"path" if "string" in str(column.type) else "bytes": column}
    if pa.types.is_struct(column.type):
        fields = dict(zip(column.type.names, column.flatten(), strict=True))
    paths = [image_in(path)[1] for path in fields.get("path", pa.nulls(len(column))).to_pylist()]
    cells = fields.get("bytes", pa.nulls(len(column)))
    if cells.null_count == len(cells):
        yield from ((None, 0, path) for path in paths)
        return
    if not (pa.types.is_binary(cells.type) or pa.types.is_large_binary(cells.type)):
        raise InputError(f"The images of {shown} are of the type {column.type}, and must be bytes or paths.")
    _, offsets, content = cells.buffers()
    if content.size and content.address not in memory:
        raise InputError(f"{shown} is compressed, so its images cannot be read in place.")
    width = np.int32 if pa.types.is_binary(cells.type) else np.int64
    bounds = np.frombuffer(offsets, width, len(cells) + 1, cells.offset * width().nbytes).tolist()
    for (start, end), is_valid, path in zip(
        pairwise(bounds), cells.is_valid().to_pylist(), paths, strict=True
    ):
        if is_valid and end > start:
            ending = ending_of(content[start : min(end, start + PREAMBLE)].to_pybytes())
            yield Span(content.address - memory.start + start, ending), end - start, path
        else:
            yield None, 0, path
