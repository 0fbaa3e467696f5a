"""Looks further where the usual places and names give no labels: in other folders, and in any column."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from raycap.corpus.columnar.arrays import texts
from raycap.corpus.layouts.assembly import Assembly
from raycap.corpus.layouts.file_roles import NAMED_FOR_LABELS
from raycap.corpus.layouts.image_ids import Images, rows_of
from raycap.corpus.layouts.listing import Files, is_zip
from raycap.corpus.layouts.loose_tables import candidates
from raycap.corpus.tables.labels import first_cells, image_ids
from raycap.errors import InputError
from raycap.storage_retries import patiently

_ROWS = 2000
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


def naming_column(assembly: Assembly) -> str | None:
    """The column whose first cells name the most images, whatever it is called."""
    if not assembly.tree.has_met_images or not (files := candidates(assembly, assembly.met)):
        return None
    found: dict[str, int] = {}
    with suppress(InputError):
        tree = assembly.tree
        listings = [Images.of(tree, listing) for listing in tree.listings()]
        for file in files.values():
            with suppress(InputError):
                source = tree.source(file)
                for name, cells in patiently(f"read {source}", partial(first_cells, source, _ROWS)).items():
                    found[name] = found.get(name, 0) + sum(_named(assembly, each, cells) for each in listings)
    return max(filter(found.__getitem__, found), key=found.__getitem__, default=None)


def _named(assembly: Assembly, images: Images, cells: Sequence[str]) -> int:
    names = [cell for cell in dict.fromkeys(map(str.strip, cells)) if not _is_a_count(cell)]
    with suppress(InputError):
        ids = image_ids(texts(names)).unique()
        count = int(np.sum(rows_of(assembly.tree, images, ids, []) >= 0)) if names else 0
        # A label or a view may be the name of a stray image.
        return count if count > 1 or len(cells) == 1 else 0
    return 0


def _is_a_count(cell: str) -> bool:
    return not cell or (cell.isdigit() and len(cell) < _SHORTEST_NUMBER)
