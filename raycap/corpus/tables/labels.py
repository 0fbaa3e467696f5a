"""Reads tables of labels, in whichever format."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, filterfalse, islice
from operator import itemgetter
from typing import Any, Literal, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import in_numpy, matching, taken, texts
from raycap.corpus.columnar.column import Column, Names
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.image_tables.parsed import Parsed
from raycap.corpus.layouts.parquet_images import Cell
from raycap.corpus.tables import repeats
from raycap.corpus.tables.columns import CUI_HEADERS, USUAL, Columns, Role, WideColumns, has
from raycap.corpus.tables.concept_cells import BLANK, CellFault, are_flags, is_blank, label_name
from raycap.corpus.tables.label_columns import DOUBTED, concepts_in_lists, flagged_concepts
from raycap.corpus.tables.label_files import label_file_rows, reader_of
from raycap.corpus.tables.other_columns import Look, gathered, unread_columns
from raycap.corpus.tables.parquet import is_parquet, parquet_rows
from raycap.corpus.tables.rows import (
    MAX_FIELD,
    NoHeader,
    RowFault,
    Rows,
    Source,
    Wanted,
    text_rows,
)
from raycap.corpus.tables.sections import Sections
from raycap.errors import InputError, sample

Task = Literal["concepts", "captions"]

TASKS: tuple[Task, ...] = ("concepts", "captions")
DICOM_ENDINGS = (".dcm", ".dicom", ".ima")
SCAN_ENDINGS = (*DICOM_ENDINGS, ".nii", ".nii.gz")
IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", *SCAN_ENDINGS)
_WITHOUT_LINES = (".parquet", ".xlsx", ".xlsm", ".json", ".arrow", ".tar", " table")
# ImageCLEF 2025 has this where it found no name.
_NO_NAME = "name nicht gefunden"
_MOST_ODD_CELLS = 10


@dataclass
class Origin:
    """Where a table's rows are, for messages."""

    file: str
    header: list[str]
    roles: list[Role]
    keys: pa.Array = field(default_factory=lambda: texts(()))
    """Each row's ID, as text or as a place among a split's IDs."""
    lines: "array[int]" = field(default_factory=lambda: array("I"))
    repeats: list[tuple[str, int, str]] = field(default_factory=list)
    """The unread rows that differ from their ID's first: the ID, the line, and the earlier place."""
    labels: list[str] = field(default_factory=list)
    """Of a table with a column for each label, those that were read."""
    absent: list[str] = field(default_factory=list)
    """Its other columns, in which no row has a mark. Of any further label it says nothing."""

    def lacks(self, labels: Iterable[str]) -> list[str]:
        own = {name.casefold() for name in (*self.labels, *self.absent)}
        return [name for name in labels if name.casefold().removesuffix(DOUBTED) not in own and self.labels]

    @property
    def ids(self) -> list[str]:
        is_coded = pa.types.is_dictionary(self.keys.type)
        return list((self.keys.dictionary_decode() if is_coded else self.keys).to_pylist())

    @property
    def unit(self) -> str:
        return "row" if self.file.lower().endswith(_WITHOUT_LINES) else "line"

    def at(self, line: int) -> str:
        return f"{self.file}, {self.unit} {line}"

    def require_distinct(self) -> None:
        for key, line, earlier in self.repeats:
            raise RowFault(f"{self.at(line)}: the ID {key} is on {earlier} already.")


@dataclass
class Table:
    origin: Origin
    values: dict[Role, Column[Any]]
    """For each role that the table has, the value of each ID."""
    cells: list[Cell | ImageFile] | None = None
    """Each ID's image, in a table that brings its own."""
    notes: list[str] = field(default_factory=list)
    unread: dict[str, Look | None] = field(default_factory=dict)
    """The other columns, with what each looks like."""
    read: dict[Role, list[str]] = field(default_factory=dict)
    """The columns of each role."""

    @property
    def is_by_study(self) -> bool:
        """Whether its rows are studies, with no column that names an image."""
        return "study" in self.origin.roles and "id" not in self.origin.roles


def image_id(name: str) -> str:
    """An ID as given in a table or a file's name, without an image ending."""
    name = name.strip()
    if not (lower := name.lower()).endswith(IMAGE_ENDINGS):
        return name
    return name.rsplit(".", 2 if lower.endswith(".gz") else 1)[0]


def image_ids(names: pa.Array) -> pa.Array:
    """`image_id` of each."""
    names = ids = pc.utf8_trim_whitespace(names)
    tails = pc.ascii_lower(pc.utf8_slice_codeunits(names, -max(map(len, IMAGE_ENDINGS))))
    for ending in IMAGE_ENDINGS:
        if (ends := pc.ends_with(tails, ending)).true_count:
            ids = pc.if_else(ends, pc.utf8_slice_codeunits(names, 0, -len(ending)), ids)
    return ids


def first_unprintable(keys: pa.Array) -> int | None:
    rows = np.flatnonzero(matching(keys, "[^ -~]"))
    odd = zip(rows.tolist(), Texts(taken(keys, rows)), strict=True)
    return next((row for row, key in odd if not key.isprintable()), None)


def read_captions(place: Source, columns: Columns = USUAL) -> dict[str, str]:
    return dict(table_of(place, "captions", columns).values["captions"].items())


def read_names(place: Source) -> dict[str, str]:
    """Each CUI's name."""
    with text_rows(place, Wanted(USUAL, "concepts", ("name",))) as table:
        pairs = map(itemgetter(*table.at["concepts"], *table.at["name"]), (row for _, row in table.rows))
        return {cui.strip().upper(): name.strip() for cui, name in pairs if name.strip().lower() != _NO_NAME}


def tasks_in(place: Source, columns: Columns = USUAL) -> list[Task]:
    """The tasks that a table has columns for."""
    try:
        with _opened(place, Wanted(columns, "id", TASKS)) as (rows, _):
            if len(found := [task for task in TASKS if task in rows.at]) == len(TASKS):
                return found
            if columns.widened().located(rows.header, TASKS).keys() <= set(found):
                return found
    except NoHeader:
        pass
    return [task for task in TASKS if task in _read_widely(place, TASKS, columns).values]


def require_columns(place: Source, columns: Columns) -> None:
    with _opened(place, Wanted(columns.widened(), "id", TASKS, ("study",))) as (table, _):
        columns.require(table.header, place)


class _AnyKey(WideColumns):
    """Takes the first column for the IDs, so that any table can be opened."""

    def among(self, header: Sequence[str], roles: Iterable[Role]) -> dict[Role, int]:
        return {"id": 0} if "id" in roles else {}


def first_cells(place: Source, count: int) -> dict[str, list[str]]:
    """The top of each column, whatever the columns are named."""
    with _opened(place, Wanted(_AnyKey(), "id", TASKS)) as (table, _):
        rows = [row for _, row in islice(table.rows, count)]
    return {name: [row[at] for row in rows if at < len(row)] for at, name in enumerate(table.names) if name}


def header_of(place: Source, columns: Columns, key: Role = "id") -> list[str]:
    """The names of a table's columns, if it has the `key`, or studies, and any other."""
    with _opened(place, Wanted(columns.widened(concepts=None), key, TASKS, ("study",))) as (table, _):
        return table.header


def read_table(
    place: Source,
    values: Sequence[Role],
    columns: Columns = USUAL,
    extras: Sequence[Role] = (),
    merges: bool = True,
) -> Table:
    """A table with IDs and at least one of the `values`. An ID's rows that differ are noted in its origin.

    Without `merges`, so are those that agree, unless the table has a row for each box or reader.
    """
    wanted = Wanted(columns, "id", values, extras)
    with _opened(place, wanted) as (rows, cells):
        lines, raw, flags, spoilt, _, absent = found = gathered(rows, wanted)
        images = list(cells) if cells else None
    at = dict(rows.at)
    if flags and wanted.guesses_flags(at):
        at["concepts"] = flags
    if images is None and not at.keys() & set(values):
        raise wanted.refusal(place, rows.header)
    origin = Origin(str(place), rows.header, list(at), lines=lines)
    origin.absent = [label_name(rows.names[position]) for position in absent]
    key: Role = "id" if "id" in at else "study"
    table = Table(origin, {}, images, [*rows.notes])
    table.read = {role: [rows.names[position] for position in each] for role, each in at.items()}
    of_images = set(rows.header) - set(rows.names) if isinstance(place, Parsed) else ()
    table.unread = unread_columns(rows, set(chain(of_images, *table.read.values())), found, columns)
    if flags and at.get("concepts") is flags:
        table.notes.append(f"These columns of {place} are read as labels: {_names(rows, flags)}.")
    for name, line, cell in spoilt:
        table.notes.append(
            f"{origin.at(line)}: the column '{name}' holds '{cell[:40]}', so it is not read as a label."
        )
    if not lines:
        table.notes.append(f"{place} has no rows below its header.")
    raw |= {position: _study_keys(raw[position]) for position in at.get("study", ())}
    try:
        origin.keys = _checked_ids(raw[at[key][0]])
        raw = _one_row_each(
            table,
            {position: raw[position] for role in at if role != key for position in at[role]},
            at.get("concepts", ()),
            merges,
        )
        ids = Texts(origin.keys)
        for role in (role for role in at if role != key):
            named = {rows.names[position]: raw[position] for position in at[role]}
            table.values[role] = _column(role, ids, named, columns, table)
    except CellFault as fault:
        raise RowFault(f"{origin.at(origin.lines[fault.row])}: {fault}.") from None
    return table


@contextmanager
def _opened(place: Source, wanted: Wanted) -> Iterator[tuple[Rows, Iterator[Cell | ImageFile] | None]]:
    if isinstance(place, Parsed):
        yield place.rows(wanted), iter(place.files)
    elif is_parquet(place):
        with parquet_rows(place, wanted) as opened:
            yield opened
    else:
        with (label_file_rows if reader_of(place) else text_rows)(place, wanted) as rows:
            yield rows, None


def _names(rows: Rows, positions: Sequence[int]) -> str:
    return sample((rows.names[position] for position in positions), 40)


def _study_keys(cells: pa.Array) -> pa.Array:
    """pandas writes 7 as 7.0 where a key is missing. Images whose study is N/A are not of one study."""
    cells = pc.replace_substring_regex(pc.utf8_trim_whitespace(cells), r"^([0-9]+)\.0$", r"\1")
    return pc.replace_substring_regex(cells, f"(?i)^(?:{'|'.join(filter(None, BLANK))})$", "")


def _checked_ids(cells: pa.Array) -> pa.Array:
    ids = image_ids(cells)
    if not (lengths := in_numpy(pc.binary_length(ids))).all():
        raise CellFault(int(lengths.argmin()), "the ID is empty")
    if (row := first_unprintable(ids)) is not None:
        raise CellFault(row, f"the ID {ids[row].as_py()[:100]!r} holds an invisible character")
    return ids


def _one_row_each(
    table: Table, raw: dict[int, pa.Array], labels: Sequence[int], merges: bool
) -> dict[int, pa.Array]:
    """The columns with one row for each ID. The table is changed to match."""
    origin = table.origin
    coded = origin.keys.dictionary_encode()
    if len(coded.dictionary) == len(coded):
        return raw
    codes, lines, ids = in_numpy(coded.indices), origin.lines, Texts(origin.keys)
    kept, kind = np.unique(codes, return_index=True)[1], repeats.row_kind(origin.header)
    if table.cells is None and (merges or kind):
        raw, clashes = repeats.merged(raw, kept[codes], labels, kind)
    else:
        raw = {at: taken(column, kept) for at, column in raw.items()}
        clashes = np.setdiff1d(np.arange(len(codes)), kept).tolist()
        table.cells = table.cells and [table.cells[row] for row in kept]
    if count := len(codes) - len(kept) - len(clashes):
        table.notes.append(f"{count:,} rows of {origin.file} repeat an ID. They {repeats.HOW[kind]}.")
    origin.repeats += [(ids[row], lines[row], f"{origin.unit} {lines[kept[codes[row]]]}") for row in clashes]
    origin.keys, origin.lines = coded.dictionary, array("I", (lines[row] for row in kept))
    return raw


def _column(
    role: Role, ids: Texts, named: Mapping[str, pa.Array], columns: Columns, table: Table
) -> Column[Any]:
    (name, first), *more = named.items()
    if role == "captions":
        return Column(ids, _captions(named, columns, table))
    if role != "concepts":
        return Column(ids, Texts(pc.utf8_trim_whitespace(first)))
    is_listed = not more and not isinstance(columns.concepts, list)
    if is_listed and (name.lower() in CUI_HEADERS or not are_flags(first)):
        read = concepts_in_lists(name, first, columns, table.origin.file)
    else:
        read = flagged_concepts(named, columns, table.origin.file)
        table.origin.labels = list(cast(Names, read.concepts.items))
    table.notes += read.notes + [
        f"{table.origin.at(table.origin.lines[row])}: the column '{header}' holds '{cell[:40]}', "
        "so that label is taken for unknown."
        for row, header, cell in read.odd[:_MOST_ODD_CELLS]
    ]
    if len(read.odd) > _MOST_ODD_CELLS:
        table.notes.append(f"{table.origin.file} has {len(read.odd):,} such cells in all.")
    rows = np.where(read.is_labelled, np.arange(len(ids), dtype=np.int32), -1)
    return Column(ids, read.concepts, None if read.is_labelled.all() else rows)


def _captions(named: Mapping[str, pa.Array], columns: Columns, table: Table) -> Texts:
    captions, *more = map(Texts, named.values())
    if more:
        rows = (filterfalse(is_blank, parts) for parts in zip(captions, *more, strict=True))
        captions = Texts(" ".join(" ".join(parts).split()) for parts in rows)
    if len(captions) and (lengths := in_numpy(pc.utf8_length(captions.array))).max() > MAX_FIELD:
        raise CellFault(int(lengths.argmax()), f"the caption has more than {MAX_FIELD:,} characters")
    if not columns.sections or columns.are_sections(list(named)):
        return captions
    sections = Sections(columns.sections)
    cut = Texts(map(sections.of, captions))
    if lost := sum(bool(whole.strip()) and not part for whole, part in zip(captions, cut, strict=True)):
        lack = f"reports in {table.origin.file} have no section {' or '.join(columns.sections)}"
        if not any(cut):
            found = dict.fromkeys(each.text for text in captions[:100] for each, _ in sections.split(text))
            raise InputError(
                f"columns.sections: the {lack}. Their headings are: {sample(found, 40) or 'none'}."
            )
        table.notes.append(f"{lost:,} {lack}, so their captions are blank.")
    if unknown := sections.not_understood:
        counts = sample((f"{name} ({count:,})" for name, count in unknown.most_common()), 10)
        table.notes.append(
            f"{unknown.total():,} headings in {table.origin.file} are not understood: {counts}. To have the "
            "text below one in the captions, add it to `columns.sections`."
        )
    return cut


def _read_widely(place: Source, values: Sequence[Role], columns: Columns) -> Table:
    """Where a table has studies but no images, the studies are its IDs."""
    return read_table(place, values, columns.widened(), ("study",), merges=False)


def table_of(place: Source, task: Task, columns: Columns = USUAL) -> Table:
    """A table that stands alone, and must hold this task's labels."""
    try:
        table = read_table(place, (task,), columns, ("study",), merges=False)
    except NoHeader:
        table = _read_widely(place, (task,), columns)
    table.origin.require_distinct()
    if task not in table.values:
        raise NoHeader(f"{place} has no column '{columns.name_of(task)}'. {has(table.origin.header)}")
    return table
