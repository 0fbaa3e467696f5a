"""Tells from its files' headers whether a corpus has volumes, whose rows need room for several slices.

To know that, a command reads the start of each DICOM and NIfTI file.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raycap.corpus.columnar.arrays import batches, in_numpy, matching, texts
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Corpus, Split, head_of, image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import is_volume
from raycap.corpus.images.signatures import is_dicom, is_gzip, nifti_version, says_one_frame
from raycap.corpus.images.views import Unit
from raycap.corpus.layouts.parquet_images import Cell, forget_groups
from raycap.files import is_local

# Folds and `train_on` mix their rows, which must therefore have one shape.
_POOLED = ("train", "valid", "dev")
_PHOTO = r"(?i)(?:^|\.)(?:jpe?g|png|tiff?|bmp|webp)$"
_HEADER_BYTES = 2**14
_REQUESTS = 16


def unit_of(corpus: Corpus, split: str) -> Unit:
    """What each row of a split stands for. One volume is enough to make it `volume`."""
    if corpus.splits[split].views is not None:
        return "study"
    names = _POOLED if split in _POOLED else (split,)
    if names not in corpus.has_volumes:
        splits = (corpus.splits[name] for name in names if name in corpus.splits)
        corpus.has_volumes[names] = any(_has_a_volume(corpus.fs, each) for each in splits)
    return "volume" if corpus.has_volumes[names] else "image"


def _has_a_volume(fs: Any, split: Split) -> bool:
    table = split.file_table
    may_be_scan = np.ones(len(table.ids), bool)
    for name in table.cells.columns.keys() & {"path", "ending", "name"}:
        names = table.cells.columns[name].cast(pa.large_string()).fill_null(texts([""])[0])
        may_be_scan &= ~matching(names, _PHOTO)
    if not len(rows := np.flatnonzero(may_be_scan & in_numpy(table.cells.columns["size"].is_valid()))):
        return False
    try:
        if _is_photo_cell(fs, table.cells.one(int(rows[0]))):
            return False
        with ThreadPoolExecutor(_REQUESTS) as pool:
            each: Any = map if is_local(fs) else pool.map
            for keys in batches(in_stored_order(table, table.ids.at(rows))):
                if any(each(partial(_is_volume, fs), map(table.get, keys))):
                    return True
        return False
    finally:
        forget_groups()


def _is_photo_cell(fs: Any, file: ImageFile) -> bool:
    """Parquet's cells have no names and no heads, so the first speaks for all unless it is a scan."""
    with suppress(Unreadable):
        return isinstance(file.inside, Cell) and not _is_scan(image_content(fs, file))
    return False


def _is_scan(head: bytes) -> bool:
    return is_dicom(head) or is_gzip(head) or bool(nifti_version(head))


def _is_volume(fs: Any, file: ImageFile) -> bool:
    with suppress(Unreadable):
        head = head_of(fs, file, _HEADER_BYTES)
        if _is_scan(head) and not says_one_frame(head):
            return is_volume(image_content(fs, file) if is_dicom(head) else head)
    return False
