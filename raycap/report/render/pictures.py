"""Small copies of corpus images, to embed in the page. They carry none of the files' metadata."""

from base64 import b64encode
from io import BytesIO
from typing import Any, NamedTuple, cast

from PIL import Image

from raycap.corpus.corpus import ImageFile, content_of, load_image
from raycap.corpus.images.basics import Unreadable
from raycap.explain.frames import size_of
from raycap.storage_retries import StorageError


class Picture(NamedTuple):
    source: str = ""
    """A data address, or nothing where there is a `fault`."""
    width: int = 1
    height: int = 1
    fault: str = ""


def picture_of(fs: Any, file: ImageFile | None, side: int) -> Picture:
    """In the image's own proportions, so that boxes given as shares of it fit."""
    try:
        square = Image.fromarray(load_image(fs, file, side))
        size = size_of(content_of(fs, cast(ImageFile, file)))
    except Unreadable as reason:
        return Picture(fault=str(reason))
    except (OSError, StorageError) as error:
        # A StorageError's own text holds the corpus's address, which the page leaves out.
        return Picture(fault=getattr(error.__cause__ or error, "strerror", None) or "the file cannot be read")
    width, height = (max(1, round(length * min(1, side / max(size)))) for length in size)
    content = BytesIO()
    square.resize((width, height), Image.Resampling.LANCZOS).save(content, "JPEG", quality=80, optimize=True)
    return Picture(f"data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}", width, height)
