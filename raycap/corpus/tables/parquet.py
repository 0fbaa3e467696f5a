"""The rows of a Parquet file, and where its images lie. No image is read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from itertools import count
from pathlib import PurePosixPath
from typing import Any

from raycap.corpus.layouts.parquet_images import MAX_GROUP_BYTES, READ_AHEAD, Cell, is_damage
from raycap.corpus.tables.columns import Columns, Role
from raycap.corpus.tables.rows import MAX_CHARACTERS, MAX_LINES, Held, NoHeader, Row, Rows, Source
from raycap.errors import InputError
from raycap.files import locate, reading

_BATCH = 256


def is_parquet(place: Source) -> bool:
    return str(place).lower().endswith(".parquet")


@contextmanager
def parquet_rows(
    place: Source, columns: Columns, roles: Sequence[Role]
) -> Iterator[tuple[Rows, Iterator[Cell] | None]]:
    """The rows, counted from 1, and each one's image if the file has any."""
    import pyarrow.parquet as pq

    with reading(str(place)), _binary(place) as file:
        try:
            opened = pq.ParquetFile(file, pre_buffer=False)
            if opened.metadata.num_rows > MAX_LINES:
                raise InputError(f"{place} is past a table's limit of {MAX_LINES:,} rows.")
            names = opened.schema_arrow.names
            leaves = [opened.schema.column(index) for index in range(len(opened.schema))]
            image = _image_column(names, leaves, columns)
            texts = [name for name in names if not image or image not in (name, f"{name}.bytes")]
            chosen = {role: texts[at] for role, at in columns.among(texts, ["id", *roles]).items()}
            path = image and f"{image.removesuffix('.bytes')}.path"
            if "id" not in chosen and path in {leaf.path for leaf in leaves}:
                chosen["id"] = str(path)
            if not image and not ("id" in chosen and len(chosen) > 1):
                raise NoHeader(
                    f"{place} has no column of images, and no IDs with labels. It has: {', '.join(names)}. "
                    "Give their names with `columns` in the job, or with --column."
                )
            rows = _rows(place, opened, chosen, numbered=chosen.get("id", path) == path)
            cells = _cells(place, opened.metadata, image) if image else None
            yield Rows(names, list(chosen), rows), cells
        except Exception as error:
            if is_damage(error):
                raise InputError(f"{place} is not a whole Parquet file: {error}") from error
            raise


def _binary(place: Source) -> Any:
    if isinstance(place, Held):
        return BytesIO(place.content)
    fs, path = locate(place)
    return fs.open(path, "rb", block_size=READ_AHEAD)


def _image_column(names: list[str], leaves: list[Any], columns: Columns) -> str | None:
    if (at := columns.among(names, ["image"]).get("image")) is None:
        return None
    binary = (
        leaf for leaf in leaves if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
    )
    return next((leaf.path for leaf in binary if leaf.path in (names[at], f"{names[at]}.bytes")), None)


def _cells(place: Source, footer: Any, column: str) -> Iterator[Cell]:
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        if group.total_byte_size > MAX_GROUP_BYTES:
            raise InputError(
                f"{place} has a row group of more than {MAX_GROUP_BYTES:,} bytes. "
                "Write it again with row_group_size=100."
            )
        yield from (Cell(number, row, column) for row in range(group.num_rows))


def _rows(place: Source, opened: Any, chosen: dict[Role, str], numbered: bool) -> Iterator[Row]:
    """With `numbered`, a row that has no ID is named after its file and its number."""
    stem, numbers, total = PurePosixPath(str(place)).stem, count(1), 0
    for batch in opened.iter_batches(_BATCH, columns=sorted(set(chosen.values())), use_threads=False):
        if (total := total + batch.nbytes) > MAX_CHARACTERS:
            raise InputError(f"{place} is past a table's limit of {MAX_CHARACTERS:,} characters.")
        values = {role: _values(batch, name) for role, name in chosen.items()}
        for index, number in zip(range(batch.num_rows), numbers, strict=False):
            try:
                row = {role: _text(column[index]) for role, column in values.items()}
            except TypeError as error:
                raise InputError(f"{place}, row {number}: {error}.") from None
            if "concepts" in row:
                # ROCOv2's copy on the hub has ["nan"] for none.
                row["concepts"] = ";".join(cui for cui in row["concepts"].split(";") if cui != "nan")
            if isinstance(values["captions"][index] if "captions" in values else "", list):
                raise InputError(f"{place}, row {number}: '{chosen['captions']}' is a list, not one caption.")
            if numbered and not row.get("id"):
                row["id"] = f"{stem}_{number}"
            yield number, row


def _values(batch: Any, name: str) -> list[Any]:
    if name in batch.schema.names:
        return list(batch.column(name).to_pylist())
    return [each and each["path"] for each in batch.column(name.removesuffix(".path")).to_pylist()]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ";".join(map(_text, value))
    if isinstance(value, float):
        # pandas turns whole numbers into floats where one is missing.
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, dict):
        raise TypeError("a struct stands where text should")
    return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
