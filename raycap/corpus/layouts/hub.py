"""A corpus of tables that bring their own images, as the Parquet files of the Hugging Face hub do.

Without an ID column, an image's ID is its stored path, or else the file's name and the row's number.
"""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from raycap.corpus.columnar.file_table import FileTable, ImageFile
from raycap.corpus.columnar.natural_order import natural_order
from raycap.corpus.corpus import Split
from raycap.corpus.layouts.assembly import Assembly, split_of
from raycap.corpus.layouts.file_roles import SPLITS, split_named_in
from raycap.corpus.layouts.image_ids import Images
from raycap.corpus.layouts.labels.loose_tables import no_labels_in
from raycap.corpus.layouts.labels.table_set import Labels, stacked
from raycap.corpus.layouts.listing import Files
from raycap.corpus.tables.labels import TASKS, Table
from raycap.corpus.tables.parquet import is_parquet
from raycap.corpus.tables.rows import NoHeader
from raycap.errors import InputError, sample

_FILES_AT_ONCE = 8

Part = tuple[Table, ImageFile]


def parquet_tables(assembly: Assembly, files: Files, labelled: bool = True) -> dict[str, Part]:
    """Those of the files that are Parquet with images."""

    def read(name: str) -> Table | None:
        with suppress(NoHeader):
            return assembly.read(
                files[name], TASKS if labelled else (), ("group", "split") if labelled else ()
            )
        return None

    names = list(filter(is_parquet, files))
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        found = dict(zip(names, pool.map(read, names), strict=True))
    parts = {name: (table, files[name]) for name, table in found.items() if table and table.cells is not None}
    for table, file in parts.values():
        if file.inside:
            raise InputError(f"{table.origin.file} holds images, and lies in a zip. Unpack the zip.")
    return parts


def parquet_splits(assembly: Assembly, parts: dict[str, Part]) -> dict[str, Split]:
    """By the files' names. The hub calls an undivided data set `train`, so that alone is divided."""
    named = defaultdict(list)
    for name, part in parts.items():
        named[split_named_in(name)].append(part)
    if named.keys() <= {None, "train"}:
        whole, labels = joined(assembly, list(parts.values()))
        assembly.notes += [no_labels_in(labels.origins[0])] if not labels else []
        return assembly.divided(whole, labels) if whole.ids else {}
    if None in named:
        files = sample(table.origin.file for table, _ in named[None])
        assembly.notes.append(
            f"These are left out, because their names hold no train, valid or test: {files}"
        )
    return {name: split for name in SPLITS if (split := joined(assembly, named[name])[0]).ids}


def joined(assembly: Assembly, parts: list[Part]) -> tuple[Split, Labels]:
    labels, files = stacked(table for table, _ in parts), Files()
    for table, (path, _, stamp, _) in parts:
        for key, cell in zip(table.origin.ids, table.cells or (), strict=True):
            files.setdefault(key, cell if isinstance(cell, ImageFile) else ImageFile(path, 0, stamp, cell))
    # The hub gives every split the same columns, so a split without labels has them empty.
    for task in TASKS:
        if not any(labels.values.get(task, {}).values()):
            labels.values.pop(task, None)
    listing = FileTable.listing(files)
    if assembly.are_of_studies(labels):
        return assembly.matched(labels, Images(listing, listing.ids.array))[:2]
    return split_of(labels, listing.picked(natural_order(listing.ids.array))), labels
