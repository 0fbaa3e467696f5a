"""Shows Qwen-VL each image without its black bars, so that images differ in their number of tokens.

Stored rows all have one shape. An image's tokens are followed by zeros, and then by one more token, whose
first two values are the height and width of its grid.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from raycap.captions.settings import THINNEST


def content(image: Tensor) -> Tensor:
    """The box around all that is not black, of (height, width, 3). A blank image or a sliver stays whole."""
    lit = image.any(2)
    rows, columns = (lit.any(axis).nonzero()[:, 0].tolist() for axis in (1, 0))
    box = image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] if rows else image
    return box if max(box.shape[:2]) <= THINNEST * min(box.shape[:2]) else image


class Grids:
    """How Qwen's image processor divides an image into tokens."""

    def __init__(self, image_processor: Any) -> None:
        self.unit = image_processor.patch_size * image_processor.merge_size
        """The side of one token's square, in pixels."""
        self.limits = image_processor.size.shortest_edge, image_processor.size.longest_edge

    def of_pixels(self, images: Tensor) -> Tensor:
        """(images, 2), in tokens."""
        sizes = [smart_resize(*content(each).shape[:2], self.unit, *self.limits) for each in images]
        return torch.tensor(sizes) // self.unit

    def room(self, side: int) -> int:
        """No part of an image of this side has more tokens. A small one is enlarged, and rounded upward."""
        fewest, most = (pixels / self.unit**2 for pixels in self.limits)
        enlarged = (math.sqrt(fewest * THINNEST) + 1) * (math.sqrt(fewest / THINNEST) + 1)
        return int(max(min(math.ceil(side / self.unit) ** 2, most), enlarged))


def packed(tokens: Tensor, grids: Tensor, room: int) -> Tensor:
    """From (all tokens, width) to (images, room + 1, width)."""
    rows = tokens.new_zeros(len(grids), room + 1, tokens.shape[1])
    rows[:, -1, :2] = grids
    rows[is_token(rows)] = tokens
    return rows


def grids_in(rows: Tensor) -> Tensor:
    return rows[:, -1, :2].long()


def is_token(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[1], device=rows.device) < grids_in(rows).prod(1, keepdim=True)
