"""Finds stored pixels that show other slices than they should, or show them in the wrong shape or bits.

It goes by the files alone, since the pixels may have passed straight to the next step.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from raycap.corpus.columnar.arrays import batches
from raycap.corpus.corpus import image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import fitted_shape, scan_in
from raycap.corpus.images.signatures import is_dicom
from raycap.corpus.images.stacks import View, chosen
from raycap.corpus.images.views import STUDY_VIEWS, stacks_of
from raycap.steps.core.corrections import Correction, Stored
from raycap.steps.images.misread_files import may_be_scan

_READERS = 8

Read = Callable[[int], bytes]


def _holds_a_wrong_view(stored: Stored) -> bool:
    if (split := stored.split) is None:
        return False
    step, rejects = stored.node.step, stored.result.facts.get("rejects", {})
    # Only the rows of volumes have this in their identity.
    has_slots = split.views is not None or "corpus" in (stored.result.record() or {})["identity"]
    slots = step.views or (STUDY_VIEWS if has_slots else 1)

    def is_wrong(key: str) -> bool:
        files = split.images_of(key)
        read = lru_cache(slots)(lambda number: image_content(stored.fs, files[number]))
        with suppress(Unreadable):
            if key not in rejects:
                return _is_shown_otherwise(step, len(files), read, slots)
            if len(files) > 1:
                # The file that was unreadable may be one that the study now passes over.
                step.row(range(len(files)), read, slots)
                return True
        return False

    keys = in_stored_order(
        split.files, (key for key in split.ids if any(map(may_be_scan, split.images_of(key))))
    )
    with ThreadPoolExecutor(_READERS) as pool:
        return any(any(pool.map(is_wrong, batch)) for batch in batches(keys))


def _is_shown_otherwise(step: Any, count: int, read: Read, slots: int) -> bool:
    now, then = (chosen(stacks(range(count), read), slots) for stacks in (stacks_of, _earlier_stacks))
    # By their content, since a file may have been exported twice.
    is_alike = len(now) == len(then) and all(
        one.slice == other.slice and read(one.file) == read(other.file)
        for one, other in zip(now, then, strict=True)
    )
    return not is_alike or any(map(partial(_looks_otherwise, step, read), now))


def _earlier_stacks(files: Sequence[int], read: Read) -> list[list[View]]:
    """Every file counted, a series was one stack, and frames stayed in the order of their file."""
    stacks: dict[Hashable, list[View]] = defaultdict(list)
    heights = {}
    for file in files:
        scan: Any = scan_in(content := read(file))
        layout = scan.layout() if is_dicom(content) and scan.is_plain_slice else 1
        if not isinstance(layout, int):
            stacks[layout[0].series].append(View(file))
            heights[file] = layout[0].height, layout[0].turn[-1]
        else:
            stacks[file] = [View(file, each) for each in range(scan.slices if scan else 1)]
    return [sorted(stack, key=lambda view: heights.get(view.file, ())) for stack in stacks.values()]


def _looks_otherwise(step: Any, read: Read, view: View) -> bool:
    scan: Any = scan_in(content := read(view.file))
    if is_dicom(content) and scan.has_unusual_bits(view.slice):
        return True
    if not scan or step.shape == "stretch":
        return False
    height, width = scan.picture(view.slice).shape[:2]
    shape = partial(fitted_shape, size=step.size, fit=step.shape)
    return shape(width, height) != shape(*scan.proportions(view.slice))


MISPLACED_VIEWS = Correction(
    "misplaced-views",
    "rows",
    "an earlier raycap showed a localizer or the like, took slices out of order, or ignored pixel spacing or "
    "HighBit",
    _holds_a_wrong_view,
)
