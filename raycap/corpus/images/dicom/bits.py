"""Takes the picture from the bits that HighBit and BitsStored name.

pydicom takes it from the lowest bits, and from all that a JPEG 2000 or JPEG-LS stream has.
"""

import re

import numpy as np
from pydicom import Dataset, uid

_WITH_DEPTH = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)
# A lossy stream may overshoot the stored bits, where a mask would turn white into black.
_UNMASKED = (uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL)
# The depth in the frame header of JPEG or JPEG-LS, or that less one in the size marker of JPEG 2000.
_DEPTH = re.compile(rb"\xff[\xc0-\xc3\xf7]\0[\x0b\x11](.)|\xff\x4f\xff\x51.{38}(.)", re.DOTALL)


def are_unusual(data: Dataset) -> bool:
    """Whether the picture may lie in other bits than pydicom gives."""
    if "PixelData" not in data or not 0 < (data.get("BitsStored") or 0) < _depth(data):
        return False
    return bool(_shift(data)) or data.file_meta.TransferSyntaxUID in _UNMASKED


def stored_values(cells: np.ndarray, data: Dataset) -> np.ndarray:
    """`cells` have all of their bits."""
    spare, shift = 8 * cells.itemsize - data.BitsStored, _shift(data)
    lowest = cells << spare >> spare
    # Some programs write HighBit 15 whatever they store. Then the low bits vary, and the high ones do not.
    if np.array_equal(lowest, cells) and (cells & (2**shift - 1)).any():
        return cells
    return np.asarray(cells >> shift << spare >> spare)


def _shift(data: Dataset) -> int:
    """A stream that is too shallow to have the high bit holds the picture alone."""
    high = data.get("HighBit") or 0
    return int(high + 1 - data.BitsStored) if data.BitsStored <= high < _depth(data) else 0


def _depth(data: Dataset) -> int:
    """How many bits of each pixel the file has."""
    if data.file_meta.TransferSyntaxUID in _WITH_DEPTH and (found := _DEPTH.search(data.PixelData)):
        return int(min(data.BitsAllocated, found[1][0] if found[1] else (found[2][0] & 0x7F) + 1))
    return int(data.BitsAllocated)
