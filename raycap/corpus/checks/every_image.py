"""Opens every image of a corpus, and notes what a check needs of each."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Corpus, image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import upright
from raycap.corpus.images.windows import Windows

_CHUNK = 1024
# An image is nearly blank if, in each channel, this share of its pixels lies within so many levels.
_BLANK_SHARE, _BLANK_LEVELS = 0.995, 32


class Seen(NamedTuple):
    file: ImageFile
    digest: bytes = b""
    """Of the pixels, so that a copy in another format or with other metadata is found too."""
    is_blank: bool = False
    fault: str = ""


def opened(
    corpus: Corpus, on_row: Callable[[int], None], window: Windows | None = None
) -> Iterator[tuple[str, str, list[Seen]]]:
    """The split, the ID and the images of each row."""
    done = 0
    with ThreadPoolExecutor() as pool:
        for name, split in corpus.splits.items():
            order, seen = in_stored_order(split.files, split.ids), defaultdict(list)
            due = [(key, file) for key in order for file in split.images_of(key)]
            for start in range(0, len(due), _CHUNK):
                keys, files = zip(*due[start : start + _CHUNK], strict=True)
                for key, each in zip(keys, pool.map(partial(_seen, corpus.fs, window), files), strict=True):
                    seen[key].append(each)
                    on_row(done + len(seen))
            on_row(done := done + len(split.ids))
            yield from ((name, key, seen[key]) for key in split.ids)


def _seen(fs: Any, window: Windows | None, file: ImageFile) -> Seen:
    try:
        image = upright(image_content(fs, file), window)
    except Unreadable as reason:
        return Seen(file, fault=str(reason))
    digest = hashlib.sha256(repr(image.size).encode())
    bands = [band.tobytes() for band in image.split()]
    for band in bands[:1] if bands.count(bands[0]) == len(bands) else bands:
        digest.update(band)
    return Seen(file, digest.digest(), is_nearly_blank(image))


def is_nearly_blank(image: Image.Image) -> bool:
    band = np.ones(_BLANK_LEVELS, int)
    fullest = (np.convolve(counts, band).max() for counts in np.reshape(image.histogram(), (-1, 256)))
    return bool(min(fullest) >= _BLANK_SHARE * image.width * image.height)
