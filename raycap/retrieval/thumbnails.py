"""Small grey pictures, and their edges, which survive resizing and compression."""

import numpy as np
from PIL import Image

SIDE = 32


def thumbnails_of(pixels: np.ndarray) -> np.ndarray:
    """From uint8 (N, H, W, 3) to (N, SIDE, SIDE). A study's or a volume's is the mean of its images'."""
    small = np.array(
        [
            np.asarray(Image.fromarray(image).convert("L").resize((SIDE, SIDE), Image.Resampling.BICUBIC))
            for image in pixels.reshape(-1, *pixels.shape[-3:])
        ]
    ).reshape(len(pixels), -1, SIDE, SIDE)
    used = np.maximum(1, small.any((2, 3)).sum(1))
    return np.rint(small.sum(1) / used[:, None, None]).astype(np.uint8)


def edges_of(pictures: np.ndarray) -> np.ndarray:
    """A unit vector for each picture: the steps between its neighbouring pixels. A flat one has zeros.

    Large steps are capped softly. Otherwise a frame or a body's outline would outweigh all that is inside it,
    and two patients' chest X-rays would look alike.
    """
    levels = pictures.astype(np.float32)
    steps = np.hstack([np.diff(levels, axis=axis).reshape(len(levels), -1) for axis in (1, 2)])
    steps /= np.maximum(2 * np.abs(steps).mean(1, keepdims=True), 1e-6)
    np.tanh(steps, out=steps)
    steps /= np.maximum(np.sqrt(np.einsum("ij,ij->i", steps, steps)), 1e-6)[:, None]
    return steps
