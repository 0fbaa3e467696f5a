"""Reads tables of labels, from text or Parquet."""

import re
import sys
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from raycap.corpus.layouts.parquet_images import Cell
from raycap.corpus.tables.columns import ID_HEADERS as ID_HEADERS
from raycap.corpus.tables.columns import USUAL, Columns, Role
from raycap.corpus.tables.parquet import is_parquet, parquet_rows
from raycap.corpus.tables.rows import DELIMITERS as DELIMITERS
from raycap.corpus.tables.rows import HEADER_LINES as HEADER_LINES
from raycap.corpus.tables.rows import MAX_FIELD, NoHeader, Rows, Source, text_rows
from raycap.corpus.tables.rows import open_text as open_text
from raycap.errors import InputError

Task = Literal["concepts", "captions"]

TASKS: tuple[Task, ...] = ("concepts", "captions")
DICOM_ENDINGS = (".dcm", ".dicom", ".ima")
SCAN_ENDINGS = (*DICOM_ENDINGS, ".nii", ".nii.gz")
IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", *SCAN_ENDINGS)
CUI = re.compile(r"C[0-9]+")
_LISTED = re.compile(r"""[^;,\s\[\]'"]+""")
# ImageCLEF 2025 has this where it found no name.
_NO_NAME = "name nicht gefunden"


@dataclass
class Origin:
    """Where a table's rows are, for messages."""

    file: str
    header: list[str]
    roles: list[Role]
    ids: list[str] = field(default_factory=list)
    lines: "array[int]" = field(default_factory=lambda: array("I"))
    repeats: list[tuple[str, int, str]] = field(default_factory=list)
    """The rows whose ID came earlier: the ID, the line, and the earlier place. They are passed over."""

    @property
    def unit(self) -> str:
        return "row" if is_parquet(self.file) else "line"

    def at(self, line: int) -> str:
        return f"{self.file}, {self.unit} {line}"

    def require_distinct(self) -> None:
        for key, line, earlier in self.repeats:
            raise InputError(f"{self.at(line)}: the ID {key} is on {earlier} already.")


@dataclass
class Table:
    origin: Origin
    values: dict[Role, dict[str, Any]]
    """For each role that the table has, the value of each ID."""


def image_id(name: str) -> str:
    """An ID as given in a table or a file's name, without an image ending."""
    name = name.strip()
    if not (lower := name.lower()).endswith(IMAGE_ENDINGS):
        return name
    return name.rsplit(".", 2 if lower.endswith(".gz") else 1)[0]


def read_captions(place: Source, columns: Columns = USUAL) -> dict[str, str]:
    return _labels(place, "captions", columns)


def read_concepts(place: Source, columns: Columns = USUAL) -> dict[str, list[str]]:
    """Each image's distinct CUIs in upper case, in the file's order."""
    return _labels(place, "concepts", columns)


def read_names(place: Source) -> dict[str, str]:
    """Each CUI's name."""
    with text_rows(place, USUAL, "concepts", ("name",)) as table:
        pairs = ((row["concepts"].strip().upper(), row["name"].strip()) for _, row in table.rows)
        return {cui: name for cui, name in pairs if name.lower() != _NO_NAME}


def tasks_in(place: Source, columns: Columns = USUAL) -> list[Task]:
    """The tasks that a table has a column for."""
    with _opened(place, columns, TASKS, ()) as (table, _):
        return [task for task in TASKS if task in table.roles]


def require_columns(place: Source, columns: Columns) -> None:
    with _opened(place, columns, TASKS, ()) as (table, _):
        columns.require(table.header, place)


def read_table(
    place: Source, values: Sequence[Role], columns: Columns = USUAL, extras: Sequence[Role] = ()
) -> Table:
    """A table with IDs and at least one of the `values`. A repeated ID is noted in its origin."""
    with _opened(place, columns, values, extras) as ((header, roles, rows), cells):
        origin, seen = Origin(str(place), header, roles), dict[str, int]()
        found: dict[Role, dict[str, Any]] = {role: {} for role in roles if role != "id"}
        images = {}
        for line, row in rows:
            key, cell = image_id(row["id"]), next(cells) if cells else None
            try:
                _require_id(key)
                if seen.setdefault(key, line) != line:
                    origin.repeats.append((key, line, f"{origin.unit} {seen[key]}"))
                    continue
                for role, column in found.items():
                    column[key] = _parsed(role, row[role])
            except ValueError as fault:
                raise InputError(f"{origin.at(line)}: {fault}.") from None
            origin.ids.append(key)
            origin.lines.append(line)
            if cell:
                images[key] = cell
    return Table(origin, {**found, "image": images} if cells else found)


@contextmanager
def _opened(
    place: Source, columns: Columns, values: Sequence[Role], extras: Sequence[Role]
) -> Iterator[tuple[Rows, Iterator[Cell] | None]]:
    if is_parquet(place):
        with parquet_rows(place, columns, [*values, *extras]) as opened:
            yield opened
    else:
        with text_rows(place, columns, "id", values, extras) as rows:
            yield rows, None


def _labels(place: Source, task: Task, columns: Columns) -> dict[str, Any]:
    table = read_table(place, (task,), columns)
    table.origin.require_distinct()
    if task not in table.values:
        raise NoHeader(f"{place} has no column '{columns.name_of(task)}'.")
    return table.values[task]


def _require_id(key: str) -> None:
    if not key:
        raise ValueError("the ID is empty")
    if not key.isprintable():
        raise ValueError(f"the ID {key[:100]!r} holds an invisible character")


def _parsed(role: Role, text: str) -> Any:
    if role == "captions":
        if len(text) > MAX_FIELD:
            raise ValueError(f"the caption has more than {MAX_FIELD:,} characters")
        return text
    if role != "concepts":
        return sys.intern(text.strip())
    cuis = _LISTED.findall(text.upper())
    if wrong := next((cui for cui in cuis if not CUI.fullmatch(cui)), None):
        raise ValueError(f"'{wrong[:40]}' is not a CUI, which is C and then digits")
    return list(dict.fromkeys(map(sys.intern, cuis)))
