"""A table from memory, as it is written for the workers to read: files of images, and one file of rows.

A file of images has their bytes one after another. The rows are Parquet: the table's other columns as text,
and each image's path, or its file, offset, size and SHA-256. Every file is named after its content.
"""

import json
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from io import BytesIO
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import texts
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.image_tables.addresses import name_in, whole
from raycap.corpus.image_tables.batches import columns_of, image_column, image_in, other_columns, values_of
from raycap.corpus.image_tables.image_table import ImageTable
from raycap.corpus.image_tables.pixels import file_content
from raycap.corpus.image_tables.spans import Span, ending_of
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.signatures import PREAMBLE
from raycap.corpus.layouts.listing import Tree
from raycap.corpus.layouts.status import Status
from raycap.corpus.layouts.walking import listed
from raycap.corpus.tables.columns import Columns
from raycap.errors import InputError
from raycap.files import fetch
from raycap.storage_retries import patiently

ROWS, IMAGES = ".rows", ".images"
_FORMAT = 1
_FILE_BYTES = 2**26
_IMAGE, _SPLIT = "raycap.image", "raycap.split"
_PLACE = pa.struct(
    dict.fromkeys(("path", "file", "ending", "digest"), pa.string())
    | {"offset": pa.int64(), "size": pa.int64()}
)

Write = Callable[[str, bytes], None]


def shown_as(split: str) -> str:
    return f"the {split} table" if split else "the table"


@dataclass(frozen=True)
class Copier:
    """Writes a batch's images, in whichever process holds it, and gives its rows without them."""

    write: Write
    columns: Columns
    split: str
    folder: str
    """Where relative paths start."""

    def __call__(self, given: Any) -> pa.Table:
        batch, shown = columns_of(given), shown_as(self.split)
        held_in = image_column(list(batch), self.columns, shown)
        places, due, size = list[dict[str, Any]](), list[tuple[dict[str, Any], bytes]](), 0
        for image, path in map(image_in, values_of(batch[held_in])):
            place: dict[str, Any] = {"path": path if image is not None else whole(path, self.folder)}
            places.append(place)
            if image is not None:
                try:
                    content = file_content(image)
                except Unreadable as reason:
                    raise InputError(f"The column '{held_in}' of {shown} holds {reason}.") from None
                place |= {"offset": size, "size": len(content), "digest": sha256(content).hexdigest()}
                place["ending"] = ending_of(content[:PREAMBLE])
                due.append((place, content))
                if (size := size + len(content)) >= _FILE_BYTES:
                    self._flush(due)
                    due, size = [], 0
        self._flush(due)
        others = other_columns(batch, held_in, self.columns)
        others = dict(zip(others.column_names, others.columns, strict=True))
        # New images are read by the usual names, whatever the run's own table called its IDs.
        if ids := [name for name in others if name.lower() == (self.columns.id or "id").lower() != "id"]:
            others = {"ID": others[ids[0]]} | {
                name: each for name, each in others.items() if name.lower() != "id"
            }
        own = {_IMAGE: pa.array(places, _PLACE), _SPLIT: texts([self.split] * len(places))}
        return pa.table(others | own, metadata={"images": held_in})

    def _flush(self, due: list[tuple[dict[str, Any], bytes]]) -> None:
        if due:
            name = _named("".join(place["digest"] for place, _ in due).encode(), IMAGES)
            self.write(name, b"".join(content for _, content in due))
            for place, _ in due:
                place["file"] = name


def write_rows(write: Write, rows: pa.Table, label_names: str) -> list[str]:
    """The names of all the copy's files, that of the rows first. `label_names` is a cui_mapping.csv."""
    import pyarrow.parquet as pq

    facts = {"format": _FORMAT, "images": rows.schema.metadata[b"images"].decode(), "names": label_names}
    pq.write_table(
        rows.combine_chunks().replace_schema_metadata({"raycap": json.dumps(facts)}), file := BytesIO()
    )
    write(name := _named(file.getvalue(), ROWS), file.getvalue())
    return [name, *pc.struct_field(rows[_IMAGE], "file").unique().drop_null().to_pylist()]


def read_copy(tree: Tree) -> tuple[list[ImageTable], str]:
    """A table for each split, and the labels' names. The tree is the file of rows."""
    import pyarrow.parquet as pq

    content = patiently(f"read {tree.address}", lambda: fetch(tree.fs, tree.root, 0))
    if not tree.root.endswith(_named(content, ROWS)):
        raise InputError(f"{tree.address} is damaged. Run the job on its table again.")
    rows = pq.ParquetFile(BytesIO(content)).read()
    if (facts := json.loads(rows.schema.metadata[b"raycap"]))["format"] > _FORMAT:
        raise InputError(f"{tree.address} has format {facts['format']}. Upgrade raycap to open it.")
    files = dict(listed(tree.fs, f"{posixpath.dirname(tree.root)}/", "", Status()).items())
    tables = []
    for split in rows[_SPLIT].unique().to_pylist():
        own = rows.filter(pc.equal(rows[_SPLIT], split))
        places = own[_IMAGE].to_pylist()
        images = [_image(place, files, tree.address) for place in places]
        # What only another split has is null in this one.
        absent = [name for name in own.column_names if split and _is_absent(own[name])]
        names, others = (
            [name_in(place["path"]) for place in places],
            own.drop_columns([_IMAGE, _SPLIT, *absent]),
        )
        tables.append(ImageTable(split or "table", shown_as(split), others, images, names, facts["images"]))
    return tables, facts["names"]


def _is_absent(column: pa.ChunkedArray) -> bool:
    return column.null_count == len(column) and not pa.types.is_binary(column.type)


def _image(place: Mapping[str, Any], files: Mapping[str, ImageFile], address: str) -> ImageFile | str:
    if place["file"] is None:
        return str(place["path"])
    if (file := files.get(place["file"])) is None or file.size < place["offset"] + place["size"]:
        raise InputError(
            f"{place['file']} is missing beside {address}. On several nodes, `out` must be a shared file "
            "system or an object store. Run the job on its table again."
        )
    return ImageFile(
        file.path, place["size"], file.stamp, Span(place["offset"], place["ending"], place["digest"])
    )


def _named(content: bytes, ending: str) -> str:
    return f"table-{sha256(content).hexdigest()[:20]}{ending}"
