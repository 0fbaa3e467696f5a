"""Random changes to training images, made for a whole batch on its device."""

import torch
from torch import Tensor
from torch.nn import functional

from raycap.concepts.settings import Augment
from raycap.models.views import for_each_view

SMALLEST_CROP = 0.7
STRONGEST_LIGHT = 0.3


def augmented(pixels: Tensor, settings: Augment) -> Tensor:
    """From uint8 (N, H, W, 3) or (N, K, H, W, 3) to floats of the same shape and scale."""
    if not settings.identity():
        return pixels
    if pixels.ndim == 5:
        return for_each_view(lambda images: augmented(images, settings), pixels)

    def amount(chance: float) -> Tensor:
        """For each image, a number from -1 to 1 with this chance, and otherwise 0."""
        happens, size = torch.rand((2, len(pixels)), device=pixels.device)
        return (happens < chance) * (2 * size - 1)

    with torch.autocast(pixels.device.type, enabled=False):
        images = pixels.permute(0, 3, 1, 2).float()
        if settings.rotate or settings.crop or settings.flip:
            angle = (amount(settings.rotate) * settings.degrees).deg2rad()
            zoom = 1 - amount(settings.crop).abs() * (1 - SMALLEST_CROP)
            mirror = torch.where(amount(settings.flip) != 0, -1, 1)
            cos, sin = zoom * angle.cos(), zoom * angle.sin()
            entries = [mirror * cos, -sin, amount(1) * (1 - zoom), mirror * sin, cos, amount(1) * (1 - zoom)]
            grid = functional.affine_grid(torch.stack(entries, 1).view(-1, 2, 3), list(images.shape), False)
            images = functional.grid_sample(images, grid, align_corners=False)
        if settings.sharpen:
            blurred = functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
            images = images + amount(settings.sharpen).view(-1, 1, 1, 1) * (images - blurred)
        light, contrast = (
            STRONGEST_LIGHT * amount(each).view(-1, 1, 1, 1) for each in (settings.light, settings.contrast)
        )
        images = (images + contrast * (images - images.mean((1, 2, 3), keepdim=True))) * (1 + light)
        return images.clamp(0, 255).permute(0, 2, 3, 1).contiguous()
