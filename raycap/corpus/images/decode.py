"""Decodes an image file to square uint8 RGB."""

from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
from PIL import Image

from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.photos import Size, photo
from raycap.corpus.images.signatures import is_dicom, is_gzip, nifti_version
from raycap.corpus.images.stacks import slices_shown
from raycap.corpus.images.windows import Windows

if TYPE_CHECKING:
    from raycap.corpus.images.dicom.file import Dicom
    from raycap.corpus.images.nifti import Nifti

Fit = Literal["stretch", "pad", "shrink"]


def decode(
    content: bytes, size: int, fit: Fit = "stretch", draft: bool = False, window: Windows | None = None
) -> np.ndarray:
    """(size, size, 3). `pad` keeps the aspect ratio and `shrink` enlarges no axis. Both fill with black.

    With `draft`, a JPEG is decoded at a half, a quarter or an eighth, where that is still `size` or more.
    """
    return squared(*opened(content, (size, fit) if draft else None, window), size, fit)


class UnexpectedVolume(Exception):
    """A file has several slices, and its row has room for one."""


def decode_plainly(
    content: bytes, size: int, fit: Fit, draft: bool, window: Windows | None, is_flat: bool = False
) -> np.ndarray:
    """As `decode`, but a grey image keeps its one channel. With `is_flat`, a volume is an error."""
    image = _square(*opened(content, (size, fit) if draft else None, window, is_flat), size, fit)
    return np.asarray(image).reshape(size, size, -1)


def upright(content: bytes, window: Windows | None = None) -> Image.Image:
    """The whole image, as 8-bit grey or RGB. Of several slices the middle one: the first is often blank."""
    return opened(content, None, window)[0]


def squared(image: Image.Image, original: Size, size: int, fit: Fit) -> np.ndarray:
    image = _square(image, original, size, fit)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _square(image: Image.Image, original: Size, size: int, fit: Fit) -> Image.Image:
    shape = fitted_shape(*original, size, fit)
    if image.size != shape:
        image = image.resize(shape, Image.Resampling.BICUBIC)
    if shape != (size, size):
        square = Image.new(image.mode, (size, size))
        square.paste(image, ((size - shape[0]) // 2, (size - shape[1]) // 2))
        image = square
    return image


def scan_in(content: bytes) -> "Dicom | Nifti | None":
    """None for a file in an everyday format. Each library is imported when its first file is met."""
    if is_dicom(content):
        from raycap.corpus.images.dicom.file import Dicom

        return Dicom(content)
    if is_gzip(content) or nifti_version(content):
        from raycap.corpus.images.nifti import Nifti

        return Nifti(content)
    return None


def is_volume(content: bytes) -> bool:
    return (scan := scan_in(content)) is not None and scan.slices > 1


def opened(
    content: bytes, draft: tuple[int, Fit] | None = None, window: Windows | None = None, is_flat: bool = False
) -> tuple[Image.Image, Size]:
    """The image, and its proportions: the size that it has whole and in square pixels."""
    if not content:
        raise Unreadable("empty file")
    if scan := scan_in(content):
        (middle,) = slices_shown(scan.layout(), 1) if scan.slices > 1 else [0]
        shown = Image.fromarray(scan.picture(middle, window))
        if is_flat and scan.slices > 1:
            raise UnexpectedVolume
        return shown, scan.proportions(middle)
    return photo(content, partial(fitted_shape, size=draft[0], fit=draft[1]) if draft else None)


def fitted_shape(width: int, height: int, size: int, fit: Fit) -> Size:
    """The width and height that an image has inside its square."""
    if fit == "pad":
        scale = size / max(width, height)
        return max(1, round(width * scale)), max(1, round(height * scale))
    return (min(width, size), min(height, size)) if fit == "shrink" else (size, size)
