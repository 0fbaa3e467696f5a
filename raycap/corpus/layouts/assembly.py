"""Puts tables and images together into splits."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raycap.corpus.corpus import ImageFile, Split, natural
from raycap.corpus.layouts.file_roles import ALIASES, NAME_TABLES, SPLITS, table_stem
from raycap.corpus.layouts.image_ids import by_listed_ids, by_own_names
from raycap.corpus.layouts.listing import Files, Tree, last
from raycap.corpus.splits import Holdout, subset
from raycap.corpus.tables.columns import Columns, Role
from raycap.corpus.tables.labels import TASKS, Origin, Table, read_names, read_table
from raycap.corpus.tables.rows import NoHeader
from raycap.errors import InputError
from raycap.storage_retries import patiently


@dataclass
class Labels:
    """What the tables of one split, or of an undivided corpus, say together."""

    values: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By role, and under `manual`."""
    origins: list[Origin] = field(default_factory=list)

    def add(self, table: Table) -> None:
        self.origins.append(table.origin)
        for role, column in table.values.items():
            self.values.setdefault(role, column)

    def add_manual(self, table: Table) -> None:
        table.origin.roles = ["id"]
        self.origins.append(table.origin)
        self.values["manual"] = table.values["concepts"]

    @property
    def ids(self) -> list[str]:
        return list(
            dict.fromkeys(key for task in ("concepts", "captions") for key in self.values.get(task, ()))
        )


@dataclass
class Assembly:
    tree: Tree
    columns: Columns
    holdout: Holdout
    notes: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)

    def read(self, file: ImageFile, values: Sequence[Role], extras: Sequence[Role] = ()) -> Table:
        source = self.tree.source(file)
        table = patiently(f"read {source}", lambda: read_table(source, values, self.columns, extras))
        if (
            len(values) > 1
            and table.values.keys() & set(TASKS)
            and (name := self.columns.rival_id(table.origin.header))
        ):
            files = read_table(source, values, self.columns.model_copy(update={"id": name})).origin.ids
            if list(map(_stem, files)) != list(map(_stem, table.origin.ids)):
                raise InputError(
                    f"{source} has IDs, and other names in its column '{name}'. Say which column names the "
                    f"images' files, as with `columns: {{id: {name}}}` in the job, or --column id={name}."
                )
        return table

    def find(self, files: Files, *stems: str) -> ImageFile | None:
        """The table with the first of these names that any has."""
        tables = [(table_stem(name), name) for name in files]
        for stem in stems:
            if found := [name for each, name in tables if each == stem]:
                if len(found) > 1:
                    raise InputError(f"{self.tree.address} holds both {found[0]} and {found[1]}. Keep one.")
                return files[found[0]]
        return None

    def read_names(self, files: Files) -> None:
        if not self.names and (file := self.find(files, *NAME_TABLES)):
            source = self.tree.source(file)
            try:
                self.names = patiently(f"read {source}", lambda: read_names(source))
            except NoHeader as error:
                self.notes.append(f"Passed over: {error}")

    def split(self, labels: Labels, images: Files, depth: int = 0) -> Split:
        """The images that the tables list, or all where they list none."""
        if not (ids := labels.ids):
            files = by_own_names(self.tree, images, depth)
            return split_of(labels, list(files), files)
        files, rest = by_listed_ids(self.tree, images, ids)
        split, paths = split_of(labels, ids, files), sorted(rest, key=lambda path: natural(last(path)))
        split.unlisted = list(map(last, paths))
        split.unlisted_files = [self.tree.shown(rest[path]) for path in paths]
        return split

    def divided(self, whole: Split, labels: Labels) -> dict[str, Split]:
        """By the split column, or else by the holdout. Images with no labels can only be tested."""
        if (given := labels.values.get("split")) is not None:
            splits = parted(whole, lambda key: given_split(given, key, labels))
            if "test" in splits:
                drop_blank_labels(splits["test"])
            return splits
        if not (whole.concepts or whole.captions):
            return {"test": whole}
        groups = whole.groups or {}
        splits = parted(whole, lambda key: self.holdout.split_of(groups.get(key) or key))
        sizes = ", ".join(f"{len(splits[name].ids) if name in splits else 0:,} {name}" for name in SPLITS)
        by = f"{len(set(groups.values())):,} groups" if groups else "image, because no column names a patient"
        self.notes.append(f"The corpus has no splits, so they are made by {by}: {sizes}.")
        return splits


def _stem(key: str) -> str:
    return last(key.replace("\\", "/"))


def split_of(labels: Labels, ids: list[str], files: Files) -> Split:
    concepts, manual, captions = (
        labels.values.get(name) or None for name in ("concepts", "manual", "captions")
    )
    # "p1" and "P1" in a spreadsheet are more likely one patient than two, and joining two does no harm.
    groups = {key: group.lower() for key, group in labels.values.get("group", {}).items() if group} or None
    return Split(
        sorted(ids, key=natural), files, concepts, manual, captions, groups=groups, origins=labels.origins
    )


def parted(whole: Split, split_for: Callable[[str], str]) -> dict[str, Split]:
    ids = defaultdict(list)
    for key in whole.ids:
        ids[split_for(key)].append(key)
    splits = {name: subset(whole, ids[name]) for name in SPLITS if name in ids}
    first = next(iter(splits.values()))
    first.unlisted, first.unlisted_files = whole.unlisted, whole.unlisted_files
    return splits


def drop_blank_labels(test: Split) -> None:
    """Where every split has the same columns, a test split without labels has them empty."""
    for task in TASKS:
        if not any((test.labels(task) or {}).values()):
            setattr(test, task, None)


def given_split(given: dict[str, str], key: str, labels: Labels) -> str:
    if (name := given.get(key, "").lower()) in ALIASES or name == "validate":
        return ALIASES.get(name, "valid")
    origin = next(each for each in labels.origins if "split" in each.roles)
    place = origin.at(origin.lines[origin.ids.index(key)]) if key in given else origin.file
    raise InputError(f"{place}: the split of {key} is '{name[:40]}', and must be train, valid or test.")
