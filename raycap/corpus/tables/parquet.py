"""The rows of a Parquet file, and where its images lie. No image is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from raycap.corpus.layouts.parquet_images import MAX_GROUP_BYTES, Cell, is_damage
from raycap.corpus.tables.columns import Columns, Located, has
from raycap.corpus.tables.concept_cells import MISSING
from raycap.corpus.tables.conversations import TURNS, first_answer, turns_column
from raycap.corpus.tables.rows import (
    MAX_CHARACTERS,
    MAX_LINES,
    NoHeader,
    Row,
    Rows,
    Source,
    Wanted,
    cell_text,
    open_binary,
)
from raycap.errors import InputError
from raycap.files import reading

_BATCH = 256


def is_parquet(place: Source) -> bool:
    return str(place).lower().endswith(".parquet")


@contextmanager
def parquet_rows(place: Source, wanted: Wanted) -> Iterator[tuple[Rows, Iterator[Cell] | None]]:
    """The rows, counted from 1, and each one's image if the file has any."""
    import pyarrow.parquet as pq

    with reading(str(place)), open_binary(place) as file:
        try:
            opened = pq.ParquetFile(file, pre_buffer=False)
            if opened.metadata.num_rows > MAX_LINES:
                raise InputError(f"{place} is past a table's limit of {MAX_LINES:,} rows.")
            names = opened.schema_arrow.names
            leaves = [opened.schema.column(index) for index in range(len(opened.schema))]
            image = bytes_column(opened, wanted.columns)
            texts = [name for name in names if not image or image not in (name, f"{name}.bytes")]
            turns = turns_column(texts, wanted.columns)
            if turns and pa.types.is_nested(opened.schema_arrow.field(turns).type):
                wanted = wanted._replace(columns=wanted.columns.model_copy(update={"captions": turns}))
            at, path = wanted.located(texts), f"{(image or '').removesuffix('.bytes')}.path"
            if not image and not wanted.match(place, 1, texts):
                raise NoHeader(
                    f"{place} has no column of images, and no IDs with labels. {has(names)} "
                    "Give their names with `columns` in the job, or with --column."
                )
            if numbered := bool(image) and "id" not in at:
                at = {"id": [len(texts)], **at}
                texts.append(path if path in {leaf.path for leaf in leaves} else "")
            read = [texts[position] for position in chain(*at.values())]
            if wanted.guesses_flags(at):
                read += [each.name for each in opened.schema_arrow if pa.types.is_primitive(each.type)]
            read = list(dict.fromkeys(read))
            at = {role: [read.index(texts[position]) for position in each] for role, each in at.items()}
            cells = _cells(place, opened.metadata, image) if image else None
            yield Rows(names, read, at, _rows(place, opened, read, at, numbered)), cells
        except Exception as error:
            if is_damage(error):
                raise InputError(f"{place} is not a whole Parquet file: {error}") from error
            raise


def bytes_column(opened: Any, columns: Columns) -> str | None:
    """That of the images. Hugging Face leaves it null throughout where it has only their paths."""
    names, footer = opened.schema_arrow.names, opened.metadata
    if (at := columns.among(names, ["image"]).get("image")) is None:
        return None
    for index, leaf in enumerate(opened.schema):
        is_binary = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        if is_binary and leaf.path in (names[at], f"{names[at]}.bytes"):
            chunks = (footer.row_group(group).column(index) for group in range(footer.num_row_groups))
            is_null = all(
                each.statistics and each.statistics.null_count == each.num_values for each in chunks
            )
            return None if is_null and footer.num_rows and leaf.path != names[at] else str(leaf.path)
    return None


def _cells(place: Source, footer: Any, column: str) -> Iterator[Cell]:
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        if group.total_byte_size > MAX_GROUP_BYTES:
            raise InputError(
                f"{place} has a row group of more than {MAX_GROUP_BYTES:,} bytes. "
                "Write it again with row_group_size=100."
            )
        yield from (Cell(number, row, column) for row in range(group.num_rows))


def _rows(place: Source, opened: Any, names: list[str], at: Located, numbered: bool) -> Iterator[Row]:
    """With `numbered`, a row that has no ID is named after its file and its number."""
    stem, numbers, total = PurePosixPath(str(place)).stem, count(1), 0
    for batch in opened.iter_batches(_BATCH, columns=sorted(filter(None, names)), use_threads=False):
        if (total := total + batch.nbytes) > MAX_CHARACTERS:
            raise InputError(f"{place} is past a table's limit of {MAX_CHARACTERS:,} characters.")
        columns = [_values(batch, name) if name else [None] * batch.num_rows for name in names]
        for position in at.get("captions", ()):
            if names[position].strip().lower() in TURNS and pa.types.is_nested(batch[names[position]].type):
                columns[position] = list(map(first_answer, columns[position]))
        for values, number in zip(zip(*columns, strict=True), numbers, strict=False):
            try:
                row = list(map(cell_text, values))
            except TypeError as error:
                raise InputError(f"{place}, row {number}: {error}.") from None
            for position in at.get("concepts", ()):
                # ROCOv2's copy on the hub has ["nan"] for none.
                row[position] = ";".join(cui for cui in row[position].split(";") if cui != "nan")
                if values[position] is None and pa.types.is_nested(batch.schema.field(names[position]).type):
                    row[position] = MISSING
            for position in at.get("captions", ()):
                if isinstance(values[position], list):
                    raise InputError(
                        f"{place}, row {number}: '{names[position]}' is a list, not one caption."
                    )
            if numbered and not row[at["id"][0]]:
                row[at["id"][0]] = f"{stem}_{number}"
            yield number, row


def _values(batch: Any, name: str) -> list[Any]:
    if name in batch.schema.names:
        return list(batch.column(name).to_pylist())
    return [each and each["path"] for each in batch.column(name.removesuffix(".path")).to_pylist()]
