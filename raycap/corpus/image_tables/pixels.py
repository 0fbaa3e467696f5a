"""Turns an image that a program holds, in whichever form, into the content of a file."""

from io import BytesIO
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from raycap.corpus.images.basics import Unreadable, require_few_pixels
from raycap.corpus.images.blame import raise_if_machines_fault, require_room
from raycap.errors import InputError


def file_content(image: Any) -> bytes:
    """Pixels become an uncompressed TIFF, so that the decoder treats them exactly as it does a file's."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, np.ndarray):
        image = _picture(image)
    if not isinstance(image, Image.Image):
        raise InputError(
            f"An image is a path, bytes, a PIL image or a NumPy array, not {type(image).__name__}."
        )
    require_few_pixels(*image.size)
    try:
        plain = image.convert("RGBA") if image.has_transparency_data else image
        plain.save(file := BytesIO(), "TIFF", compression="raw", exif=_orientation_of(image))
    except (OSError, ValueError, SystemError) as error:
        raise_if_machines_fault(error)
        require_room(image.width * image.height)
        raise Unreadable(f"damaged image: {error}") from None
    return file.getvalue()


def _orientation_of(image: Image.Image) -> Image.Exif:
    exif, tag = Image.Exif(), ExifTags.Base.Orientation
    exif[tag] = image.getexif().get(tag, 1)
    return exif


def _picture(array: np.ndarray) -> Image.Image:
    levels = array[..., 0] if array.shape[2:] == (1,) else array
    if levels.size and levels.dtype == np.uint8 and levels.shape[2:] in ((), (3,), (4,)) and levels.ndim > 1:
        return Image.fromarray(levels)
    if levels.size and levels.ndim == 2 and levels.dtype.kind in "biuf":
        return Image.fromarray(levels.astype(np.float32))
    raise Unreadable(
        f"an array of {array.dtype} {array.shape}, where an image is height x width, "
        "or uint8 of height x width x 3"
    )
