"""Small copies of corpus images, to embed in the page. They carry none of the files' metadata."""

from base64 import b64encode
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from typing import Any, NamedTuple

from PIL import Image

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import image_content, in_stored_order
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import fitted_shape, opened
from raycap.storage_retries import StorageError, hurried

_THREADS = 4


class Picture(NamedTuple):
    source: str = ""
    """A data address, or nothing where there is a `fault`."""
    width: int = 1
    height: int = 1
    fault: str = ""


def picture_of(fs: Any, file: ImageFile | None, side: int) -> Picture:
    """In the image's own proportions, so that boxes given as shares of it fit."""
    try:
        with hurried():  # A picture is not worth waiting for storage that is down.
            image, proportions = opened(image_content(fs, file))
    except Unreadable as reason:
        return Picture(fault=str(reason))
    except (OSError, StorageError) as error:
        # A StorageError's own text holds the corpus's address, which the page leaves out.
        return Picture(fault=getattr(error.__cause__ or error, "strerror", None) or "the file cannot be read")
    if image.size != proportions:
        shape = fitted_shape(*proportions, min(side, max(proportions)), "pad")
        image = image.resize(shape, Image.Resampling.BILINEAR)
    return shrunk(image, side)


def shrunk(image: Image.Image, side: int) -> Picture:
    image.thumbnail((side, side), Image.Resampling.BILINEAR)
    content = BytesIO()
    image.save(content, "JPEG", quality=70, comment=b"")
    return Picture(f"data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}", *image.size)


def pictures_of(fs: Any, files: Iterable[ImageFile | None], side: int) -> dict[ImageFile | None, Picture]:
    numbered = {str(number): file for number, file in enumerate(dict.fromkeys(files))}
    order = [numbered[number] for number in in_stored_order(numbered, numbered)]
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(order, pool.map(lambda file: picture_of(fs, file, side), order), strict=True))
