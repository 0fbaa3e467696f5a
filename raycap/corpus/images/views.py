"""Chooses the images that stand for a study or a volume, and decodes them into one row."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import Fit, decode, scan_in, squared
from raycap.corpus.images.windows import Windows

File = TypeVar("File")

MAX_SLICES = 100_000
STUDY_VIEWS = 4
"""The slots of a study, unless the job asks for another number."""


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
    for view in chosen(stacks_of(len(files), content), slots):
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


def stacks_of(count: int, content: Callable[[int], bytes]) -> list[Sequence[View]]:
    """The slices of each series, multi-frame file or volume, in order. Any other image is a stack of one."""
    stacks: dict[Hashable, list[View]] = defaultdict(list)
    heights = {}
    for number in range(count):
        with _naming(number, count):
            scan = scan_in(content(number))
            if scan and scan.slices > MAX_SLICES:
                raise Unreadable(f"more than {MAX_SLICES:,} slices")
            if scan and (position := scan.position()):
                stacks[position.series].append(View(number))
                heights[number] = position.along
            else:
                stacks[number] = [View(number, each) for each in range(scan.slices if scan else 1)]
    return [sorted(stack, key=lambda view: heights.get(view.file, ())) for stack in stacks.values()]


def chosen(stacks: Sequence[Sequence[View]], slots: int) -> list[View]:
    """Slots are dealt to the stacks in turn, longest first, for as long as each has slices left.

    A stack with n slots is cut into n equal parts, and gives the middle slice of each.
    """
    longest_first = sorted(range(len(stacks)), key=lambda number: -len(stacks[number]))
    dealt = [number for turn in range(slots) for number in longest_first if turn < len(stacks[number])][
        :slots
    ]
    return [
        stack[(2 * part + 1) * len(stack) // (2 * parts)]
        for stack, parts in zip(stacks, map(dealt.count, range(len(stacks))), strict=True)
        for part in range(parts)
    ]


@contextmanager
def _naming(number: int, count: int) -> Iterator[None]:
    try:
        yield
    except Unreadable as reason:
        if count == 1:
            raise
        raise Unreadable(f"image {number + 1} of {count}: {reason}") from None
