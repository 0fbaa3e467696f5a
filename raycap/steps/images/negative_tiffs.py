"""Finds stored pixels that are the negative of a 16-bit TIFF in which 0 is white."""

from contextlib import suppress

import numpy as np

from raycap.corpus.corpus import image_content
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import decode
from raycap.corpus.images.photos import is_deep_white_is_zero
from raycap.steps.core.corrections import Correction, Stored
from raycap.store.checksums import Damaged
from raycap.store.shards import Shard


def _holds_a_negative(stored: Stored) -> bool:
    """One such image tells for all."""
    step, shard_size = stored.node.step, (stored.result.record() or {})["identity"]["shard_size"]
    ids, files = (stored.split.ids, stored.split.files) if stored.split else ([], {})
    for place, key in enumerate(ids):
        file = files.get(key)
        if not file or not getattr(file.inside, "name", file.path).lower().endswith((".tif", ".tiff")):
            continue
        with suppress(Unreadable, Damaged, KeyError):
            if is_deep_white_is_zero(content := image_content(stored.fs, file)):
                then = Shard(stored.result, place // shard_size, False).read().take([key]).values[0]
                now = decode(content, step.size, step.shape, step.draft)
                return bool(np.abs(then.astype(int) - now).max() > 1)
    return False


NEGATIVE_TIFFS = Correction(
    "white-is-zero",
    "rows",
    "an earlier raycap stored the negative of each 16-bit TIFF in which 0 is white",
    _holds_a_negative,
)
