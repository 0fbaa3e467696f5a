"""From stored uint8 images to what a vision model takes, and on to its features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Normalise(nn.Module):
    """Turns uint8 (N, H, W, 3) into normalised (N, 3, size, size), channels-last in memory."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], size: int | None = None) -> None:
        super().__init__()
        self.size = size
        centre, spread = (torch.tensor(values).view(1, -1, 1, 1) for values in (mean, std))
        self.register_buffer("scale", 1 / (255 * spread), persistent=False)
        self.register_buffer("shift", -centre / spread, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 3, 1, 2).float()
        if self.size is not None and images.shape[-2:] != (self.size, self.size):
            images = functional.interpolate(images, (self.size, self.size), mode="bicubic", antialias=True)
        return torch.addcmul(self.shift, images, self.scale).to(self.scale.dtype)


def feature_map(backbone: Any, images: Tensor) -> Tensor:
    """A timm model's (N, positions, channels), whichever layout it uses."""
    return as_tokens(backbone, backbone.forward_features(images))


def as_tokens(backbone: Any, features: Tensor) -> Tensor:
    if features.ndim == 3:
        return features[:, getattr(backbone, "num_prefix_tokens", 0) :]
    if getattr(backbone, "output_fmt", "NCHW") == "NHWC":
        return features.flatten(1, 2)
    return features.flatten(2).transpose(1, 2)
