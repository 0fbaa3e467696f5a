"""Turns each form in which a program may hold an image into the content of a file, with an ID."""

from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import sha256
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from raycap.corpus.corpus import NO_IMAGE, image_content
from raycap.corpus.image_tables.batches import image_in, is_list
from raycap.corpus.image_tables.pixels import file_content
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.signatures import holds_no_pixels
from raycap.corpus.layouts.listing import last
from raycap.corpus.patients.headers import Header, header_in, patient_of
from raycap.corpus.stamps import stamped
from raycap.corpus.tables.labels import image_id
from raycap.files import Place, info_of, locate

Picture = Place | bytes | bytearray | memoryview | Image.Image | np.ndarray
Given = Picture | list[Picture] | tuple[Picture, ...]


class Content(NamedTuple):
    id: str
    file: bytes | tuple[bytes, ...]
    """Several are the images of one study."""
    error: str | None = None
    path: str = ""
    text: Mapping[str, str] | None = None
    """What fills each placeholder of the run's prompts."""

    @property
    def patient(self) -> str:
        """Its digests, by the path and by the first file that has a DICOM header."""
        headers = (header_in(partial(start_of, file)) for file in self.files)
        return patient_of(self.path, next(filter(any, headers), Header()))

    @property
    def files(self) -> tuple[bytes, ...]:
        return self.file if isinstance(self.file, tuple) else (self.file,)


def is_one_image(given: object) -> bool:
    if isinstance(given, np.ndarray):
        return given.ndim < 4 and not is_list(given)
    return isinstance(given, str | PathLike | bytes | bytearray | memoryview | Image.Image)


def content_of(image: Given) -> Content:
    """An image with no name is called by its digest, so what is sampled for it depends on no other image."""
    if isinstance(image, pa.Scalar):
        return content_of(image.as_py())
    if isinstance(image, Mapping):
        return content_in(image)
    if is_list(image):
        return study_of(list(map(content_of, image)))
    is_path = isinstance(image, str | PathLike)
    key = id_of(str(image)) if is_path else ""
    try:
        content = _read(str(image)) if is_path else file_content(image)
    except Unreadable as reason:
        return Content(key, b"", str(reason))
    return Content(key or sha256(content).hexdigest()[:16], content, path=str(image) if is_path else "")


def content_in(cell: Any, path: str = "") -> Content:
    """Of a table's cell, which may be null. `path` is where its bytes came from, if it does not say."""
    if is_list(cell) and len(cell) > 1:
        return study_of(list(map(content_in, cell)))
    image, own = image_in(cell)
    if image is None:
        return content_of(own) if own else Content(id_of(path), b"", NO_IMAGE)
    content, path = content_of(image), own or path
    return content._replace(id=id_of(path), path=path) if path else content


def study_of(images: Sequence[Content], key: str | None = None) -> Content:
    """By default, it has the ID of its first image. As in a job, reports and the like are passed over."""
    errors = (
        f"image {place} of {len(images)}: {each.error}" for place, each in enumerate(images, 1) if each.error
    )
    files = tuple(file for each in images for file in each.files)
    files = tuple(file for file in files if not holds_no_pixels(file)) or files
    first = next(iter(images), Content("", b""))
    return Content(key or first.id, files, next(errors, None), first.path)


def id_of(path: str) -> str:
    return image_id(last(path))


def start_of(content: bytes, length: int) -> bytes:
    return content[:length]


def _read(place: str) -> bytes:
    fs, path = locate(place)
    if not (info := info_of(fs, path)):
        raise Unreadable("no image file")
    if info["type"] == "directory":
        raise Unreadable("a folder, not an image file")
    return image_content(fs, stamped(fs, path, info))
