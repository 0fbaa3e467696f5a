"""Class activation maps of a CNN tagger."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raycap.concepts.taggers.cnn import CnnTagger
from raycap.explain.heat import smoothed
from raycap.models.pixels import feature_map

Layer = tuple[Tensor, Callable[[Tensor], Tensor]]
"""An output, and what sums a tensor of its layout to (N, height, width)."""


class Activation(NamedTuple):
    probability: float
    grids: list[np.ndarray]
    """Activation times gradient at each position: for each stage, and last for the map that is pooled.

    GeM is homogeneous, so the last grid sums to the concept's logit less its bias.
    """
    shifts: list[float]
    """How far the centre of what a grid's cell sees lies from the cell's own, as a share of the side."""

    def heat(self) -> np.ndarray:
        """The last map says which part of the image counts, and all the stages say where in that part.

        The last alone is coarse, at 32 pixels a cell. The early ones alone mark any strong edge, even in a
        model that has learnt nothing. The root keeps the coarse map from drawing the peak to a cell's centre.
        """
        maps = [smoothed(*pair) for pair in zip(self.grids, self.shifts, strict=True)]
        return np.asarray(np.sum(maps, 0).clip(min=0) * np.sqrt(maps[-1].clip(min=0)))


@torch.enable_grad()
def activations(
    model: CnnTagger, pixels: Tensor, concepts: Sequence[Sequence[int]]
) -> list[list[Activation]]:
    """For each image, one for each of its concepts. The model runs forward once."""
    if not any(concepts):
        return [[] for _ in concepts]
    with _stages(model.backbone) as stages, _drifts(model.backbone) as drifts:
        pooled = feature_map(model.backbone, model.normalise(pixels).requires_grad_())
    logits = model.head(model.pool(pooled))
    layers: list[Layer] = [*stages.values(), (pooled, partial(_token_grid, prefix=0))]
    found: list[list[Activation]] = [[] for _ in concepts]
    for slot in range(max(map(len, concepts))):
        rows = [row for row, own in enumerate(concepts) if slot < len(own)]
        chosen = logits[rows, [concepts[row][slot] for row in rows]]
        gradients = torch.autograd.grad(
            chosen.sum(), [each for each, _ in layers], retain_graph=True, materialize_grads=True
        )
        grids = [
            as_grid(each.detach().float() * gradient).cpu().numpy()
            for (each, as_grid), gradient in zip(layers, gradients, strict=True)
        ]
        shifts = [sum(drift for side, drift in drifts.items() if side >= grid.shape[1]) for grid in grids]
        for row, probability in zip(rows, chosen.float().sigmoid().tolist(), strict=True):
            found[row].append(Activation(probability, [grid[row] for grid in grids], shifts))
    return found


@contextmanager
def _stages(backbone: Any) -> Iterator[dict[str, Layer]]:
    """Collects the outputs of the modules that timm lists as the backbone's stages."""
    stages: dict[str, Layer] = {}
    prefix = getattr(backbone, "num_prefix_tokens", 0)
    channels = -1 if getattr(backbone, "output_fmt", "NCHW") == "NHWC" else 1

    def keep(name: str, width: int, module: Any, inputs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        if output.ndim == 4 and output.shape[channels] == width:
            stages[name] = output, partial(torch.sum, dim=channels)
        elif output.ndim == 3 and isqrt(count := output.shape[1] - prefix) ** 2 == count:
            stages[name] = output, partial(_token_grid, prefix=prefix)
        # The next layer may work in place.
        return output.clone()

    modules = dict(backbone.named_modules())
    with ExitStack() as hooks:
        for stage in getattr(backbone, "feature_info", ()):
            if (name := stage["module"]) and name in modules:
                hooks.enter_context(
                    modules[name].register_forward_hook(partial(keep, name, stage["num_chs"]))
                )
        yield stages


@contextmanager
def _drifts(backbone: Any) -> Iterator[dict[int, float]]:
    """Collects what each strided layer adds to the shift, by the side of its output.

    A padded 3 x 3 convolution of stride 2 centres its output on the first of each two inputs, and not between
    them. Over five of those, a map drawn cell by cell would lie 16 pixels too far right and down.
    """
    drifts: dict[int, float] = {}

    def note(module: Any, inputs: Any, output: Tensor) -> None:
        kernel, stride, padding = (
            _first(getattr(module, name)) for name in ("kernel_size", "stride", "padding")
        )
        reach = (kernel - 1) * _first(getattr(module, "dilation", 1))
        before, after = inputs[0].shape[-1], output.shape[-1]
        # A layer that pads as TensorFlow does declares no padding.
        padding = padding or max((after - 1) * stride + reach + 1 - before, 0) // 2
        drifts.setdefault(after, ((reach - stride + 1) / 2 - padding) / before)

    with ExitStack() as hooks:
        for module in backbone.modules():
            if isinstance(module, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) and _first(module.stride) > 1:
                hooks.enter_context(module.register_forward_hook(note))
        yield drifts


def _first(size: Any) -> int:
    return int(size if isinstance(size, int) else size[0])


def _token_grid(tokens: Tensor, prefix: int) -> Tensor:
    sums = tokens[:, prefix:].sum(-1)
    return sums.unflatten(1, (isqrt(sums.shape[1]), -1))
