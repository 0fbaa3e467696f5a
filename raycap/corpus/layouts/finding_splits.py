"""Finds the splits, tables and images of a corpus, in whichever layout it has.

A split's images are those that its tables list, or all in its folder if it has no table. Unpacked images go
before a zip beside them. Folders that are named for splits divide a plain folder, unless a table has a split
column.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from raycap.corpus.columnar.arrays import matching
from raycap.corpus.columnar.file_table import FileTable, joined_files
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import Split
from raycap.corpus.layouts.assembly import Assembly, drop_blank_labels, given_splits, parted
from raycap.corpus.layouts.file_roles import ALIASES, NAME_TABLES, SPLITS, aliases_of, label_stem, usual_name
from raycap.corpus.layouts.hub import parquet_splits, parquet_tables
from raycap.corpus.layouts.image_ids import Images
from raycap.corpus.layouts.labels.beside_images import add_labels_beside
from raycap.corpus.layouts.labels.loose_tables import loose_labels
from raycap.corpus.layouts.labels.table_search import tables_near
from raycap.corpus.layouts.labels.table_set import Labels
from raycap.corpus.layouts.listing import Files
from raycap.corpus.tables.columns import Role
from raycap.corpus.tables.labels import TASKS
from raycap.corpus.tables.parquet import is_parquet
from raycap.corpus.tables.rows import NoHeader
from raycap.errors import InputError, sample

_IMAGE_FOLDERS = ("{}", "{}_images", "{}.zip", "{}_images.zip")
_TASK_TABLES = {f"{split}_{task}" for split in SPLITS for task in TASKS}


def find_splits(assembly: Assembly) -> dict[str, Split]:
    return (not assembly.tree.sources and _own_splits(assembly)) or _undivided(assembly)


def _own_splits(assembly: Assembly) -> dict[str, Split]:
    """The splits that the names at the corpus's top tell of."""
    tree = assembly.tree
    assembly.met |= {name: file for name in filter(label_stem, tree.names) if (file := tree.at_top(name))}
    top = {name: file for name, file in assembly.met.items() if assembly.stem(name)}
    entries = _entries(tree.names)
    assembly.read_names(top)
    splits, folders, in_common = {}, {}, {}
    by_task = any(assembly.stem(name) in _TASK_TABLES for name in top)
    for name in SPLITS:
        aliases = aliases_of(name)
        forms = [form.format(each) for each in aliases for form in _IMAGE_FOLDERS]
        images, inner = _images_in(assembly, [entries[form] for form in forms if form in entries])
        assembly.read_names(inner)
        labels = _split_labels(assembly, aliases, top, inner, by_task)
        if labels and not images.files:
            in_common[name] = labels
        elif images.files:
            if labels or not top:
                add_labels_beside(assembly, labels, images, inner, depth=1)
            splits[name], folders[name] = assembly.split(labels, images, depth=1), images
    if in_common:
        common = _images_in(
            assembly, [entries[form] for form in ("images", "images.zip") if form in entries]
        )[0]
        if not common.files and not splits:
            common = Images.of(tree, assembly.sort(with_runs=False)[0])
        matches = {name: assembly.matched(labels, common) for name, labels in in_common.items()}
        splits |= {name: each.split for name, each in matches.items()}
        # Of splits that share a folder, the first reports the images that none lists.
        is_used = np.any([each.is_used for each in matches.values()], axis=0)
        assembly.note_unlisted(splits[next(iter(matches))], common, ~is_used)
    if "train" in splits and not any(split.origins for split in splits.values()):
        own = [entries.get(form.format(alias), "") for alias in ALIASES for form in _IMAGE_FOLDERS]
        for tables in tables_near(assembly, top, own):
            assembly.read_names(tables)
            try:
                splits = _sharing_tables(assembly, tables, folders, splits)
            except NoHeader as error:
                assembly.notes.append(f"Passed over: {error}")
            if any(split.origins for split in splits.values()):
                break
    if "test" in splits and not by_task:
        drop_blank_labels(splits["test"])
    unread = [name for name in top if assembly.stem(name) not in (None, *NAME_TABLES)]
    if splits and unread and "train" not in splits and not any(split.origins for split in splits.values()):
        assembly.notes.append(
            f"Only the images in {', '.join(splits)} are used, and {sample(unread)} is not. "
            "Put the labelled images in a folder named train."
        )
    return {name: splits[name] for name in SPLITS if name in splits}


def _entries(names: Sequence[str]) -> dict[str, str]:
    """The folders and zips at the top, by their usual names."""
    return {usual_name(name): name for name in names if "." not in name or name.lower().endswith(".zip")}


def _images_in(assembly: Assembly, folders: Sequence[str]) -> tuple[Images, Files]:
    """The images of the first of these folders or zips that has any, and the other files met on the way."""
    images, met = FileTable.listing({}), Files()
    for folder in folders:
        images, others = assembly.sort(folder)
        met |= others
        if images:
            break
    return Images.of(assembly.tree, images), met


def _split_labels(
    assembly: Assembly, aliases: Sequence[str], top: Files, inner: Files, by_task: bool
) -> Labels:
    """From the tables named for the split at the top, or else from those among its images.

    Where a corpus has its tables `by_task`, a test.csv is more likely someone's predictions than gold.
    """
    labels = Labels()
    # A corpus that has its splits is grouped only on request, so a column alone changes no `resplit`.
    extras: tuple[Role, ...] = ("group",) if assembly.columns.group or assembly.columns.is_wide else ()
    inner = {name: file for name, file in inner.items() if assembly.stem(name)}
    for kind in ("concepts", "captions", "concepts_manual"):
        stems = [f"{alias}_{kind}" for alias in aliases]
        if file := assembly.find(top, *stems) or assembly.find(inner, *stems, kind):
            table = assembly.read(file, ("captions" if kind == "captions" else "concepts",), extras)
            (labels.add_manual if kind == "concepts_manual" else labels.add)(table)
    if not labels and (
        file := assembly.find(top, *aliases)
        or assembly.find(inner, "metadata", "labels", "_annotations.coco")
    ):
        try:
            if by_task:
                raise NoHeader(
                    f"{assembly.tree.shown(file)} is not named for a task, as the other tables are."
                )
            labels.add(assembly.read(file, TASKS, extras))
        except NoHeader as error:
            assembly.notes.append(f"Passed over: {error}")
    if labels.of_studies and "study" not in labels.values:
        _add_members(assembly, labels, top | inner)
    if assembly.columns.group and labels and not labels.has("group"):
        _add_licences(assembly, labels, top)
    return labels


def _add_members(assembly: Assembly, labels: Labels, files: Files) -> None:
    """Any table may name each image's study."""
    for file in files.values():
        with suppress(NoHeader):
            if "study" in (table := assembly.read(file, ("study",))).values:
                labels.add(table)
                return


def _add_licences(assembly: Assembly, labels: Labels, top: Files) -> None:
    """ROCOv2 names each image's article in its table of licences."""
    if file := assembly.find(top, "license_information"):
        table = assembly.read(file, ("group",))
        table.origin.roles = ["id"]
        labels.origins.append(table.origin)
        labels.values["group"] = table.values["group"].moved_to(Texts(labels.ids))


def _sharing_tables(
    assembly: Assembly, top: Files, folders: dict[str, Images], unlabelled: dict[str, Split]
) -> dict[str, Split]:
    """A folder for each split, and tables for them all. A folder that has no rows stays unlabelled.

    A table's split column goes before the folders.
    """
    images = Images.of(assembly.tree, joined_files(each.files for each in folders.values()))
    labels = loose_labels(assembly, top)
    add_labels_beside(assembly, labels, images, assembly.met)
    if not labels:
        return unlabelled
    matched = assembly.matched(labels, images)
    folder_of = np.repeat([*folders, "train"], [*(len(each.files) for each in folders.values()), 1])
    splits = parted(
        matched.split, given_splits(matched.split, matched.labels, folder_of[matched.rows].tolist())
    )
    is_unlisted = ~matched.is_used & np.isin(folder_of[:-1], list(splits))
    assembly.note_unlisted(next(iter(splits.values())), images, is_unlisted)
    return unlabelled | splits


def _undivided(assembly: Assembly) -> dict[str, Split]:
    """Parquet files, or a plain folder."""
    files, others = assembly.sort(with_runs=False)
    parts = parquet_tables(assembly, others)
    assembly.read_names(others)
    if parts:
        return parquet_splits(assembly, parts)
    if not files:
        # Parquet whose images have another column name is no corpus either, and its refusal says why.
        loose_labels(assembly, {name: others[name] for name in filter(is_parquet, others)})
        return {}
    images, labels = Images.of(assembly.tree, files), loose_labels(assembly, others)
    add_labels_beside(assembly, labels, images, others)
    whole, labels, rows, is_used = assembly.matched(labels, images)
    assembly.note_unlisted(whole, images, ~is_used)
    if labels and "split" not in labels.values and (homes := _folders_named(assembly, images)):
        splits = parted(whole, (homes[row] if row >= 0 else "train" for row in rows.tolist()))
        if "test" in splits:
            drop_blank_labels(splits["test"])
        return splits
    return assembly.divided(whole, labels)


def _folders_named(assembly: Assembly, images: Images) -> list[str]:
    """Each image's split, where deeper folders such as images/train and images/test tell of several."""
    if not matching(images.paths, f"(?i)(^|/)({'|'.join(ALIASES)})/").any():
        return []
    homes = [
        next((ALIASES[folder] for folder in path.lower().split("/")[-2::-1] if folder in ALIASES), "")
        for path in Texts(images.paths)
    ]
    if len(set(homes) - {""}) < 2:
        return []
    if outside := sorted(
        assembly.tree.shown(images.files.cells.one(row)) for row, home in enumerate(homes) if not home
    ):
        raise InputError(
            f"{assembly.tree.address} has folders named for splits, and images outside them: "
            f"{sample(outside)}. Move those, or give the table a `split` column."
        )
    return homes
