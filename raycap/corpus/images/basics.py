"""The limit on an image's size, the error for a bad one, and the scaling of its levels, for every format."""

import numpy as np

MAX_PIXELS = 80_000_000
MAX_BYTES = 2**30
DICOM_HEAD = 132


class Unreadable(Exception):
    """Its message is the reason that goes into rejects.csv."""


def require_few_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels")


def stretched(levels: np.ndarray) -> np.ndarray:
    """From the darkest pixel to the brightest, as 0 to 255."""
    levels = np.nan_to_num(levels.astype(np.float32, copy=False), posinf=0, neginf=0)
    low, span = levels.min(), np.ptp(levels) or 1
    return np.asarray(np.rint((levels - low) * (255 / span)), np.uint8)
