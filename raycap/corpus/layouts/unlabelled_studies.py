"""Groups images that have no labels into studies, as those of the labelled corpus are.

A folder with no study folders in it is one study, unless its DICOM headers show several. Each of those is
then named after its first file. If the corpus's studies had no folders, each file that is not DICOM is a
study.
"""

import posixpath
import re
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from raycap.corpus.columnar.arrays import taken
from raycap.corpus.columnar.file_table import FileTable
from raycap.corpus.columnar.natural_order import natural_order
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import Split
from raycap.corpus.images.views import STUDY_VIEWS
from raycap.corpus.layouts.assembly import Assembly
from raycap.corpus.layouts.file_roles import ALIASES, label_stem
from raycap.corpus.layouts.image_ids import Images, own_names
from raycap.corpus.layouts.listing import Files, Tree, last
from raycap.corpus.layouts.studies import Members, folders_as_studies, members, named_in
from raycap.corpus.layouts.table_set import Labels
from raycap.corpus.patients.headers import headers_of
from raycap.corpus.tables.rows import NoHeader


def new_studies(assembly: Assembly, images: Images, others: Files, depth: int) -> Split:
    """By a table that names each image's study, or else by folders and headers."""
    tree, found = assembly.tree, _by_tables(assembly, images, others)
    used = set(chain(*found.values()))
    if rest := [row for row in range(len(images.paths)) if row not in used]:
        left = Images(images.files.picked(np.array(rest)), taken(images.paths, np.array(rest)))
        names = Texts(own_names(tree, images)).at(np.array(rest))
        if found:
            grouped, how = folders_as_studies(left, depth, names), "they go by their folders, or stand alone"
        else:
            grouped, how = _without_a_table(tree, left, depth, names)
        for study, rows in grouped.items():
            found.setdefault(study, []).extend(rest[row] for row in rows)
        assembly.notes.append(f"No table names the study of {len(rest):,} images, so {how}.")
    split = assembly.with_views(Labels(), images, found).split
    assembly.notes.append(count_of_studies([split]))
    return split


def _without_a_table(tree: Tree, images: Images, depth: int, names: Sequence[str]) -> tuple[Members, str]:
    """And how they were grouped, in words. The folder that was given may be one study's own."""
    paths, order = Texts(images.paths), natural_order(images.paths)
    deepest = max(path.count("/") for path in paths)
    if deepest >= depth > 0 or (not depth and len(set(map(posixpath.dirname, paths))) > 1):
        return folders_as_studies(images, depth or 1, names), "their folders are taken for studies"
    headers = headers_of(tree.fs, ([tree.originals.get(file, file)] for file in images.files.cells.at(order)))
    studies: dict[Hashable, list[int]] = {}
    for row, header in zip(order.tolist(), headers, strict=True):
        studies.setdefault((header.patient, header.study) if header.study else None, []).append(row)
    if len(studies) == 1 and (depth or None not in studies):
        how = "they are taken for one study. To have a row for each file, name the files and not their folder"
        return {re.sub(r"(?i)\.zip$", "", last(tree.root)): order.tolist()}, how
    alone = studies.pop(None, [])
    # Studies that lie in folders of their own keep those names.
    tops = [
        paths[rows[0]].partition("/")[0] if "/" in paths[rows[0]] else names[rows[0]]
        for rows in studies.values()
    ]
    keys = tops if len(set(tops)) == len(tops) else [names[rows[0]] for rows in studies.values()]
    how = "their DICOM headers group them" if studies else "each is taken for a study of its own"
    return dict(zip(keys, studies.values(), strict=True)) | {names[row]: [row] for row in alone}, how


def _by_tables(assembly: Assembly, images: Images, others: Files) -> Members:
    """By the table that finds the most studies among these images."""
    found = Members()
    for name in filter(label_stem, others):
        labels = Labels()
        with suppress(NoHeader):
            labels.add(assembly.read(others[name], ("study",)))
            listed = members(assembly.tree, images, labels, named_in(labels), [])
            found = max(found, {study: rows for study, rows in listed.items() if rows}, key=len)
    return found


def count_of_studies(splits: Collection[Split]) -> str:
    sizes = [len(views) for split in splits for views in (split.views or {}).values()]
    studies, large = sum(len(split.ids) for split in splits), sum(size > STUDY_VIEWS for size in sizes)
    said = f"The study is the unit: {studies:,} studies have {sum(sizes):,} images."
    if large:
        said += (
            f" {large:,} have more than {STUDY_VIEWS}, up to {max(sizes):,}. Models see {STUDY_VIEWS} of "
            "each, unless `decode` sets `views`."
        )
    return said


def group_unlabelled(assembly: Assembly, split: Split) -> None:
    """A split with no labels has its studies in a table that names them all, or else in folders."""
    tree = assembly.tree
    paths = [tree.shown(file).removeprefix(f"{tree.address}/") for file in split.files.values()]
    images, names = (
        Images.of(tree, FileTable.listing(dict(zip(paths, split.files.values(), strict=True)))),
        list(split.files),
    )
    found = _by_tables(assembly, images, assembly.met)
    if sum(map(len, found.values())) < len(paths):
        # The split's own folder is no study.
        is_flat = {last(posixpath.dirname(path)).lower() for path in paths} <= set(ALIASES)
        found = folders_as_studies(images, 0 if is_flat else assembly.study_depth or 0, names)
    grouped = assembly.with_views(Labels(), images, found).split
    split.ids, split.files, split.views = grouped.ids, grouped.files, grouped.views
