"""Where an original image lies in the square that `decode` makes of it."""

import numpy as np
from PIL import Image

from raycap.corpus.images.decode import Fit, opened, squared
from raycap.explain.regions import Box


def size_of(content: bytes) -> tuple[int, int]:
    """The width and height of a file that `decode` can read, turned upright and in square pixels."""
    return opened(content)[1]


def frame_of(original: tuple[int, int], size: int, fit: Fit) -> Box:
    """The image's edges, as shares of the square's side."""
    width, height = (min(side, size) for side in original) if fit == "shrink" else (size, size)
    if fit == "pad":
        width, height = (max(1, round(side * (size / max(original)))) for side in original)
    left, top = (size - width) // 2, (size - height) // 2
    return left / size, top / size, (left + width) / size, (top + height) / size


def unpadded(pixels: np.ndarray, frame: Box) -> np.ndarray:
    left, top, right, bottom = (round(edge * len(pixels)) for edge in frame)
    return pixels[top:bottom, left:right]


def picture_of(content: bytes, longest: int) -> tuple[Image.Image, tuple[int, int]]:
    """The image in its own proportions, and its original size. Raises `Unreadable`."""
    image, proportions = opened(content)
    square = squared(image, proportions, longest, "pad")
    return Image.fromarray(unpadded(square, frame_of(proportions, longest, "pad"))), image.size
