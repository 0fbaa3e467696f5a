"""Resizes images of many sizes at once, as Pillow's bicubic filter does one at a time.

Each axis is a matrix product with the image's own weights, so a batch is a few kernels on any device.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

# An image is padded to the largest of its batch, in fp32. This many values are 256 MB.
_VALUES_AT_ONCE = 2**26
_CUBIC = -0.5


def squared(images: Sequence[Tensor], shapes: Sequence[tuple[int, int]], size: int) -> Tensor:
    """From uint8 (channels, height, width) to (images, size, size, channels).

    Each is resized to its shape, a width and a height, and lies in the middle of a black square.
    """
    sides = [each.shape for each in images]
    whole = images[0].new_empty(len(images), size, size, sides[0][0])
    for rows in _batches(sides):
        numbers = torch.tensor([(sides[row][2], sides[row][1], *shapes[row]) for row in rows])
        widest, highest = numbers[:, :2].amax(0).tolist()
        taps = math.ceil(4 * max(1, float((numbers[:, :2] / numbers[:, 2:]).max()))) + 1
        width, height, new_width, new_height = numbers.to(whole.device).unbind(1)
        padded = _padded([images[row] for row in rows], width, height, widest, highest)
        # Pillow too rounds after each axis.
        across = _rounded(padded.flatten(1, 2) @ _weights(width, new_width, widest, size, taps).mT)
        down = _weights(height, new_height, highest, size, taps)[:, None] @ across.unflatten(1, (-1, highest))
        whole[rows] = _rounded(down).to(torch.uint8).permute(0, 2, 3, 1)
    return whole


def lanczos(images: Tensor, height: int, width: int) -> Tensor:
    """uint8 (..., height, width) at a new size, as by torchvision's Lanczos filter on a CPU."""

    def weights(old: int, new: int) -> Tensor:
        taps, sides = math.ceil(6 * max(1, old / new)) + 1, torch.tensor([[old], [new]])
        return _weights(sides[0], sides[1], old, new, taps, _lanczos, 3)[0].to(images.device)

    with torch.autocast(images.device.type, enabled=False):
        if width != images.shape[-1]:
            images = _rounded(images.float() @ weights(images.shape[-1], width).T)
        if height != images.shape[-2]:
            images = _rounded(weights(images.shape[-2], height) @ images.float())
    return images.to(torch.uint8)


def _batches(sides: Sequence[torch.Size]) -> Iterator[list[int]]:
    """Images of like size go together."""
    rows: list[int] = []
    highest = widest = 0
    for row in sorted(range(len(sides)), key=lambda row: sides[row][1] * sides[row][2]):
        channels, height, width = sides[row]
        if rows and (len(rows) + 1) * channels * max(highest, height) * max(widest, width) > _VALUES_AT_ONCE:
            yield rows
            rows, highest, widest = [], 0, 0
        rows.append(row)
        highest, widest = max(highest, height), max(widest, width)
    yield rows


def _padded(images: Sequence[Tensor], width: Tensor, height: Tensor, widest: int, highest: int) -> Tensor:
    """(images, channels, highest, widest). What lies beyond an image is other pixels, which get no weight."""
    channels, where = len(images[0]), width.device
    flat = torch.cat([*(each.reshape(-1) for each in images), images[0].new_zeros(widest)])
    values = channels * height * width
    lines = torch.arange(highest, device=where).minimum(height[:, None] - 1)[:, None]
    lines = lines + torch.arange(channels, device=where)[:, None] * height[:, None, None]
    starts = (values.cumsum(0) - values)[:, None, None] + lines * width[:, None, None]
    return flat.unfold(0, widest, 1)[starts].float()


def _bicubic(x: Tensor) -> Tensor:
    near, far = ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * _CUBIC
    return torch.where(x < 1, near, far)


def _lanczos(x: Tensor) -> Tensor:
    return x.sinc() * (x / 3).sinc()


def _weights(
    old: Tensor,
    new: Tensor,
    longest: int,
    size: int,
    taps: int,
    curve: Callable[[Tensor], Tensor] = _bicubic,
    reach: int = 2,
) -> Tensor:
    """(images, size, longest): what each source pixel gives to each place along one side of the square.

    At most `taps` of them give to any one place.
    """
    old, new = old[:, None, None], new[:, None, None]
    place = torch.arange(size, device=old.device)[:, None] - (size - new) // 2
    centre, stretch = (place + 0.5) * old / new, (old / new).clamp(min=1)
    source = (centre - reach * stretch + 0.5).long().clamp(min=0) + torch.arange(taps, device=old.device)
    x = ((source + 0.5 - centre) / stretch).abs()
    weights = curve(x) * ((x < reach) & (source < old))
    weights = torch.where((place >= 0) & (place < new), weights / weights.sum(2, keepdim=True), 0)
    matrix = weights.new_zeros(len(old), size, longest)
    return matrix.scatter_add_(2, source.clamp(max=longest - 1), weights)


def _rounded(values: Tensor) -> Tensor:
    return values.round_().clamp_(0, 255)
