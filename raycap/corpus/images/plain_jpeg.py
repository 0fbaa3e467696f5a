"""Tells the JPEG files that every decoder reads alike from those that need Pillow's verdict."""

import re
from io import BytesIO

from PIL import ExifTags, JpegImagePlugin

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _SCAN = 0xC0, 0xDA
# Huffman and quantisation tables, the restart interval, a comment, and applications' own segments.
_HARMLESS = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}
# Inside a scan, 0xFF comes only before a zero or a restart marker.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")
# Each component's ID and sampling: grey, and colour as 4:4:4, 4:2:2 or 4:2:0.
_LAYOUTS = {(b"\x01", b"\x11"), *((b"\x01\x02\x03", bytes([luma, 0x11, 0x11])) for luma in b"\x11\x21\x22")}
_LARGEST_SIDE = 4096


def plain_jpeg_channels(content: bytes) -> int | None:
    """1 or 3 for a whole, upright, baseline JPEG of one scan whose tables libjpeg accepts, and else None.

    Pillow rejects no such file, so a GPU may decode it without the verdict on any file changing.
    """
    if not content.startswith(_START) or not (found := _frame_and_scan(content)):
        return None
    frame, header, scan = found
    sides = [int.from_bytes(content[at : at + 2]) for at in (frame + 5, frame + 7)]
    parts = content[frame + 10 : frame + 2 + int.from_bytes(content[frame + 2 : frame + 4])]
    is_one_scan = content[header + 4 : header + 5] == content[frame + 9 : frame + 10]
    if (parts[::3], parts[1::3]) not in _LAYOUTS or not is_one_scan:
        return None
    if not all(0 < side <= _LARGEST_SIDE for side in sides):
        return None
    if not (end := _MARKER.search(content, scan)) or end[0] != _END:
        return None
    # The same headers on an image of 8 x 8 pixels, with no data, show what libjpeg makes of the tables.
    return _channels_of(content[: frame + 5] + b"\0\x08\0\x08" + content[frame + 9 : scan] + _END)


def _frame_and_scan(content: bytes) -> tuple[int, int, int] | None:
    """Where the frame's header, the scan's header and the scan's data start."""
    at, frames = len(_START), list[int]()
    while at + 4 <= len(content) and content[at] == 0xFF:
        marker, end = content[at + 1], at + 2 + int.from_bytes(content[at + 2 : at + 4])
        if marker == _SCAN:
            return (frames[0], at, end) if len(frames) == 1 else None
        if marker == _BASELINE:
            frames.append(at)
        elif marker not in _HARMLESS:
            return None
        at = end
    return None


def _channels_of(stub: bytes) -> int | None:
    try:
        image = JpegImagePlugin.JpegImageFile(BytesIO(stub))
        image.load()
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # Pillow raises many types on damaged files, and the plain path will say which.
        return None
    # Adobe's marker can say that three components are not YCbCr, which not every decoder heeds.
    is_usual = image.mode == "L" or image.info.get("adobe_transform", 1) == 1
    return len(image.getbands()) if is_upright and is_usual and "mp" not in image.info else None
