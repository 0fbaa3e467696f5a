"""What each kind of table is read into, and how its rows get their IDs."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from raycap.corpus.columnar.arrays import texts
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.columnar.local_stamps import DANGLING
from raycap.corpus.image_tables.parsed import Parsed, cells_of
from raycap.corpus.image_tables.spans import Span
from raycap.corpus.layouts.file_roles import ALIASES
from raycap.corpus.layouts.listing import last
from raycap.corpus.tables.columns import ID_HEADERS, Columns
from raycap.corpus.tables.labels import image_id
from raycap.errors import InputError, sample

_WHOLE = re.compile(r"/|[a-z][a-z0-9+]*://", re.IGNORECASE)


@dataclass
class ImageTable:
    path: str
    """From the corpus's top. It may name a split."""
    shown: str
    columns: pa.Table
    """All but the images' own, as `text_column` gives them."""
    images: list[ImageFile | str]
    """A part of a file, or else a whole path or address. Blank where the row has no image."""
    names: list[str]
    """The path that each image has or once had, where that is known."""
    held_in: str = ""
    """The name of the images' column."""
    lines: Sequence[int] = ()
    notes: list[str] = field(default_factory=list)
    has_studies: bool = False
    """Whether its column `study` joins the images of records that had several."""


def is_whole(path: str) -> bool:
    """Whether it is an absolute path or an address."""
    return bool(_WHOLE.match(path))


def parsed(tables: Sequence[ImageTable], files: Sequence[list[ImageFile]], columns: Columns) -> list[Parsed]:
    """The tables of one split, each with its rows' files.

    Without a column of IDs, an image has the one that it would have in a folder, or else its row's number.
    """
    for table in tables:
        _take_paths_for_names(table, columns)
    named = {name for table in tables for name in table.names if name}
    top = len(posixpath.commonprefix([posixpath.dirname(name) + "/" for name in named]).rpartition("/")[0])
    paths = {name: image_id(name[top:].lstrip("/")) for name in named}
    stems = {name: last(path) for name, path in paths.items()}
    ids = stems if len(set(stems.values())) == len(set(paths.values())) else paths
    homes = _splits_by_folder(paths) if all(all(table.names) for table in tables) else {}
    found, before = [], 0
    for table, own in zip(tables, files, strict=True):
        keys = [ids.get(name) or str(before + row) for row, name in enumerate(table.names)]
        held, keys = _with_ids(table, keys, columns)
        if homes and not columns.among(held.column_names, ["split"]):
            held = held.append_column("split", texts(homes[name] for name in table.names))
        places = [path if "/" in (path := paths.get(name, "")) else "" for name in table.names]
        own = [
            _named(file, place or image_id(key)) for file, place, key in zip(own, places, keys, strict=True)
        ]
        header = list(dict.fromkeys(filter(None, [*held.column_names, table.held_in])))
        notes = [*table.notes, *_lacking(table, keys, own)]
        found.append(
            Parsed(
                table.shown,
                b"",
                held,
                header,
                table.lines or range(1, len(keys) + 1),
                own,
                notes,
                table.has_studies,
            )
        )
        before += len(keys)
    return found


def _take_paths_for_names(table: ImageTable, columns: Columns) -> None:
    """A column of whole paths beside the images' bytes says where they came from, and holds no IDs."""
    header = table.columns.column_names
    others = ["" if name.lower() in (*ID_HEADERS, (columns.id or "").lower()) else name for name in header]
    if (at := columns.among(others, ["id"]).get("id")) is None or not table.columns.num_rows:
        return
    if is_whole(cells_of(table.columns.column(at).slice(0, 1))[0]):
        given = zip(table.names, cells_of(table.columns.column(at)), strict=True)
        table.names = [name if is_whole(name) else path or name for name, path in given]
        table.columns = table.columns.remove_column(at)


def _with_ids(table: ImageTable, keys: list[str], columns: Columns) -> tuple[pa.Table, list[str]]:
    held, name = table.columns, "ID"
    if columns.id and columns.id.strip().lower() == table.held_in.lower():
        name = table.held_in
    elif (at := (columns if any(table.names) else columns.widened()).among(held.column_names, ["id"])) != {}:
        keys = cells_of(held.column(at["id"]))
        if columns.among(held.column_names, ["id"]):
            return held, keys
    elif keys and not any(table.names):
        table.notes.append(f"{table.shown} has no column of IDs, so each row's ID is its position, from 0.")
    return pa.Table.from_arrays([texts(keys), *held.columns], [name, *held.column_names]), keys


def _splits_by_folder(paths: dict[str, str]) -> dict[str, str]:
    """Empty unless every image lies below a folder such as `train` or `test`, and not all below one."""
    homes = {}
    for name, path in paths.items():
        if not (named := [ALIASES[folder] for folder in path.lower().split("/")[:-1] if folder in ALIASES]):
            return {}
        homes[name] = named[-1]
    return homes if len(set(homes.values())) > 1 else {}


def _named(file: ImageFile, name: str) -> ImageFile:
    """A cell comes with only an ending for a name. Patients are found in names, as they are in paths."""
    if isinstance(span := file.inside, Span) and span.name[:1] in ("", "."):
        return ImageFile(*file[:3], Span(span.offset, name + span.name, span.digest))
    return file


def _lacking(table: ImageTable, keys: list[str], files: list[ImageFile]) -> list[str]:
    lost = [(key, file) for key, file in zip(keys, files, strict=True) if file.stamp == DANGLING]
    blank, gone = (
        [key for key, file in lost if file.inside],
        [file.path for _, file in lost if not file.inside],
    )
    if keys and len(blank) == len(keys):
        raise InputError(f"{table.shown} holds no image: its column '{table.held_in}' is null or empty.")
    notes = [f"{len(blank):,} rows of {table.shown} have a null or empty image: {sample(blank)}"] * bool(
        blank
    )
    return notes + [f"{len(gone):,} paths in {table.shown} lead to no file: {sample(gone)}"] * bool(gone)
