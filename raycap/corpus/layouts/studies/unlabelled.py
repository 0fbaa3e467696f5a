"""Groups images that have no labels into studies, as those of the labelled corpus are.

A folder with no study folders in it is one study, unless its DICOM headers show several. Each of those is
then named after its first file. If the corpus's studies had no folders, each file that is not DICOM is a
study.
"""

import posixpath
import re
from collections.abc import Collection, Sequence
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
from raycap.corpus.layouts.labels.table_set import Labels
from raycap.corpus.layouts.listing import Files, last
from raycap.corpus.layouts.studies.flat_exports import BY_HEADERS, Members, headers_at, uid_of
from raycap.corpus.layouts.studies.grouping import folders_as_studies, members, named_in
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
            grouped, how = _without_a_table(assembly, left, depth, names)
        for study, rows in grouped.items():
            found.setdefault(study, []).extend(rest[row] for row in rows)
        assembly.notes.append(f"No table names the study of {len(rest):,} images, so {how}.")
    split = assembly.with_views(Labels(), images, found).split
    assembly.notes.append(count_of_studies([split]))
    return split


def _without_a_table(
    assembly: Assembly, images: Images, depth: int, names: Sequence[str]
) -> tuple[Members, str]:
    """And how they were grouped, in words. The folder that was given may be one study's own."""
    tree, paths, order = assembly.tree, Texts(images.paths), natural_order(images.paths).tolist()
    deepest = max(path.count("/") for path in paths)
    if deepest >= depth > 0 or (not depth and len(set(map(posixpath.dirname, paths))) > 1):
        return folders_as_studies(images, depth or 1, names), "their folders are taken for studies"
    studies: dict[tuple[str, str] | None, list[int]] = {}
    for row, header in zip(order, headers_at(tree, images, order), strict=True):
        studies.setdefault((header.patient, uid) if (uid := uid_of(header)) else None, []).append(row)
    if len(studies) == 1 and depth != BY_HEADERS and (depth or None not in studies):
        how = "they are taken for one study. To have a row for each file, name the files and not their folder"
        return {re.sub(r"(?i)\.zip$", "", last(tree.root)): order}, how
    alone = {names[row]: [row] for row in studies.pop(None, [])}
    if not studies:
        return alone, "each is taken for a study of its own"
    assembly.study_depth, firsts = BY_HEADERS, [rows[0] for rows in studies.values()]
    # Studies that lie in folders of their own keep those names. An anonymiser may give all studies one UID.
    folders = [paths[row].partition("/")[0] for row in firsts if "/" in paths[row] and depth != BY_HEADERS]
    choices = (folders, [key[1] for key in studies if key], [names[row] for row in firsts])
    keys = next(each for each in choices if len(set(each)) == len(studies))
    return dict(zip(keys, studies.values(), strict=True)) | alone, "their DICOM headers group them"


def _by_tables(assembly: Assembly, images: Images, others: Files) -> Members:
    """By the table that finds the most studies among these images."""
    found = Members()
    for name in filter(label_stem, others):
        labels = Labels()
        with suppress(NoHeader):
            labels.add(assembly.read(others[name], ("study",)))
            listed = members(assembly.tree, images, labels, named_in(labels), [])[0]
            found = max(found, {study: rows for study, rows in listed.items() if rows}, key=len)
    return found


def count_of_studies(splits: Collection[Split]) -> str:
    sizes = [len(views) for split in splits for views in (split.views or {}).values()]
    studies, large = sum(len(split.ids) for split in splits), sum(size > STUDY_VIEWS for size in sizes)
    subject = "1 study has" if studies == 1 else f"{studies:,} studies have"
    said = f"The study is the unit: {subject} {sum(sizes):,} image{'s' * (sum(sizes) != 1)}."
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
    is_whole = sum(map(len, found.values())) >= len(paths)
    if not is_whole and assembly.study_depth == BY_HEADERS:
        found = _without_a_table(assembly, images, BY_HEADERS, names)[0]
    elif not is_whole:
        # The split's own folder is no study.
        is_flat = {last(posixpath.dirname(path)).lower() for path in paths} <= set(ALIASES)
        found = folders_as_studies(images, 0 if is_flat else assembly.study_depth or 0, names)
    grouped = assembly.with_views(Labels(), images, found).split
    split.ids, split.files, split.views = grouped.ids, grouped.files, grouped.views
