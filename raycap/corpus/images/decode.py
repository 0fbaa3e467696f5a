"""Decodes an image file to square uint8 RGB."""

from io import BytesIO
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from raycap.corpus.images.basics import DICOM_HEAD, MAX_PIXELS, Unreadable, require_few_pixels, stretched

Fit = Literal["stretch", "pad", "shrink"]

_PHOTOMETRIC = 262
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")


def decode(content: bytes, size: int, fit: Fit = "stretch", draft: bool = False) -> np.ndarray:
    """(size, size, 3). `pad` keeps the aspect ratio and `shrink` enlarges no axis. Both fill with black.

    With `draft`, a JPEG is decoded at a half, a quarter or an eighth, where that is still `size` or more.
    """
    image, (width, height) = _opened(content, (size, fit) if draft else None)
    shape = _shape(width, height, size, fit)
    if image.size != shape:
        image = image.resize(shape, Image.Resampling.BICUBIC)
    if shape != (size, size):
        square = Image.new(image.mode, (size, size))
        square.paste(image, ((size - shape[0]) // 2, (size - shape[1]) // 2))
        image = square
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def upright(content: bytes) -> Image.Image:
    """The whole image, as 8-bit grey or RGB."""
    return _opened(content, None)[0]


def is_dicom(content: bytes) -> bool:
    return content[DICOM_HEAD - 4 : DICOM_HEAD] == b"DICM"


def _opened(content: bytes, draft: tuple[int, Fit] | None) -> tuple[Image.Image, tuple[int, int]]:
    """The image, and the size that it has when it is not drafted."""
    if not content:
        raise Unreadable("empty file")
    if is_dicom(content):
        from raycap.corpus.images.dicom import picture

        shown = Image.fromarray(picture(content))
        return shown, shown.size
    try:
        image = Image.open(BytesIO(content), formats=_FORMATS)
        width, height = image.size
        require_few_pixels(width, height)
        if draft:
            image.draft(None, _shape(width, height, *draft))
        stored = image.size
        ImageOps.exif_transpose(image, in_place=True)
        return _eight_bit(image), (width, height) if image.size == stored else (height, width)
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("not a JPEG, PNG, TIFF, BMP, WebP or DICOM image") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise Unreadable(f"damaged image: {error}") from None


def _shape(width: int, height: int, size: int, fit: Fit) -> tuple[int, int]:
    if fit == "pad":
        scale = size / max(width, height)
        return max(1, round(width * scale)), max(1, round(height * scale))
    return (min(width, size), min(height, size)) if fit == "shrink" else (size, size)


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _is_white_zero(image: Image.Image) -> bool:
    return bool(getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0)


def is_deep_white_is_zero(content: bytes) -> bool:
    """Whether it is a TIFF of more than 8 bits in which 0 is white."""
    try:
        image = Image.open(BytesIO(content), formats=("TIFF",))
    except Exception:  # As in `_opened`.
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
