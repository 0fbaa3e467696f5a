"""Describes a picture by how its contrast at each scale goes with its contrast at the next.

Anatomy has detail at every scale. Noise has only the finest, a drawing has only edges, and a blank has none.
The same code runs on NumPy arrays, and on tensors wherever they lie.
"""

import sys
from itertools import pairwise
from typing import Any

import numpy as np

_PAIRS = 3
_BINS = 8
WIDTH = _PAIRS * _BINS**2 + 2
"""A joint histogram for each pair of neighbouring scales, and then the brightness and the colour."""
_TOO_FINE = 224
"""A picture is halved until its side is below this, which hides most of how it was resized or compressed."""
_PIXELS_IN_CACHE = 2**19
_PIXELS_ON_A_DEVICE = 2**25


def textures_of(pixels: Any) -> Any:
    """(rows, slots, WIDTH) in float16, from uint8 RGB rows with or without an axis of slots."""
    xp: Any = np if isinstance(pixels, np.ndarray) else sys.modules["torch"]
    images = pixels.reshape(-1, *pixels.shape[-3:])
    step = max(1, (_PIXELS_IN_CACHE if xp is np else _PIXELS_ON_A_DEVICE) // images.shape[1] ** 2)
    parts = [_textures(images[start : start + step], xp) for start in range(0, len(images), step)]
    return xp.asarray(xp.concatenate(parts), dtype=xp.float16).reshape(len(pixels), -1, WIDTH)


def pictures_in(row: np.ndarray) -> np.ndarray:
    """The textures of one row's pictures, without the black slots that pad a study."""
    return row if len(row) == 1 else row[: 1 + np.flatnonzero(row[:, -2:].any(axis=1)).max(initial=0)]


def _textures(images: Any, xp: Any) -> Any:
    grey = xp.asarray(images[..., 1], dtype=xp.float32)
    while grey.shape[1] >= _TOO_FINE:
        grey = _halved(grey)
    contrasts = []
    for _ in range(_PAIRS + 1):
        first, below, beside, last = _corners(grey)
        contrasts.append(abs(first - last) + abs(below - beside))
        grey = _halved(grey)
    parts = [
        _shares(_binned(_halved(fine), xp) * _BINS + _binned(coarse, xp), xp) ** 0.5
        for fine, coarse in pairwise(contrasts)
    ]
    some = xp.asarray(images[:, ::4, ::4], dtype=xp.float32)
    colour = abs(some[..., 0] - some[..., 1]) + abs(some[..., 2] - some[..., 1])
    parts += [(each.mean((1, 2))[:, None] / 255) ** 0.5 for each in (some[..., 1], colour)]
    return xp.concatenate(parts, 1)


def _corners(grey: Any) -> list[Any]:
    """Of each block of 2 by 2."""
    side = grey.shape[1] // 2 * 2
    return [grey[:, row:side:2, column:side:2] for column in (0, 1) for row in (0, 1)]


def _halved(grey: Any) -> Any:
    first, below, beside, last = _corners(grey)
    return (first + below + beside + last) / 4


def _binned(contrast: Any, xp: Any) -> Any:
    """By powers of two. The offset keeps whole numbers off the bins' edges, where devices round apart."""
    return xp.asarray(xp.log2(contrast + 1.001).clip(0, _BINS - 1), dtype=xp.int64)


def _shares(codes: Any, xp: Any) -> Any:
    codes, size = codes.reshape(len(codes), -1), _BINS**2
    if xp is np:
        counts = np.stack([np.bincount(each, minlength=size) for each in codes]).astype(np.float32)
    else:
        # torch's bincount would make the host wait for the device.
        counts = codes.new_zeros(len(codes), size).scatter_add_(1, codes, xp.ones_like(codes))
    return counts / codes.shape[1]
