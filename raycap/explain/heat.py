"""From a heat map to a box, and the form in which a map is stored."""

from base64 import b64decode, b64encode
from io import BytesIO

import numpy as np
from PIL import Image
from scipy import ndimage

from raycap.explain.regions import WHOLE, Box, Method, Region
from raycap.explain.terms import Term

SIDE = 64
_BLUR = SIDE / 32
_HOT = 0.5
"""The share of the peak from which a point belongs to a box."""


def smoothed(cells: np.ndarray, shift: float = 0.0) -> np.ndarray:
    """A square grid of any size as a (SIDE, SIDE) map, moved by a share of its side.

    Each cell's value is spread around the cell's centre, so maps of different grids can be added.
    """
    centres, reach = (np.arange(len(cells)) + 0.5) / len(cells) + shift, 1 / min(len(cells), SIDE)
    distances = np.abs((np.arange(SIDE)[:, None] + 0.5) / SIDE - centres)
    shares = (1 - distances / reach).clip(min=0) / (reach * SIDE)
    return np.asarray(ndimage.gaussian_filter(shares @ cells @ shares.T, _BLUR))


def region_of(
    term: Term, heat: np.ndarray, frame: Box, method: Method, confidence: float, sure_from: float
) -> Region:
    """`heat` covers the decoded square, in which the original image lies at `frame`.

    The box holds the hot patch around the peak. It is uncertain if the confidence is below `sure_from`, or
    if most of what is hot lies in other patches.
    """
    region = Region(term.text, WHOLE, False, True, None, term.cui, method, round(confidence, 4))
    heat = np.nan_to_num(_resized(heat, frame)).clip(min=0)
    if not heat.any():
        return region
    heat /= heat.max()
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    patches, _ = ndimage.label(heat >= _HOT)
    rows, columns = np.nonzero(patches == patches[row, column])
    edges = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    return region._replace(
        box=tuple((edges / SIDE).tolist()),
        uncertain=bool(confidence < sure_from or 2 * len(rows) < np.count_nonzero(patches)),
        peak=((int(column) + 0.5) / SIDE, (int(row) + 0.5) / SIDE),
        heat=_packed(heat),
    )


def unpacked(heat: str) -> Image.Image:
    return Image.open(BytesIO(b64decode(heat)), formats=["PNG"])


def _packed(heat: np.ndarray) -> str:
    content = BytesIO()
    Image.fromarray(np.rint(255 * heat).astype(np.uint8)).save(content, "PNG")
    return b64encode(content.getvalue()).decode()


def _resized(cells: np.ndarray, part: Box) -> np.ndarray:
    image, (height, width) = Image.fromarray(cells.astype(np.float32)), cells.shape
    box = part[0] * width, part[1] * height, part[2] * width, part[3] * height
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))
