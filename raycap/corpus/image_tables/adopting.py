"""Finds the tables that bring their own images, and has a tree show them as Parquet files with images."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.columnar.local_stamps import DANGLING
from raycap.corpus.image_tables.addresses import files_at
from raycap.corpus.image_tables.copies import ROWS, read_copy
from raycap.corpus.image_tables.image_table import ImageTable, parsed
from raycap.corpus.image_tables.lists import holds_images, read_list
from raycap.corpus.image_tables.saved import DESCRIPTIONS, read_saved, saved_files
from raycap.corpus.image_tables.shards import Shard, is_shard, read_shard
from raycap.corpus.image_tables.spans import Span
from raycap.corpus.layouts.assembly import Assembly
from raycap.corpus.layouts.file_roles import NAME_TABLES, label_stem, split_named_in
from raycap.corpus.layouts.labels.loose_tables import candidates
from raycap.corpus.layouts.listing import Files, Tree, is_zip, last
from raycap.corpus.tables.columns import Columns
from raycap.corpus.tables.labels import TASKS
from raycap.corpus.tables.parquet import is_parquet
from raycap.corpus.tables.rows import Held, NoHeader, Source
from raycap.errors import InputError
from raycap.files import is_local
from raycap.storage_retries import patiently

T = TypeVar("T")

_FILES_AT_ONCE = 8


def is_one_table(tree: Tree) -> bool:
    return tree.is_file and not is_zip(tree.root)


def adopt_tables(tree: Tree, columns: Columns, labelled: bool = True) -> bool:
    """Changes the tree, if it has such tables. Call it only for one that holds no image files."""
    others = tree.sort(with_runs=False)[1]
    sources: dict[str, Source] = {}
    if is_one_table(tree) and tree.root.endswith(ROWS):
        tables, label_names = read_copy(tree)
        sources |= {"cui_mapping.csv": Held("cui_mapping", label_names.encode())} if label_names else {}
    elif any(holds_images(tree.source(others[name]), columns) for name in filter(is_parquet, others)):
        return False
    elif saved := saved_files(tree, others):
        tables = _each(tree, partial(read_saved, columns=columns), saved)
    elif tars := {name: file for name, file in others.items() if is_shard(name) and not file.inside}:
        shards = _each(tree, partial(read_shard, labelled=labelled), tars)
        if _are_archives(tree, columns, shards, others):
            _show_members(tree, shards, others)
            return True
        tables = [shard.table for shard in shards]
    else:
        tables = _lists(tree, columns, others)
    if not (tables := [table for table in tables if table.images]):
        return False
    read = {table.path for table in tables} | {name for name in others if last(name) in DESCRIPTIONS}
    rest = {
        name: file
        for name, file in others.items()
        if name not in read and (label_stem(name) or is_parquet(name))
    }
    _show_tables(tree, tables, columns, sources | {name: tree.source(file) for name, file in rest.items()})
    return True


def _each(tree: Tree, read: Callable[[Any, str, ImageFile], T], files: Files) -> list[T]:
    tree.status.doing = f"Listing the images in {len(files):,} files of {tree.address}"
    with ThreadPoolExecutor(1 if is_local(tree.fs) else _FILES_AT_ONCE) as pool:
        return list(pool.map(partial(read, tree.fs), files, files.values()))


def _lists(tree: Tree, columns: Columns, others: Files) -> list[ImageTable]:
    is_named, found = is_one_table(tree), []
    for name, file in (others if is_named else candidates(Assembly(tree, columns.widened()), others)).items():
        source = tree.source(file)
        with suppress(*() if is_named else (NoHeader,)):
            found.append(patiently(f"read {source}", partial(read_list, name, source, columns, is_named)))
    if is_named and found and found[0] and not found[0].images:
        raise InputError(f"{tree.address} lists no images.")
    return list(filter(None, found))


def _are_archives(tree: Tree, columns: Columns, shards: list[Shard], others: Files) -> bool:
    """Whether the tar files only stand for folders, whose labels are in tables."""
    if any(columns.widened().located(shard.table.columns.column_names, TASKS) for shard in shards):
        return False
    names = [*others, *(name for shard in shards for name in shard.others)]
    return any(is_parquet(name) or label_stem(name) not in (None, *NAME_TABLES) for name in names)


def _show_members(tree: Tree, shards: list[Shard], others: Files) -> None:
    """A shard that is named for a split stands for that split's folder."""
    files = {name: file for name, file in others.items() if not is_shard(name)}
    for shard in shards:
        split = split_named_in(shard.table.path)
        for file in (*shard.table.images, *shard.others.values()):
            assert isinstance(file, ImageFile) and isinstance(file.inside, Span)
            name = file.inside.name
            name = name if not split or split_named_in(name.rpartition("/")[0]) else f"{split}/{name}"
            if (first := files.setdefault(name, file)) is not file:
                raise InputError(
                    f"Two files have the name {name}: {tree.shown(first)} and {tree.shown(file)}."
                )
    tree.become(files)


def _show_tables(tree: Tree, tables: list[ImageTable], columns: Columns, sources: dict[str, Source]) -> None:
    found = _listed_files(tree, tables)
    found[""] = ImageFile(tree.root, 0, DANGLING, Span(0, ""))
    splits = defaultdict(list)
    for table in tables:
        splits[split_named_in(table.path)].append(table)
    # As in Parquet, files that are all named train or for no split are one corpus, yet to be divided.
    for own in [tables] if splits.keys() <= {None, "train"} else splits.values():
        files = [[found[each] if isinstance(each, str) else each for each in table.images] for table in own]
        for table, source in zip(own, parsed(own, files, columns), strict=True):
            sources[f"{table.path}.parquet"] = source
    files_shown = {name: ImageFile(name, 0, "") for name in sources}
    tree.become(files_shown, {files_shown[name]: source for name, source in sources.items()})


def _listed_files(tree: Tree, tables: Iterable[ImageTable]) -> dict[str, ImageFile]:
    """The files at the paths that the tables list. The tree moves to their storage."""
    images = [each for table in tables for each in table.images]
    if not (addresses := dict.fromkeys(each for each in images if each and isinstance(each, str))):
        return {}
    tree.status.doing = f"Looking for the {len(addresses):,} files that {tree.address} lists"
    found, shown = files_at(addresses), next(iter(tables)).shown
    if any(isinstance(each, ImageFile) for each in images):
        if found.fs.protocol != tree.fs.protocol:
            raise InputError(
                f"Some images of {shown} are bytes in {tree.address}, and others are on another kind of "
                f"storage, such as {found.address}. Give all of them as bytes, or all as paths."
            )
    elif all(file.stamp == DANGLING for file in found.files.values()):
        raise InputError(
            f"None of the paths in {shown} leads to a file, such as {next(iter(addresses))}. If it names "
            "images that lie beside it, give their folder. If another column has their paths, set "
            "`columns.image`."
        )
    else:
        tree.fs, tree.root, tree.storage = found.fs, found.top, found.address
    return found.files
