"""Decodes an image file to square uint8 RGB."""

from io import BytesIO
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

Fit = Literal["stretch", "pad", "shrink"]

MAX_PIXELS = 80_000_000
MAX_BYTES = 2**30
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")


class Unreadable(Exception):
    """Its message is the reason that goes into rejects.csv."""


def decode(content: bytes, size: int, fit: Fit = "stretch", draft: bool = False) -> np.ndarray:
    """(size, size, 3). `pad` keeps the aspect ratio and `shrink` enlarges no axis. Both fill with black.

    With `draft`, a JPEG is decoded at a half, a quarter or an eighth, where that is still `size` or more.
    """
    if not content:
        raise Unreadable("empty file")
    try:
        image: Image.Image = Image.open(BytesIO(content), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if draft:
            image.draft(None, _shape(width, height, size, fit))
        stored = image.size
        ImageOps.exif_transpose(image, in_place=True)
        if image.size != stored:
            width, height = height, width
        image = _eight_bit(image)
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("not a JPEG, PNG, TIFF, BMP or WebP image") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise Unreadable(f"damaged image: {error}") from None
    shape = _shape(width, height, size, fit)
    if image.size != shape:
        image = image.resize(shape, Image.Resampling.BICUBIC)
    if shape != (size, size):
        square = Image.new(image.mode, (size, size))
        square.paste(image, ((size - shape[0]) // 2, (size - shape[1]) // 2))
        image = square
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _shape(width: int, height: int, size: int, fit: Fit) -> tuple[int, int]:
    if fit == "pad":
        scale = size / max(width, height)
        return max(1, round(width * scale)), max(1, round(height * scale))
    return (min(width, size), min(height, size)) if fit == "shrink" else (size, size)


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips at 255, which turns 12- and 16-bit images white.
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        low, span = levels.min(), np.ptp(levels) or 1
        return Image.fromarray(np.rint((levels - low) * (255 / span)).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")).convert(
            "RGB"
        )
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
