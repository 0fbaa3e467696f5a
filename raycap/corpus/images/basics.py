"""The limit on an image's size, the error for a bad one, and the scaling of its levels, for every format."""

import numpy as np

MAX_PIXELS = 80_000_000
MAX_BYTES = 2**30
# A spacing that is more lopsided than this is a placeholder.
_MOST_OBLONG = 50


class Unreadable(Exception):
    """Its message is the reason that goes into rejects.csv."""


class Unsupported(Unreadable):
    """The file may well be sound, and is of a kind that raycap does not read."""

    def __str__(self) -> str:
        return f"unsupported: {super().__str__()}"


def require_few_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels")


def in_square_pixels(width: int, height: int, pixel: tuple[float, float]) -> tuple[int, int]:
    """The size that the image would have if its pixels, of this width and height, were cut into squares."""
    across, down = pixel
    if not 0 < max(pixel) < _MOST_OBLONG * min(pixel):
        return width, height
    return round(width * across / min(pixel)), round(height * down / min(pixel))


def stretched(levels: np.ndarray) -> np.ndarray:
    """From the darkest pixel to the brightest, as 0 to 255."""
    levels = np.nan_to_num(levels.astype(np.float32, copy=False), posinf=0, neginf=0)
    low, span = levels.min(), np.ptp(levels) or 1
    return np.asarray(np.rint((levels - low) * (255 / span)), np.uint8)


def as_bytes(shares: np.ndarray) -> np.ndarray:
    """0 to 1 as 0 to 255. What is not a number is black."""
    return np.asarray(np.rint(np.nan_to_num(np.clip(shares, 0.0, 1.0), copy=False) * 255), np.uint8)
