"""Looks further where the usual places and names give no labels: in other folders, and in any column."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from raycap.corpus.columnar.arrays import matching, texts
from raycap.corpus.layouts.assembly import Assembly
from raycap.corpus.layouts.file_roles import NAMED_FOR_LABELS
from raycap.corpus.layouts.image_ids import Images, rows_of
from raycap.corpus.layouts.labels.loose_tables import candidates
from raycap.corpus.layouts.listing import Files, Tree, ending_in, is_zip
from raycap.corpus.layouts.studies.flat_exports import by_headers
from raycap.corpus.patients.headers import OTHER_ENDINGS
from raycap.corpus.tables.labels import first_cells, image_ids
from raycap.errors import InputError
from raycap.storage_retries import patiently

_ROWS, _FILES = 2000, 5000
# Row numbers, ages and the like would match images that are named 1, 2 and 3.
_SHORTEST_NUMBER = 6


def tables_near(assembly: Assembly, top: Files, with_images: Collection[str]) -> Iterator[Files]:
    """First with those in folders that are named for labels, and then with all.

    `with_images` are the splits' folders, which have been listed.
    """
    tree, near = assembly.tree, dict(top)
    folders = [name for name in tree.names if name not in with_images and (is_zip(name) or "." not in name)]
    for name in filter(lambda name: NAMED_FOR_LABELS.search(name.lower()), folders):
        near |= _files_in(assembly, name)
    yield near
    for name in folders:
        _files_in(assembly, name)
    if len(assembly.met) > len(near):
        yield dict(assembly.met)


def _files_in(assembly: Assembly, folder: str) -> Files:
    """A zip that cannot be opened need be no part of the corpus."""
    with suppress(InputError):
        return assembly.sort(folder, with_runs=False)[1]
    return {}


def key_column(assembly: Assembly) -> dict[str, str]:
    """The column whose first cells name the most images or, failing that, studies in DICOM headers.

    It is given as a setting of `columns`, and may have any name.
    """
    tree = assembly.tree
    if not tree.has_met_images or not (columns := _names_in_columns(assembly)):
        return {}
    with suppress(InputError):
        listings = [Images.of(tree, listing) for listing in tree.listings()]
        for role, count in (("id", _images_named), ("study", _studies_named)):
            found = {name: sum(count(tree, each, own) for each in listings) for name, own in columns.items()}
            name = max(found, key=found.__getitem__)
            # A label or a view may be the name of a stray image.
            if found[name] >= min(2, sum(len(each.files) for each in listings)):
                return {role: name}
    return {}


def _names_in_columns(assembly: Assembly) -> dict[str, set[str]]:
    columns = defaultdict[str, set[str]](set)
    for file in candidates(assembly, assembly.met).values():
        with suppress(InputError):
            source = assembly.tree.source(file)
            for name, cells in patiently(f"read {source}", partial(first_cells, source, _ROWS)).items():
                columns[name].update(cell for cell in map(str.strip, cells) if not _is_a_count(cell))
    return {name: cells for name, cells in columns.items() if cells}


def _images_named(tree: Tree, images: Images, names: set[str]) -> int:
    with suppress(InputError):
        return int(np.sum(rows_of(tree, images, image_ids(texts(names)).unique(), []) >= 0))
    return 0


def _studies_named(tree: Tree, images: Images, names: set[str]) -> int:
    """By a sample of the files, which is enough to tell the columns apart."""
    rows = np.flatnonzero(~matching(images.files.ids.array, ending_in(OTHER_ENDINGS)))
    return len(by_headers(tree, images, names, rows[:: 1 + len(rows) // _FILES].tolist()))


def _is_a_count(cell: str) -> bool:
    return not cell or (cell.isdigit() and len(cell) < _SHORTEST_NUMBER)
