"""What differs from one trained system to the next: its model, its batch and its loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from raycap.errors import RaycapError


@dataclass(frozen=True)
class Examples:
    """Targets in memory, and a way to fetch the inputs of any few of them."""

    targets: Sequence[Any]
    fetch: Callable[[Sequence[int]], np.ndarray]


class Explored(NamedTuple):
    batch: dict[str, Any]
    """What to learn from."""
    figures: Callable[[], dict[str, float]]
    """Gives sums over its images. It may wait, so it is called once the pass is under way."""


class Objective(nn.Module):
    """A model with its loss. `forward(**batch)` returns the loss summed over the batch."""

    fp32_weights = False
    """Under bf16, keep the weights in fp32 and cast within the forward pass, as batch norm needs."""
    decodes = False
    """Validate by `quality`, and not by the loss."""
    explores = False
    """Pass each training batch through `explore` first."""
    updates = 1
    """How many optimizer updates a step makes, all on the same explored batch."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def collate(self, inputs: np.ndarray, targets: Sequence[Any]) -> dict[str, Any]:
        raise NotImplementedError

    def quality(self, model: Any, batch: dict[str, Any]) -> float:
        """A score summed over the batch's images. `model` is whole and needs no other worker."""
        raise NotImplementedError

    def explore(
        self, model: Any, batch: dict[str, Any], progress: float, seed: int
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """Returns the batch to learn from, and figures summed over its images.

        `model` is as in `quality`. `progress` is the share of epochs done once this one ends.
        """
        raise NotImplementedError

    def explore_together(
        self, model: Any, batches: Sequence[dict[str, Any]], progress: float, seed: int, longest: bool = False
    ) -> list[Explored]:
        """In place of `explore`, for several passes at once. With `longest`, what takes the most memory."""
        found = (self.explore(model, batch, progress, seed) for batch in batches)
        return [Explored(batch, figures.copy) for batch, figures in found]

    def checkpoint_activations(self) -> None:
        """Trade compute for memory, in a model large enough to gain by it."""

    def fuse(self) -> None:
        """Compile the layers, in a model that gains by it."""

    def fixed(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The same batch for a GPU, padded to one of a few shapes so that CUDA graphs can serve it."""
        return batch

    def is_static(self, batch: dict[str, Any]) -> bool:
        """Whether every batch of these shapes launches the same kernels, with no word from the device."""
        return False

    def arrange(self, order: list[int], targets: Sequence[Any]) -> list[int]:
        """An epoch's examples in the order of use, from a shuffled one."""
        return order

    def weight(self, target: Any) -> int:
        """How many terms this target adds to the sum: its tokens, say. The loop divides by the total."""
        return 1

    def size(self, target: Any) -> float:
        """Any measure by which the example that takes the most memory is the largest."""
        return self.weight(target)

    def is_cut(self, target: Any) -> bool:
        """Whether this target lacks the end of its caption."""
        return False

    def rate_scale(self, name: str) -> float:
        """The factor on the learning rate for this parameter of the model."""
        return 1.0


def load_trained(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Lay trained weights over a model whose frozen ones are in place already."""
    unknown = model.load_state_dict(weights, strict=False).unexpected_keys
    if unknown:
        raise RaycapError(f"The stored weights do not belong to this model, which has no {unknown[0]}.")


def adopt_trained(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """`load_trained` with no copy, so that the parameters keep the stored precision, and stay mapped."""
    parameters = dict(model.named_parameters())
    for name in weights.keys() & parameters.keys():
        parameters[name].data = weights[name]
    load_trained(model, {name: each for name, each in weights.items() if name not in parameters})
