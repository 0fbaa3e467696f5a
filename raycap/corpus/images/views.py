"""Chooses the images that stand for a study or a volume, and decodes them into one row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Literal, TypeVar

import numpy as np
from PIL import Image

from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import Fit, decode, scan_in, squared
from raycap.corpus.images.purposes import purpose_of, wanted
from raycap.corpus.images.stacks import Layout, View, chosen, stacked
from raycap.corpus.images.windows import Windows

File = TypeVar("File")
Unit = Literal["image", "volume", "study"]
"""What a row stands for."""

MAX_SLICES = 100_000
STUDY_VIEWS = 4
"""The slots of a study or a volume, unless the job asks for another number."""


class SeveralPatients(Unreadable):
    """A study's files are not of one patient."""


def decode_views(
    files: Sequence[File],
    read: Callable[[File], bytes],
    slots: int,
    size: int,
    fit: Fit = "stretch",
    draft: bool = False,
    window: Windows | None = None,
) -> np.ndarray:
    """(slots, size, size, 3), in which the slots that are not used are black and come last.

    One unreadable picture makes the whole unreadable, since the finding might have been in that one.
    """
    if not files:
        raise Unreadable("no image file")
    # Every file is read to find its place. Few are kept, because a series may have thousands.
    content = lru_cache(slots)(lambda number: read(files[number]))
    images = []
    for view in chosen(stacks_of(range(len(files)), content), slots):
        with _naming(view.file, len(files)):
            if scan := scan_in(content(view.file)):
                shown = Image.fromarray(scan.picture(view.slice, window))
                images.append(squared(shown, scan.proportions(view.slice), size, fit))
            else:
                images.append(decode(content(view.file), size, fit, draft))
    row = np.zeros((slots, size, size, 3), np.uint8)
    for slot, image in enumerate(filter(np.any, images)):
        row[slot] = image
    return row


def views_in(row: np.ndarray) -> list[np.ndarray]:
    """The images in a decoded row, whether it has slots or is one image."""
    return [row] if row.ndim == 3 else [view for slot, view in enumerate(row) if not slot or view.any()]


def stacks_of(files: Sequence[File], read: Callable[[File], bytes]) -> list[list[View]]:
    """The slices of each series, multi-frame file or volume, in order. Any other image is a stack of one.

    Localizers, dose screens and the like are left out unless nothing else is there, and need not be readable.
    """
    purposes, layouts, patients, faults = [], dict[int, Layout](), {}, {}
    for number, file in enumerate(files):
        with _naming(number, len(files)):
            purposes.append(purpose_of(content := read(file)))
        try:
            scan = scan_in(content)
            if scan and len(files) > 1 and (patient := scan.patient()):
                patients[number] = patient
            if scan and scan.slices > MAX_SLICES:
                raise Unreadable(f"more than {MAX_SLICES:,} slices")
            layouts[number] = scan.layout() if scan else 1
        except Unreadable as reason:
            # Without its traceback, which holds the file's content.
            faults[number] = str(reason)
    kept = wanted(purposes)
    for number in (number for number in kept if number in faults):
        with _naming(number, len(files)):
            raise Unreadable(faults[number])
    require_one_patient({number: patients[number] for number in kept if number in patients}, len(files))
    return stacked({number: layouts[number] for number in kept})


def require_one_patient(patients: Mapping[int, tuple[str, str]], count: int) -> None:
    """By PatientID, and by name where a file has none. The reason quotes neither."""
    for field in range(1 if all(key for key, _ in patients.values()) else 2):
        places = {each[field]: number + 1 for number, each in reversed(list(patients.items())) if each[field]}
        if len(places) > 1:
            one, other, *_ = sorted(places.values())
            raise SeveralPatients(f"images {one} and {other} of {count} are of different patients")


@contextmanager
def _naming(number: int, count: int) -> Iterator[None]:
    try:
        yield
    except Unreadable as reason:
        if count == 1:
            raise
        raise Unreadable(f"image {number + 1} of {count}: {reason}") from None
