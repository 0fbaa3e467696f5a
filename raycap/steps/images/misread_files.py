"""Finds stored pixels of files that are now decoded differently, or that were rejected and are now read."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import decode, scan_in
from raycap.corpus.images.signatures import is_dicom
from raycap.steps.core.corrections import Correction, Stored
from raycap.store.checksums import Damaged
from raycap.store.shards import Shard

_PHOTOS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
_READERS = 8


def _holds_a_misread_file(stored: Stored) -> bool:
    if stored.split is None:
        return False
    ids, files, rejects = stored.split.ids, stored.split.files, stored.result.facts.get("rejects", {})
    shard_size = (stored.result.record() or {})["identity"]["shard_size"]
    with ThreadPoolExecutor(_READERS) as pool:
        for number, start in enumerate(range(0, len(ids), shard_size)):
            keys = [key for key in ids[start : start + shard_size] if key in files]
            keys = in_stored_order(files, (key for key in keys if key in rejects or may_be_scan(files[key])))
            decoded = pool.map(
                partial(_if_in_doubt, stored.node.step, stored.fs),
                map(files.get, keys),
                map(rejects.__contains__, keys),
            )
            now = {key: pixels for key, pixels in zip(keys, decoded, strict=True) if pixels is not None}
            if not now.keys().isdisjoint(rejects):
                return True
            # A damaged shard is decoded again anyway.
            with suppress(Damaged, KeyError):
                then = Shard(stored.result, number, False).read().take(list(now)).values if now else ()
                if any(
                    np.abs(old.astype(int) - new).max() > 1
                    for old, new in zip(then, now.values(), strict=True)
                ):
                    return True
    return False


def may_be_scan(file: ImageFile) -> bool:
    return not getattr(file.inside, "name", file.path).lower().endswith(_PHOTOS)


def _if_in_doubt(step: Any, fs: Any, file: ImageFile | None, was_rejected: bool) -> np.ndarray | None:
    """Its pixels, unless its header shows that they cannot have changed."""
    with suppress(Unreadable):
        content = image_content(fs, file)
        scan: Any = not was_rejected and is_dicom(content) and scan_in(content)
        if was_rejected or (scan and scan.has_unusual_greys()):
            return decode(content, step.size, step.shape, step.draft)
    return None


MISREAD_FILES = Correction(
    "misread-files",
    "rows",
    "an earlier raycap gave some of its DICOM files wrong grey levels, or rejected files that are now read",
    _holds_a_misread_file,
)
