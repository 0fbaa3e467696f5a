"""Puts tables and images together into splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import in_numpy, matching, numbers, positions, taken
from raycap.corpus.columnar.column import Column, Lists
from raycap.corpus.columnar.file_table import FileTable, ImageFile
from raycap.corpus.columnar.natural_order import natural_order
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.columnar.unknown import partly_known, unknown_in
from raycap.corpus.corpus import Split
from raycap.corpus.layouts.file_roles import ALIASES, NAME_TABLES, SPLITS, label_stem, table_stem
from raycap.corpus.layouts.image_ids import Images, ends_of, own_names, rows_of
from raycap.corpus.layouts.labels.table_set import Labels
from raycap.corpus.layouts.listing import Files, Tree, last
from raycap.corpus.layouts.studies import grouping
from raycap.corpus.layouts.studies.flat_exports import Members
from raycap.corpus.splits import subset
from raycap.corpus.tables.columns import Columns, Role
from raycap.corpus.tables.labels import TASKS, Table, read_names, read_table
from raycap.corpus.tables.other_columns import Look
from raycap.corpus.tables.rows import NoHeader, RowFault, Source
from raycap.errors import InputError, sample
from raycap.storage_retries import patiently
from raycap.thoughts import ANY_MARK, answer_in

UNDIVIDED = "undivided"
"""In place of a split's name, for a labelled corpus that is divided once its patients are known."""


class RivalIds(InputError):
    """Two columns may each name the images, so only the user can choose."""


class Matched(NamedTuple):
    split: Split
    labels: Labels
    """By the split's IDs, which may be studies."""
    rows: np.ndarray
    """Each ID's image, or its first, in the listing. -1 for none."""
    is_used: np.ndarray
    """For each image of the listing."""


@dataclass
class Assembly:
    tree: Tree
    columns: Columns
    notes: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    met: Files = field(default_factory=dict)
    """The files that were listed and are no images."""
    used: set[str] = field(default_factory=set)
    """Those of them that were read, as they are shown."""
    headers: dict[str, list[str]] = field(default_factory=dict)
    """Of the tables that were read, likewise."""
    unread: dict[str, dict[str, Look | None]] = field(default_factory=dict)
    """The columns of each table that were not read, with what each looks like."""
    study_depth: int | None = None
    labels: Sequence[str] = ()
    """Those that any of the tables has a column for, once it is known that some lack one."""

    def stem(self, name: str) -> str | None:
        """None for a file that this reading takes for no table."""
        return label_stem(name) if self.columns.is_wide else table_stem(name)

    def sort(self, name: str = "", with_runs: bool = True) -> tuple[FileTable, Files]:
        images, others = self.tree.sort(name, with_runs)
        if self.columns.is_wide and any(f"/{path}".endswith("/radiology/captions.txt") for path in others):
            note = "The folders named non-radiology are left out, as is usual with ROCO."
            kept = images.where(~matching(images.ids.array, "non-radiology/"))
            self.notes += [note] if len(kept) < len(images) else []
            images, others = (
                kept,
                {path: file for path, file in others.items() if "non-radiology/" not in path},
            )
        self.met |= others
        return images, others

    def read(self, file: ImageFile, values: Sequence[Role], extras: Sequence[Role] = ()) -> Table:
        table = self.read_source(self.tree.source(file), values, extras)
        self.used.add(self.tree.shown(file))
        self.headers[self.tree.shown(file)] = table.origin.header
        return table

    def read_source(self, source: Source, values: Sequence[Role], extras: Sequence[Role] = ()) -> Table:
        self.tree.status.doing = f"Reading {source}"
        extras = [*extras, "study"] if self.columns.is_wide else extras
        table = patiently(f"read {source}", lambda: read_table(source, values, self.columns, extras))
        if (
            len(values) > 1
            and table.values.keys() & set(TASKS)
            and not table.is_by_study
            and table.cells is None
            and (name := self.columns.rival_id(table.origin.header))
            and name.lower() != (self.columns.study or "").lower()
        ):
            files = read_table(source, values, self.columns.model_copy(update={"id": name})).origin.ids
            if list(map(_stem, files)) != list(map(_stem, table.origin.ids)):
                raise RivalIds(
                    f"{source} has IDs, and other names in its column '{name}'. Say which column names the "
                    f"images' files, as with `columns: {{id: {name}}}` in the job, or --column id={name}."
                )
        if lacking := table.origin.lacks(self.labels):
            rows = table.values["concepts"].items()
            table.values["concepts"] = Column.of(
                {key: partly_known(list(row), [*unknown_in(row), *lacking]) for key, row in rows}
            )
            table.notes.append(
                f"{source} has no column of 1 and 0 for {sample(lacking)}, so its rows are left out of "
                "training and of the scores for those labels."
            )
        self.notes += table.notes
        earlier = self.unread.get(table.origin.file, table.unread)
        self.unread[table.origin.file] = {
            name: look for name, look in earlier.items() if name in table.unread
        }
        return table

    def find(self, files: Files, *stems: str) -> ImageFile | None:
        """The table with the first of these names that any has. Text goes before a workbook or JSON."""
        tables = [(self.stem(name), name) for name in files]
        for stem in stems:
            if found := [name for each, name in tables if each == stem]:
                found = list(filter(table_stem, found)) or found
                if len(found) > 1:
                    raise InputError(f"{self.tree.address} holds both {found[0]} and {found[1]}. Keep one.")
                return files[found[0]]
        return None

    def read_names(self, files: Files) -> None:
        if not self.names and (
            file := self.find({name: files[name] for name in filter(table_stem, files)}, *NAME_TABLES)
        ):
            source = self.tree.source(file)
            self.used.add(self.tree.shown(file))
            try:
                self.names = patiently(f"read {source}", lambda: read_names(source))
            except NoHeader as error:
                self.notes.append(f"Passed over: {error}")

    def split(self, labels: Labels, images: Images, depth: int = 0) -> Split:
        matched = self.matched(labels, images, depth)
        self.note_unlisted(matched.split, images, ~matched.is_used)
        return matched.split

    def matched(self, labels: Labels, images: Images, depth: int = 0) -> Matched:
        """The images that the tables list, or all where they list none."""
        if self.are_of_studies(labels):
            return self._of_studies(labels, images)
        if labels:
            ids = in_natural_order(labels.ids)
            rows = rows_of(self.tree, images, ids.array, self.notes)
        else:
            names = own_names(self.tree, images, depth)
            ids = Texts(taken(names, rows := natural_order(names)))
        if "study" in labels.values:
            grouping.hand_down(labels)
        split = split_of(labels, images.files.picked(rows, ids))
        return Matched(split, labels, rows, _marked(rows, len(images.files)))

    def are_of_studies(self, labels: Labels) -> bool:
        is_keyed = any("study" in origin.roles for origin in labels.origins)
        return is_keyed and bool(self.columns.study or grouping.are_of_studies(labels))

    def with_views(self, labels: Labels, images: Images, found: Members) -> Matched:
        ids = in_natural_order(Texts(found).array)
        rows, offsets = grouping.flat(found, ids)
        is_found = np.diff(offsets) > 0
        firsts = np.where(is_found, np.append(rows, -1)[offsets[:-1]], -1)
        split = split_of(labels, images.files.picked(firsts, ids))
        cells = Lists(offsets, np.arange(len(rows), dtype=np.int32), images.files.cells.only(rows))
        split.views = Column(ids, cells, np.where(is_found, np.arange(len(ids), dtype=np.int32), -1))
        return Matched(split, labels, firsts, _marked(rows, len(images.files)))

    def note_unlisted(self, split: Split, images: Images, is_unlisted: np.ndarray) -> None:
        rows = np.flatnonzero(is_unlisted)
        rows = rows[natural_order(taken(images.paths, rows))]
        stems = ends_of(taken(images.paths, rows), 1)
        order = natural_order(stems)
        split.unlisted = Texts(taken(stems, order))
        split.unlisted_files = Texts(
            _printable(self.tree.shown(images.files.cells.one(row))) for row in rows[order].tolist()
        )

    def divided(self, whole: Split, labels: Labels) -> dict[str, Split]:
        """By the split column, if there is one. Images with no labels can only be tested."""
        if labels.values.get("split"):
            splits = parted(whole, given_splits(whole, labels))
            if "test" in splits:
                drop_blank_labels(splits["test"])
            return splits
        if not (whole.concepts or whole.captions):
            return {"test": whole}
        return {UNDIVIDED: whole}

    def _of_studies(self, labels: Labels, images: Images) -> Matched:
        lifted = grouping.lifted(labels)
        keys = Texts(lifted.ids) if lifted else grouping.named_in(labels)
        found, depth = grouping.members(self.tree, images, labels, keys, self.notes)
        self.study_depth = self.study_depth or depth
        return self.with_views(lifted, images, found)


def _stem(key: str) -> str:
    return last(key.replace("\\", "/"))


def _printable(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()


def _marked(rows: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(rows[rows >= 0], minlength=count) > 0


def in_natural_order(keys: pa.Array) -> Texts:
    return Texts(taken(keys, natural_order(keys)))


def aligned(values: Any, ids: Sequence[str]) -> Iterable[Any]:
    column = Column.of(values)
    return (column if column.ids is ids else column.moved_to(Texts(ids))).aligned()


def split_of(labels: Labels, files: FileTable) -> Split:
    """The columns and origins give up their own copies of the IDs, unless they hold other IDs too."""
    ids, known = files.ids, list[tuple[pa.Array, np.ndarray]]()

    def places(keys: pa.Array) -> np.ndarray | None:
        if (found := next((rows for other, rows in known if keys.equals(other)), None)) is None:
            known.append((keys, found := positions(keys, ids.array)))
        return found if found.min(initial=0) >= 0 else None

    def shared(name: str) -> Column[Any] | None:
        if not (column := labels.values.get(name)):
            return None
        return column if (rows := places(column.ids.array)) is None else column.moved_to(ids, rows)

    for origin in labels.origins:
        if not pa.types.is_dictionary(origin.keys.type) and (rows := places(origin.keys)) is not None:
            origin.keys = pa.DictionaryArray.from_arrays(numbers(rows), ids.array)
    groups, captions = shared("group"), shared("captions")
    return Split(
        ids,
        files,
        shared("concepts"),
        shared("manual"),
        _answers(captions) if captions else None,
        groups=(_tidy(groups) or None) if groups else None,
        origins=labels.origins,
    )


def _answers(captions: Column[str]) -> Column[str]:
    """Captions that a reasoning model wrote, as in distilled data, may hold its thoughts."""
    cells = captions.cells
    if not isinstance(cells, Texts) or not (is_marked := matching(cells.array, ANY_MARK)).any():
        return captions
    answers = (answer_in(text) if marked else text for text, marked in zip(cells, is_marked, strict=True))
    return Column(captions.ids, Texts(answers), captions.rows, captions.order)


def _tidy(groups: Column[str]) -> Column[str]:
    """In a spreadsheet, p1 and P1 are more likely one patient than two, and joining two does no harm."""
    assert isinstance(groups.cells, Texts)
    names = Texts(map(str.lower, groups.cells))
    is_named = np.append(in_numpy(pc.binary_length(names.array)) > 0, False)[groups.rows]
    return Column(
        groups.ids, names, np.where(is_named, groups.rows, -1), groups.order[is_named[groups.order]]
    )


def parted(whole: Split, homes: Iterable[str]) -> dict[str, Split]:
    """`homes` has the split of each ID."""
    codes = np.fromiter(map(SPLITS.index, homes), np.int8)
    splits = {
        name: subset(whole, np.flatnonzero(codes == code))
        for code, name in enumerate(SPLITS)
        if code in codes
    }
    first = next(iter(splits.values()))
    first.unlisted, first.unlisted_files = whole.unlisted, whole.unlisted_files
    return splits


def drop_blank_labels(test: Split) -> None:
    """Where every split has the same columns, a test split without labels has them empty."""
    for task in TASKS:
        if not any((test.labels(task) or {}).values()):
            setattr(test, task, None)


def given_splits(whole: Split, labels: Labels, otherwise: Sequence[str] = ()) -> Iterable[str]:
    """Each ID's, by the split column. `otherwise` has them for the IDs that it leaves blank."""
    for row, given in enumerate(aligned(labels.values.get("split", {}), whole.ids)):
        if not given and otherwise:
            yield otherwise[row]
        elif (name := (given or "").lower()) in ALIASES or name == "validate":
            yield ALIASES.get(name, "valid")
        else:
            key, origin = whole.ids[row], next(each for each in labels.origins if "split" in each.roles)
            place = origin.at(origin.lines[origin.ids.index(key)]) if key in origin.ids else origin.file
            raise RowFault(f"{place}: the split of {key} is '{name[:40]}', and must be train, valid or test.")
