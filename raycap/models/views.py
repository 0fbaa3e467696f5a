"""Runs a model of single images on rows that hold several: a study's images, or a volume's slices.

Such a batch is (N, K, ...), and the slots that a row does not use are all zeros.

Taggers take the largest value of any image, `embed` and `embed_tokens` the mean by default, and captioners
attend to all the images. The metric `similarity` scores only a study's first image, or a volume's middle
slice.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Pooling = Literal["mean", "max"]


def used_slots(rows: Tensor) -> Tensor:
    """(N, K). The first always counts, so that a black image is still an image."""
    used = rows.flatten(2).any(2).bool()
    used[:, 0] = True
    return used


def for_each_view(model: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """(N, K, ...), with zeros in the unused slots, which the model and its batch norm never see."""
    return model(pixels) if pixels.ndim == 4 else _in_slots(model, pixels, used_slots(pixels), 0)


def pooled(model: Callable[[Tensor], Tensor], pixels: Tensor, pooling: Pooling) -> Tensor:
    """One output for each row, whether that is one image or several."""
    if pixels.ndim == 4:
        return model(pixels)
    used = used_slots(pixels)
    if pooling == "max":
        return _in_slots(model, pixels, used, -torch.inf).amax(1)
    total = _in_slots(model, pixels, used, 0).sum(1)
    return total / used.sum(1).view(-1, *[1] * (total.ndim - 1))


def _in_slots(model: Callable[[Tensor], Tensor], pixels: Tensor, used: Tensor, fill: float) -> Tensor:
    outputs = model(pixels[used])
    return outputs.new_full((*used.shape, *outputs.shape[1:]), fill).index_put((used,), outputs)
