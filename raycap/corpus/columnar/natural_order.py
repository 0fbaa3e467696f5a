"""The order in which image_2 comes before image_10."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.corpus.columnar.arrays import from_bytes, in_numpy, to_bytes

_AT_ONCE = 8192
_LENGTH_BYTES = 4


def natural(key: str) -> tuple[list[str | int], str]:
    """A key for `sorted`. Numbers go by their length first, since `int` refuses very long ones."""
    parts: list[str | int] = []
    for index, part in enumerate(re.split(r"([0-9]+)", key)):
        parts += (len(digits := part.lstrip("0")), digits) if index % 2 else (part,)
    return parts, key


def natural_order(keys: pa.Array) -> np.ndarray:
    """The rows of the keys as `natural` sorts them."""
    if not len(keys):
        return np.zeros(0, np.int32)
    parts = [_sortable(keys.slice(start, _AT_ONCE)) for start in range(0, len(keys), _AT_ONCE)]
    table = pa.Table.from_arrays([pa.concat_arrays(parts), keys], ["sortable", "key"])
    order = pc.sort_indices(table, [("sortable", "ascending"), ("key", "ascending")])
    return in_numpy(order).astype(np.int32)


def _sortable(keys: pa.Array) -> pa.Array:
    """Each number loses its leading zeros and gets its length before it, so that bytes sort naturally.

    A length's first byte is 0, which puts a number before any letter.
    """
    content, offsets = to_bytes(keys)
    content, offsets = content[offsets[0] : offsets[-1]], offsets - offsets[0]
    is_digit = np.append((content >= ord("0")) & (content <= ord("9")), False)
    goes_on = is_digit & np.roll(is_digit, 1)
    goes_on[offsets] = False
    starts = np.flatnonzero(is_digit & ~goes_on)
    ends = np.flatnonzero(is_digit & ~np.roll(goes_on, -1)) + 1
    significant = np.append(np.flatnonzero(is_digit[:-1] & (content != ord("0"))), len(content))
    zeros = np.minimum(significant[np.searchsorted(significant, starts)], ends) - starts
    zeros_before = np.append(0, np.cumsum(zeros))
    dropped = np.repeat(starts - zeros_before[:-1], zeros) + np.arange(zeros_before[-1])
    lengths = (ends - starts - zeros).astype(">u4").view(np.uint8)
    places = np.repeat(starts - zeros_before[:-1], _LENGTH_BYTES)
    earlier = np.searchsorted(starts, offsets)
    offsets = offsets + _LENGTH_BYTES * earlier - zeros_before[earlier]
    return from_bytes(np.insert(np.delete(content, dropped), places, lengths), offsets).view(
        pa.large_binary()
    )
