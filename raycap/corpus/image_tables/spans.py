"""An image that lies in a larger file as it is, so that one ranged read gets it."""

from typing import NamedTuple

from raycap.corpus.images.signatures import has_preamble

_ENDINGS = {b"\x89PNG": ".png", b"\xff\xd8\xff": ".jpg", b"II*\0": ".tif", b"MM\0*": ".tif"}


class Span(NamedTuple):
    offset: int
    name: str
    digest: str = ""
    """The SHA-256 of the image, if raycap wrote the file."""


def ending_of(head: bytes) -> str:
    """For an image that has no name. A photo's ending saves looking for a DICOM header in it."""
    endings = (ending for start, ending in _ENDINGS.items() if head.startswith(start))
    return "" if has_preamble(head) else next(endings, "")
