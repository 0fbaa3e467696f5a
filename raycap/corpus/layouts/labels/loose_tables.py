"""Finds the labels among tables of any name."""

import re
from collections.abc import Mapping

from raycap.corpus.columnar.column import Column
from raycap.corpus.layouts.assembly import Assembly
from raycap.corpus.layouts.file_roles import NAME_TABLES, NO_LABELS, split_named_in, table_stem
from raycap.corpus.layouts.labels.table_set import Labels, stacked
from raycap.corpus.layouts.listing import Files, last
from raycap.corpus.tables.columns import Role, has
from raycap.corpus.tables.labels import TASKS, Origin, Table, Task
from raycap.corpus.tables.parquet import is_parquet
from raycap.corpus.tables.repeats import row_kind
from raycap.corpus.tables.rows import NoHeader, RowFault
from raycap.errors import InputError, sample

# More JSON files than this describe single images, as those beside NIfTI files do.
_MOST_JSON_FILES = 30


def loose_labels(assembly: Assembly, files: Files) -> Labels:
    """Each kind of value comes from one table, or from several that share the rows. A name settles a tie."""
    labels, refusals = Labels(), list[InputError]()
    tables: dict[str, Table] = {}
    roles: tuple[Role, ...] = (*TASKS, "group", "split", *(("study",) if assembly.columns.is_wide else ()))
    for name, file in candidates(assembly, files).items():
        try:
            if (assembly.stem(name) or "").endswith("concepts_manual"):
                labels.add_manual(assembly.read(file, ("concepts",)))
            else:
                tables[name] = assembly.read(file, roles)
        except InputError as error:
            if not isinstance(error, NoHeader) and (table_stem(name) or is_parquet(name)):
                raise
            refusals.append(error)
    if parts := {name for task in TASKS for name in _settled(assembly, tables, task)}:
        whole = stacked(_with_split(tables.pop(name), name) for name in sorted(parts))
        labels = Labels(labels.values | whole.values, whole.of_studies, labels.origins + whole.origins)
    for table in tables.values():
        labels.add(table)
    if not labels and refusals:
        raise next((error for error in refusals if isinstance(error, RowFault)), refusals[0])
    assembly.notes += [no_labels_in(table.origin) for table in tables.values() if not labels]
    assembly.notes += [f"Passed over: {error}" for error in refusals]
    return labels


def no_labels_in(origin: Origin) -> str:
    return (
        f"{origin.file} holds no captions or CUIs. {has(origin.header)} If its columns have other names, "
        "give them with `columns` in the job, or with --column."
    )


def candidates(assembly: Assembly, files: Files) -> Files:
    """A workbook or JSON beside a text table of the same name is taken for that table's source."""
    named = [
        name
        for name in files
        if (assembly.stem(name) or is_parquet(name))
        and assembly.stem(name) not in NAME_TABLES
        and not NO_LABELS.search(last(name).lower())
    ]
    plain = set(map(table_stem, named))
    named = [
        name for name in named if table_stem(name) or is_parquet(name) or assembly.stem(name) not in plain
    ]
    documents = {name for name in named if name.lower().endswith(".json")}
    return {
        name: files[name] for name in named if len(documents) <= _MOST_JSON_FILES or name not in documents
    }


def _settled(assembly: Assembly, tables: dict[str, Table], task: Task) -> list[str]:
    """Takes the task from the tables that lose the tie. Gives those that hold a share of the rows each."""

    def are_rivals(names: list[str]) -> bool:
        splits = set(map(split_named_in, names))
        is_by_split = assembly.columns.is_wide and None not in splits and len(splits) == len(names)
        return len(names) > 1 and not is_by_split and not _are_parts({name: tables[name] for name in names})

    holders = [name for name, table in tables.items() if task in table.values]
    chosen = [name for name in holders if assembly.stem(name) == task] or holders
    if are_rivals(chosen):
        # Boxes repeat an image's labels, and a scanner's settings may well be 1 and 0.
        lesser = [
            name
            for name in chosen
            if row_kind(tables[name].origin.header) == "box" or "metadata" in name.lower()
        ]
        chosen = [name for name in chosen if name not in lesser] or chosen
    if are_rivals(chosen):
        chosen = [name for name in chosen if "/" not in name] or chosen
    if are_rivals(chosen):
        clash = f"{assembly.tree.address} has {task} in both {chosen[0]} and {chosen[1]}"
        if task == "captions" or not any("captions" in table.values for table in tables.values()):
            raise InputError(f"{clash}. Keep one, or name the folder that holds just one corpus.")
        assembly.notes.append(f"{clash}, so neither is read. To have labels, keep one.")
        chosen = []
    for name in (name for name in holders if name not in chosen):
        table = tables[name]
        del table.values[task]
        table.origin.roles.remove(task)
        if not table.values.keys() & set(TASKS):
            assembly.notes = [note for note in assembly.notes if note not in table.notes]
        if chosen:
            assembly.notes.append(f"The {task} of {sample(chosen)} are read, and not those of {name}.")
    return chosen if len(chosen) > 1 else []


def _are_parts(tables: Mapping[str, Table]) -> bool:
    """As of sites or years: their names differ only in folders or numbers, and no two have the same ID."""
    kinds = {
        (re.sub("[0-9]+", "", last(name).lower()), split_named_in(name) is None, *table.values)
        for name, table in tables.items()
    }
    ids = (key for table in tables.values() for key in table.origin.ids)
    return len(kinds) == 1 and len(set(ids)) == sum(len(table.origin.keys) for table in tables.values())


def _with_split(table: Table, name: str) -> Table:
    if "split" not in table.values and (split := split_named_in(name)):
        table.values["split"] = Column.of(dict.fromkeys(table.origin.ids, split))
        table.origin.roles.append("split")
    return table
