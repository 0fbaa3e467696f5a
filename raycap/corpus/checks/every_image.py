"""Opens every image of a corpus, and notes what a check needs of each."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Corpus, image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import scan_in, upright
from raycap.corpus.images.purposes import Purpose, purpose_of, wanted
from raycap.corpus.images.stacks import slices_shown
from raycap.corpus.images.views import STUDY_VIEWS, require_one_patient
from raycap.corpus.images.windows import Windows

_CHUNK = 1024
# Threads share the files up to this size. A larger one is opened alone, as it takes twice its size.
_SHARED_BYTES = 2**24
# An image is nearly blank if, in each channel, this share of its pixels lies within so many levels.
_BLANK_SHARE, _BLANK_LEVELS = 0.995, 32

Patient = tuple[str, str] | None


class Seen(NamedTuple):
    file: ImageFile
    digest: bytes = b""
    """Of the pixels, so that a copy in another format or with other metadata is found too."""
    is_blank: bool = False
    fault: str = ""
    purpose: Purpose = "pictures"


def opened(
    corpus: Corpus, on_row: Callable[[int], None], window: Windows | None = None
) -> Iterator[tuple[str, str, list[Seen]]]:
    """The split, the ID and the images of each row, without those that a study passes over."""
    done, see = 0, partial(_seen, corpus.fs, window)
    with ThreadPoolExecutor() as pool:
        for name, split in corpus.splits.items():
            order, seen = in_stored_order(split.files, split.ids), defaultdict(list)
            due = [(key, file) for key in order for file in split.images_of(key)]
            for start in range(0, len(due), _CHUNK):
                keys, files = zip(*due[start : start + _CHUNK], strict=True)
                small = pool.map(see, (file for file in files if file.size <= _SHARED_BYTES))
                for key, file in zip(keys, files, strict=True):
                    seen[key].append(next(small) if file.size <= _SHARED_BYTES else see(file))
                    on_row(done + len(seen))
            on_row(done := done + len(split.ids))
            yield from ((name, key, _of_one_patient(seen[key])) for key in split.ids)


def _seen(fs: Any, window: Windows | None, file: ImageFile) -> tuple[Seen, Patient]:
    purpose: Purpose = "pictures"
    try:
        purpose = purpose_of(content := image_content(fs, file))
        if scan := scan_in(content):
            slices = slices_shown(scan.layout(), STUDY_VIEWS) if scan.slices > 1 else [0]
            images = [Image.fromarray(scan.picture(at, window)) for at in slices]
        else:
            images = [upright(content)]
        patient = scan.patient() if scan else None
    except Unreadable as reason:
        return Seen(file, fault=str(reason), purpose=purpose), None
    digest = hashlib.sha256(repr(images[0].size).encode())
    for bands in ([band.tobytes() for band in image.split()] for image in images):
        for band in bands[:1] if bands.count(bands[0]) == len(bands) else bands:
            digest.update(band)
    return Seen(file, digest.digest(), all(map(is_nearly_blank, images)), purpose=purpose), patient


def _of_one_patient(row: Sequence[tuple[Seen, Patient]]) -> list[Seen]:
    kept = wanted([each.purpose for each, _ in row])
    seen = [row[at][0] for at in kept]
    try:
        require_one_patient({at: patient for at in kept if (patient := row[at][1])}, len(row))
    except Unreadable as reason:
        seen[0] = Seen(seen[0].file, fault=str(reason))
    return seen


def is_nearly_blank(image: Image.Image) -> bool:
    band = np.ones(_BLANK_LEVELS, int)
    fullest = (np.convolve(counts, band).max() for counts in np.reshape(image.histogram(), (-1, 256)))
    return bool(min(fullest) >= _BLANK_SHARE * image.width * image.height)
