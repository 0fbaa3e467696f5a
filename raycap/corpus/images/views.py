"""Chooses the images that stand for a study or a volume, and decodes them into one row."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import Fit, decode, scan_in, squared
from raycap.corpus.images.windows import Windows

File = TypeVar("File")
Unit = Literal["image", "volume", "study"]
"""What a row stands for."""

MAX_SLICES = 100_000
STUDY_VIEWS = 4
"""The slots of a study or a volume, unless the job asks for another number."""


class SeveralPatients(Unreadable):
    """A study's files are not of one patient."""


class View(NamedTuple):
    file: int
    """Its place among the files."""
    slice: int = 0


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

    One unreadable file makes the whole unreadable, since the finding might have been in that one.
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
                images.append(squared(shown, shown.size, size, fit))
            else:
                images.append(decode(content(view.file), size, fit, draft))
    row = np.zeros((slots, size, size, 3), np.uint8)
    for slot, image in enumerate(filter(np.any, images)):
        row[slot] = image
    return row


def views_in(row: np.ndarray) -> list[np.ndarray]:
    """The images in a decoded row, whether it has slots or is one image."""
    return [row] if row.ndim == 3 else [view for slot, view in enumerate(row) if not slot or view.any()]


def stacks_of(files: Sequence[File], read: Callable[[File], bytes]) -> list[Sequence[View]]:
    """The slices of each series, multi-frame file or volume, in order. Any other image is a stack of one."""
    stacks: dict[Hashable, list[View]] = defaultdict(list)
    heights, patients = {}, {}
    for number, file in enumerate(files):
        with _naming(number, len(files)):
            scan = scan_in(read(file))
            if scan and len(files) > 1 and (patient := scan.patient()):
                patients[number] = patient
            if scan and scan.slices > MAX_SLICES:
                raise Unreadable(f"more than {MAX_SLICES:,} slices")
            if scan and (position := scan.position()):
                stacks[position.series].append(View(number))
                heights[number] = position.along
            else:
                stacks[number] = [View(number, each) for each in range(scan.slices if scan else 1)]
    require_one_patient(patients, len(files))
    return [sorted(stack, key=lambda view: heights.get(view.file, ())) for stack in stacks.values()]


def require_one_patient(patients: Mapping[int, tuple[str, str]], count: int) -> None:
    """By PatientID, and by name where a file has none. The reason quotes neither."""
    for field in range(1 if all(key for key, _ in patients.values()) else 2):
        places = {each[field]: number + 1 for number, each in reversed(list(patients.items())) if each[field]}
        if len(places) > 1:
            one, other, *_ = sorted(places.values())
            raise SeveralPatients(f"images {one} and {other} of {count} are of different patients")


def chosen(stacks: Sequence[Sequence[View]], slots: int) -> list[View]:
    """Slots are dealt to the stacks in turn, longest first, for as long as each has slices left.

    A stack with n slots is cut into n equal parts, and gives the middle slice of each.
    """
    longest_first = sorted(range(len(stacks)), key=lambda number: -len(stacks[number]))
    dealt = [number for turn in range(slots) for number in longest_first if turn < len(stacks[number])][
        :slots
    ]
    return [
        stack[place]
        for stack, parts in zip(stacks, map(dealt.count, range(len(stacks))), strict=True)
        for place in middles(len(stack), parts)
    ]


def middles(length: int, most: int) -> list[int]:
    parts = min(length, most)
    return [(2 * part + 1) * length // (2 * parts) for part in range(parts)]


@contextmanager
def _naming(number: int, count: int) -> Iterator[None]:
    try:
        yield
    except Unreadable as reason:
        if count == 1:
            raise
        raise Unreadable(f"image {number + 1} of {count}: {reason}") from None
