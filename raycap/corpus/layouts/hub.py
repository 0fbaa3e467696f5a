"""A corpus of Parquet files that hold their images, as the Hugging Face hub keeps them."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from raycap.corpus.corpus import ImageFile, Split
from raycap.corpus.layouts.assembly import Assembly, Labels, split_of
from raycap.corpus.layouts.file_roles import SPLITS, split_named_in
from raycap.corpus.layouts.listing import Files
from raycap.corpus.tables.labels import TASKS, Table
from raycap.corpus.tables.parquet import is_parquet
from raycap.corpus.tables.rows import NoHeader
from raycap.errors import InputError, sample

_FILES_AT_ONCE = 8


def parquet_tables(assembly: Assembly, files: Files, labelled: bool = True) -> dict[str, Table]:
    """Those of the files that are Parquet with images, each of which becomes an `ImageFile`."""

    def read(name: str) -> Table | None:
        with suppress(NoHeader):
            return assembly.read(
                files[name], TASKS if labelled else (), ("group", "split") if labelled else ()
            )
        return None

    names = list(filter(is_parquet, files))
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        found = dict(zip(names, pool.map(read, names), strict=True))
    tables = {name: table for name, table in found.items() if table and "image" in table.values}
    for name, table in tables.items():
        path, _, stamp, inside = files[name]
        if inside:
            raise InputError(f"{table.origin.file} holds images, and lies in a zip. Unpack the zip.")
        table.values["image"] = {
            key: ImageFile(path, 0, stamp, cell) for key, cell in table.values["image"].items()
        }
    return tables


def parquet_splits(assembly: Assembly, tables: dict[str, Table]) -> dict[str, Split]:
    """By the files' names. The hub calls an undivided data set `train`, so that alone is divided."""
    named = defaultdict(list)
    for name, table in tables.items():
        named[split_named_in(name)].append(table)
    if named.keys() <= {None, "train"}:
        whole, labels = joined(list(tables.values()))
        return assembly.divided(whole, labels) if whole.ids else {}
    if None in named:
        files = sample(table.origin.file for table in named[None])
        assembly.notes.append(
            f"These are left out, because their names hold no train, valid or test: {files}"
        )
    return {name: split for name in SPLITS if (split := joined(named[name])[0]).ids}


def joined(tables: list[Table]) -> tuple[Split, Labels]:
    labels, holder = Labels(), dict[str, str]()
    for table in tables:
        origin = table.origin
        labels.origins.append(origin)
        for key, line in zip(origin.ids, origin.lines, strict=True):
            if holder.setdefault(key, origin.file) != origin.file:
                origin.repeats.append((key, line, f"a row of {holder[key]}"))
                continue
            for role, column in table.values.items():
                labels.values.setdefault(role, {})[key] = column[key]
    # The hub gives every split the same columns, so a split without labels has them empty.
    for task in TASKS:
        if not any(labels.values.get(task, {}).values()):
            labels.values.pop(task, None)
    return split_of(labels, list(holder), labels.values.get("image", {})), labels
