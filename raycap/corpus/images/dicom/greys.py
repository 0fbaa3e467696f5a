"""From a DICOM frame's stored values to grey levels: rescale, window or table, padding and polarity.

With neither a window nor a table, plain 8-bit values stay, and others are scaled from darkest to brightest,
leaving out the padding.
"""

from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut

from raycap.corpus.images.basics import as_bytes, stretched
from raycap.corpus.images.dicom.frames import for_frame
from raycap.corpus.images.windows import Windows, exactly, windowed

_PADDING = (
    ("PixelPaddingValue", "PixelPaddingRangeLimit"),
    ("FloatPixelPaddingValue", "FloatPixelPaddingRangeLimit"),
    ("DoubleFloatPixelPaddingValue", "DoubleFloatPixelPaddingRangeLimit"),
)
# In a wider window, the standard's formula for whole numbers is within a grey level of the exact one.
_NARROW = 256


def greys(data: Dataset, frame: int, values: np.ndarray, bits: int, windows: Windows | None) -> np.ndarray:
    rescale = for_frame(data, frame, "PixelValueTransformationSequence")
    levels = apply_modality_lut(values, rescale)
    is_plain = bits == 8 and values.dtype == np.uint8 and np.array_equal(levels, values)
    if windows and not is_plain and (data.get("Modality") or "CT") == "CT":
        return windowed(np.where(_is_padding(values, data), -np.inf, levels), windows)
    is_fine = values.dtype.kind == "f" or _has_fine_steps(rescale)
    grey = _by_own_window(levels, for_frame(data, frame, "FrameVOILUTSequence"), data, is_fine)
    if grey is None and is_plain:
        grey = values
    elif grey is None:
        is_padding = _is_padding(values, data)
        if is_padding.any() and not is_padding.all():
            levels = np.where(is_padding, np.nanmin(levels[~is_padding]), levels)
        grey = stretched(levels)
    # A file that has both says the same thing twice.
    is_negative = data.PhotometricInterpretation == "MONOCHROME1" or _is_inverse(data)
    return ~grey if is_negative else grey


def is_unusual(data: Dataset, frame: int) -> bool:
    """Whether its header asks for more than a rescale to whole numbers and a window."""
    return (
        _is_inverse(data)
        or "BitsStored" not in data
        or data.BitsAllocated > 16
        or any(name in data for pair in _PADDING for name in pair)
        or "VOILUTSequence" in for_frame(data, frame, "FrameVOILUTSequence")
        or _has_fine_steps(for_frame(data, frame, "PixelValueTransformationSequence"))
    )


def _is_inverse(data: Dataset) -> bool:
    return bool(data.get("PresentationLUTShape") == "INVERSE")


def _has_fine_steps(rescale: Dataset) -> bool:
    return abs(_first(rescale.get("RescaleSlope")) or 1) < 1


def _is_padding(values: np.ndarray, data: Dataset) -> np.ndarray:
    """One value, or a range with its ends in either order (PS3.3 C.7.5.1.1.2)."""
    for names in _PADDING:
        if ends := [end for name in names if isinstance(end := data.get(name), int | float)]:
            if values.dtype.kind == "i":
                # Some scanners write a negative value as an unsigned one.
                ends = [end - 2**16 if end >= 2**15 else end for end in ends]
            return (values >= min(ends)) & (values <= max(ends))
    return np.zeros(values.shape, bool)


def _by_own_window(levels: np.ndarray, voi: Dataset, data: Dataset, is_fine: bool) -> np.ndarray | None:
    """By the file's first window (PS3.3 C.11.2.1.2), or else its first table. None if it has neither."""
    centre, width = (_first(voi.get(name)) for name in ("WindowCenter", "WindowWidth"))
    if centre is not None and width is not None and width > 0:
        offset, function = levels.astype(np.float32) - np.float32(centre), voi.get("VOILUTFunction")
        if function == "SIGMOID":
            return as_bytes(0.5 + np.tanh(2 * offset / width) / 2)
        if function == "LINEAR_EXACT":
            return as_bytes(offset / width + 0.5)
        if is_fine and width < _NARROW:
            return exactly(levels, centre, width)
        return as_bytes((offset + 0.5) / (width - 1) + 0.5 if width > 1 else offset > -0.5)
    if tables := voi.get("VOILUTSequence"):
        return _by_table(levels, tables[0], data.file_meta.TransferSyntaxUID.is_little_endian)
    return None


def _by_table(levels: np.ndarray, table: Dataset, is_little_endian: bool) -> np.ndarray:
    count, first, bits = table.LUTDescriptor
    count, entries = count or 2**16, table.LUTData
    if isinstance(entries, bytes):
        word = "<u2" if is_little_endian else ">u2"
        entries = np.frombuffer(entries, word if len(entries) >= 2 * count else "u1", count)
    entries = np.ravel(entries)
    # Scanners say 16 bits where they mean the size of an entry, and sometimes fewer than they use.
    if (used := max(8, int(entries.max()).bit_length())) > bits or bits == 16:
        bits = used
    places = np.clip(np.rint(np.nan_to_num(levels)).astype(np.int64) - first, 0, count - 1)
    return as_bytes(entries / (2**bits - 1))[places]


def _first(value: Any) -> float | None:
    return None if value in (None, "") else float(np.ravel(value)[0])
