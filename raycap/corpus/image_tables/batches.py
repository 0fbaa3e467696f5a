"""Takes apart a batch of Arrow, pandas or NumPy columns: its images, and the rest as text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from raycap.corpus.extra.tables import plain
from raycap.corpus.image_tables.parsed import text_column
from raycap.corpus.tables.columns import Columns, has
from raycap.corpus.tables.conversations import first_answer, turns_column
from raycap.errors import InputError

# The columns that may hold images, the likeliest first: their content, and then their paths.
_IMAGES = ("image", "img", "images", "imagebytes", "bytes", "jpg", "jpeg", "png")
_PATHS = (
    "imagepath",
    "path",
    "filepath",
    "pathtoimage",
    "imageurl",
    "url",
    "uri",
    "address",
    "filename",
    "file",
)

Batch = Mapping[str, Any]
"""Its columns are Arrow arrays, NumPy arrays or lists."""


def image_columns(header: Sequence[str], columns: Columns) -> list[int]:
    """The positions of the columns that may hold the images or their paths, the likeliest first."""
    given = (columns.image or "").strip().lower()
    if given and (own := [at for at, name in enumerate(header) if name.strip().lower() == given]):
        return own
    names = list(map(plain, header))
    return [at for usual in (*_IMAGES, *_PATHS) for at, name in enumerate(names) if name == usual]


def image_column(header: Sequence[str], columns: Columns, table: str) -> str:
    if found := image_columns(header, columns):
        return header[found[0]]
    raise no_image_column(header, columns, table)


def path_column(header: Sequence[str]) -> str | None:
    return next((name for usual in _PATHS for name in header if plain(name) == usual), None)


def no_image_column(header: Sequence[str], columns: Columns, table: str) -> InputError:
    if columns.image:
        return InputError(f"columns.image: {table} has no column '{columns.image}'. {has(header)}")
    return InputError(
        f"No column of {table} holds images or their paths, such as 'image' or 'path'. {has(header)} "
        f"Rename the one that does, or name it with `columns.image`."
    )


def columns_of(batch: Any) -> Batch:
    """Of an Arrow table, a pandas frame, or a mapping such as Ray Data's default batch."""
    names = batch.schema.names if isinstance(batch, pa.Table | pa.RecordBatch) else list(batch)
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two columns of the table are named '{twice[0]}'.")
    if isinstance(batch, Mapping):
        return batch
    if isinstance(batch, pa.Table | pa.RecordBatch):
        return _with_class_names(dict(zip(names, batch.columns, strict=True)), batch.schema)
    return {
        str(name): [None if is_null else value for value, is_null in zip(each, each.isna(), strict=True)]
        for name, each in batch.items()
    }


def values_of(column: Any) -> Iterator[Any]:
    """One at a time, so that a column of images is never copied whole."""
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        yield from column
        return
    for chunk in getattr(column, "chunks", [column]):
        if isinstance(chunk, pa.FixedShapeTensorArray):
            yield from chunk.to_numpy_ndarray()
        else:
            yield from (cell.as_py() for cell in chunk)


def is_list(cell: Any) -> TypeGuard[Sequence[Any]]:
    """Ray Data gives a list of paths or bytes as a NumPy array."""
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.dtype.kind in "OSU")


def image_in(cell: Any) -> tuple[Any, str]:
    """Its bytes or pixels, or else None, and the path that it has or once had, or else a blank."""
    if is_list(cell):
        if len(cell) > 1:
            raise InputError(
                f"A row of the table lists {len(cell)} values as its image. Give each image a row of its "
                "own, and join them with a column of studies (`columns.study`)."
            )
        return image_in(cell[0] if len(cell) else None)
    if isinstance(cell, Mapping):
        if not cell.keys() & {"bytes", "path"}:
            raise InputError(f"An image's cell needs the field 'bytes' or 'path'. {has(map(str, cell))}")
        return image_in(cell.get("bytes"))[0], image_in(cell.get("path"))[1]
    if isinstance(cell, str | PathLike):
        return None, str(fspath(cell)).strip()
    is_blank = cell != cell if isinstance(cell, float) else isinstance(cell, bytes) and not cell
    return None if is_blank else cell, ""


def other_columns(batch: Batch, images: str, columns: Columns) -> pa.Table:
    """As text."""
    found = {name: text_column(_listed(column)) for name, column in batch.items() if name != images}
    if turns := turns_column(list(found), columns):
        found["caption"] = text_column(list(map(first_answer, _listed(batch[turns]))))
    return pa.table(found)


def stacked(parts: Sequence[pa.Table], table: str) -> pa.Table:
    try:
        return pa.concat_tables(parts, promote_options="default")
    except pa.ArrowTypeError as error:
        raise InputError(
            f"A column of {table} holds one kind of value here, and another there: {error}"
        ) from None


def _listed(column: Any) -> Sequence[Any]:
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        return list(column)
    # Embeddings and tensors would take long to convert, and are of no use as text.
    inner = getattr(column.type, "value_type", None)
    is_numeric = inner is not None and (pa.types.is_floating(inner) or pa.types.is_list(inner))
    if is_numeric and not pa.types.is_dictionary(column.type):
        return [{}] * len(column)
    return list(column.to_pylist())


def _with_class_names(batch: dict[str, Any], schema: pa.Schema) -> Batch:
    """Hugging Face keeps a `ClassLabel` as a number, with -1 for none, and its names in the schema."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in (described.get("info", {}).get("features") or {}).items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if name in batch and isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
            names = dict(enumerate(inner["names"]))
            batch[name] = [
                [names.get(each) for each in (cell if isinstance(cell, list) else [cell])]
                for cell in batch[name].to_pylist()
            ]
    return batch
