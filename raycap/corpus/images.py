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


def decode(content: bytes, size: int, fit: Fit = "stretch") -> np.ndarray:
    """(size, size, 3). `pad` keeps the aspect ratio and `shrink` enlarges no axis. Both fill with black."""
    if not content:
        raise Unreadable("empty file")
    try:
        with Image.open(BytesIO(content), formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = _eight_bit(ImageOps.exif_transpose(opened))
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("not a JPEG, PNG, TIFF, BMP or WebP image") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise Unreadable(f"damaged image: {error}") from None
    shape = (min(image.width, size), min(image.height, size)) if fit == "shrink" else (size, size)
    if fit == "pad":
        scale = size / max(image.size)
        shape = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    square = Image.new("RGB", (size, size))
    square.paste(
        image.resize(shape, Image.Resampling.BICUBIC), ((size - shape[0]) // 2, (size - shape[1]) // 2)
    )
    return np.asarray(square)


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
    return image if image.mode == "L" else image.convert("RGB")
