"""Gives images their IDs, and finds the image of each ID that a table lists.

Where a PNG and a DICOM file share a path, the PNG is used.
"""

import posixpath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import in_numpy, matching, numbers, positions, taken, texts
from raycap.corpus.columnar.file_table import FileTable, shared_start
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.layouts.listing import Tree, last
from raycap.corpus.tables.labels import IMAGE_ENDINGS, SCAN_ENDINGS, first_unprintable, image_ids
from raycap.errors import InputError


class Images(NamedTuple):
    """A listing in which no two images have one path, once their endings are left off."""

    files: FileTable
    paths: pa.Array

    @staticmethod
    def of(tree: Tree, files: FileTable) -> "Images":
        """An export wins over the DICOM file beside it."""
        tree.status.doing = f"Matching {len(files):,} images with their IDs"
        paths = image_ids(files.ids.array)
        if not len(rows := _repeated(paths)):
            return Images(files, paths)
        kept, chosen = np.ones(len(paths), bool), dict[str, int]()
        for name, row in sorted(zip(files.ids.at(rows), rows.tolist(), strict=True)):
            if (earlier := chosen.setdefault(path := paths[row].as_py(), row)) != row:
                if _is_export(files.ids[earlier]) == _is_export(name):
                    raise _clash(tree, files, last(path), [earlier, row])
                chosen[path], dropped = (row, earlier) if _is_export(name) else (earlier, row)
                kept[dropped] = False
                tree.originals[files.cells.one(chosen[path])] = files.cells.one(dropped)
        return Images(files.where(kept), paths.filter(numbers(kept)))


def own_names(tree: Tree, images: Images, depth: int = 0) -> pa.Array:
    """Their stems or, where folders repeat those, their paths without the first `depth` parts."""
    names = ends_of(images.paths, 1)
    if len(_repeated(names)):
        names = _last_items(pc.split_pattern(images.paths, "/", max_splits=depth))
    if (row := first_unprintable(names)) is not None:
        shown = tree.shown(images.files.cells.one(row))
        raise InputError(f"The name of {shown!r} cannot be an ID. Rename the file.")
    return names


def rows_of(tree: Tree, images: Images, ids: pa.Array, notes: list[str]) -> np.ndarray:
    """The image of each ID, or -1. An ID is a stem, or the end of a path."""
    wanted = _as_paths(tree, ids)
    rows = positions(wanted, images.paths).copy() if len(images.paths) else np.full(len(ids), -1, np.int32)
    is_whole_path = rows >= 0
    for slashes in np.unique(in_numpy(pc.count_substring(wanted, "/"))[~is_whole_path]).tolist():
        owners = positions(ends_of(images.paths, slashes + 1), wanted)
        found = np.flatnonzero((owners >= 0) & ~is_whole_path[owners])
        rows[owners[found]] = found
        if len(shared := owners[found][rows[owners[found]] != found]):
            advice = " Give the table their paths as IDs."
            raise _clash(
                tree,
                images.files,
                ids[shared[0]].as_py(),
                np.flatnonzero(owners == shared[0]).tolist(),
                advice,
            )
    return rows if not len(ids) or rows.max() >= 0 else _without_leading_folders(images, wanted, notes)


def ends_of(paths: pa.Array, parts: int) -> pa.Array:
    """The last few parts of each path."""
    pieces = pc.split_pattern(paths, "/", max_splits=parts, reverse=True)
    ends = _last_items(pieces)
    if parts > 1:
        is_longer = numbers(np.diff(in_numpy(pieces.offsets)) > parts)
        ends = pc.if_else(is_longer, pc.binary_join(pc.list_slice(pieces, 1), texts("/")[0]), paths)
    return pc.utf8_trim_whitespace(ends)


def _without_leading_folders(images: Images, wanted: pa.Array, notes: list[str]) -> np.ndarray:
    """CheXpert's paths all begin with the corpus's own folder. What remains must be an image's whole path."""
    shared = shared_start(list(pc.min_max(wanted).as_py().values()))
    for end in (at + 1 for at, letter in enumerate(shared) if letter == "/"):
        rows = positions(pc.utf8_replace_slice(wanted, 0, end, ""), images.paths)
        if rows.max() >= 0:
            notes.append(
                f"The tables' paths begin with {shared[:end]}, which is taken for the corpus's own folder."
            )
            return rows
    return np.full(len(wanted), -1, np.int32)


def _last_items(lists: pa.Array) -> pa.Array:
    return taken(lists.values, in_numpy(lists.offsets)[1:] - 1)


def _repeated(values: pa.Array) -> np.ndarray:
    """The rows whose value another has too."""
    codes = in_numpy(values.dictionary_encode().indices)
    return np.flatnonzero(np.bincount(codes)[codes] > 1)


def _is_export(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS) and not name.lower().endswith(SCAN_ENDINGS)


def _as_paths(tree: Tree, ids: pa.Array) -> pa.Array:
    odd = matching(ids, r"\\|//|^/|/$|(^|/)\.\.?(/|$)")
    if not odd.any():
        return ids
    given = Texts(ids.filter(numbers(odd)))
    plain = (posixpath.normpath(key.replace("\\", "/")).removeprefix(f"{tree.root}/") for key in given)
    return pc.replace_with_mask(ids, numbers(odd), texts(plain))


def _clash(tree: Tree, files: FileTable, key: str, rows: list[int], advice: str = "") -> InputError:
    one, other, *_ = sorted(tree.shown(files.cells.one(row)) for row in rows)
    return InputError(f"Two images have the ID {key}: {one} and {other}.{advice}")
