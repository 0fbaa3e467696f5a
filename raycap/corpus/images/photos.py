"""JPEG, PNG, TIFF, BMP and WebP files, through Pillow.

16-bit colour keeps its upper 8 bits.
"""

import math
import struct
from collections.abc import Callable
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from raycap.corpus.images.basics import MAX_PIXELS, Unreadable, Unsupported, require_few_pixels, stretched
from raycap.corpus.images.blame import raise_if_machines_fault, require_room

Size = tuple[int, int]

_PHOTOMETRIC = 262
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_PNG_NOTES = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")


def photo(content: bytes, draft: Callable[[int, int], Size] | None = None) -> tuple[Image.Image, Size]:
    """The image as 8-bit grey or RGB, and the size that it has when it is not drafted.

    `draft` gives, for an image's size, the least that is needed of it.
    """
    try:
        try:
            return _upright(content, draft)
        except ValueError:
            if not content.startswith(_PNG):
                raise
            # Pillow refuses a PNG whose metadata unpacks to more than a megabyte.
            return _upright(_without_notes(content), draft)
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise _why_unidentified(content) from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise_if_machines_fault(error)
        require_room(_pixels_in(content))
        raise Unreadable(f"damaged image: {error}") from None


def _pixels_in(content: bytes) -> int:
    """By its header, or 0. Pillow opens a WebP file only with room for its pixels, so that is read here."""
    if content[8:15] == b"WEBPVP8":
        kind, sides = content[15:16], int.from_bytes(content[21:30], "little")
        first, bits, step = {b"L": (0, 14, 14), b"X": (24, 24, 24)}.get(kind, (40, 14, 16))
        return min(MAX_PIXELS, math.prod((sides >> at) % 2**bits + 1 for at in (first, first + step)))
    try:
        return math.prod(Image.open(BytesIO(content), formats=_FORMATS).size)
    except Exception as error:  # As in `photo`.
        raise_if_machines_fault(error)
        return 0


def _upright(content: bytes, draft: Callable[[int, int], Size] | None) -> tuple[Image.Image, Size]:
    image = Image.open(BytesIO(content), formats=_FORMATS)
    width, height = image.size
    require_few_pixels(width, height)
    if draft:
        image.draft(None, draft(width, height))
    stored = image.size
    ImageOps.exif_transpose(image, in_place=True)
    return _eight_bit(image), (width, height) if image.size == stored else (height, width)


def _without_notes(png: bytes) -> bytes:
    kept, start = [_PNG], len(_PNG)
    while start + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        if kind not in _PNG_NOTES:
            kept.append(png[start : start + length + 12])
        start += length + 12
    return b"".join(kept)


def _why_unidentified(content: bytes) -> Unreadable:
    """`Image.open` drops the reason for which a format's own reader gave up."""
    is_tiff = content.startswith(tuple(TiffImagePlugin.PREFIXES))
    if not is_tiff and not content.startswith((_PNG, _JPEG)):
        return Unreadable("not a JPEG, PNG, TIFF, BMP, WebP, DICOM or NIfTI image")
    try:
        (TiffImagePlugin.TiffImageFile if is_tiff else JpegImagePlugin.JpegImageFile)(BytesIO(content))
    except SyntaxError as error:
        if str(error).startswith("cannot handle"):
            return Unsupported("a JPEG of more than 8 bits, or neither grey nor in colour")
        if is_tiff and (str(error) == "unknown pixel mode" or str(error).isdigit()):
            return Unsupported("a TIFF with this compression, number format or number of channels")
    except Exception as error:  # As in `photo`.
        raise_if_machines_fault(error)
    return Unreadable("damaged image: its header cannot be read")


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _is_white_zero(image: Image.Image) -> bool:
    return bool(getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0)


def is_deep_white_is_zero(content: bytes) -> bool:
    """Whether it is a TIFF of more than 8 bits in which 0 is white."""
    try:
        image = Image.open(BytesIO(content), formats=("TIFF",))
    except Exception as error:  # As in `photo`.
        raise_if_machines_fault(error)
        return False
    return _is_deep(image) and _is_white_zero(image)


def _eight_bit(image: Image.Image) -> Image.Image:
    if _is_deep(image):
        # Pillow's own conversion clips at 255, which turns 12- and 16-bit images white.
        levels = stretched(np.asarray(image, dtype=np.float32))
        # Pillow inverts a TIFF in which 0 is white only up to 8 bits.
        return Image.fromarray(~levels if _is_white_zero(image) else levels)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")).convert(
            "RGB"
        )
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
