"""What the CNN tagger and the linear probe share: a sigmoid head, its loss, and its use."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from raycap.models.devices import Device
from raycap.models.views import pooled
from raycap.training.objective import Objective

Targets = Sequence[Sequence[int]]
"""Each image's concept indices."""
Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From logits, the gold as 0 and 1, and the cells that count if not all do, to the batch's summed loss."""


def start_from_frequencies(head: nn.Linear, targets: Targets) -> None:
    """Begin at each concept's base rate, which the first epochs would otherwise be spent learning."""
    counts = np.bincount([concept for target in targets for concept in target], minlength=head.out_features)
    with torch.no_grad():
        head.weight.zero_()
        head.bias.copy_(torch.tensor((counts + 0.5) / (len(targets) + 1)).logit())


class MultiLabelObjective(Objective):
    """For a model that ends in `head`. The loss is binary cross-entropy, summed over concepts, or `loss`."""

    fp32_weights = True

    def __init__(self, model: Any, loss: Loss | None = None) -> None:
        super().__init__(model)
        self.loss = loss or partial(functional.binary_cross_entropy_with_logits, reduction="sum")

    def collate(self, inputs: np.ndarray, targets: Targets) -> dict[str, Tensor]:
        present = torch.zeros(len(targets), self.model.head.out_features)
        for row, target in enumerate(targets):
            present[row, list(target)] = 1
        return {"inputs": torch.tensor(inputs), "present": present}

    def forward(self, inputs: Tensor, present: Tensor, counted: Tensor | None = None) -> Tensor:
        return self.loss(self.model(inputs).float(), present, counted)


class Scorer:
    """Concept probabilities from a trained tagger, channels-last and optionally compiled."""

    def __init__(self, model: nn.Module, device: Device, compiled_batch: int | None = None) -> None:
        self.device, self.compiled_batch = device, compiled_batch
        served: Any = device.serve(model)
        self.plain = served.to(memory_format=torch.channels_last)
        self.model = (
            torch.compile(served, dynamic=False, options={"freezing": True}) if compiled_batch else served
        )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(self.start(inputs))

    @torch.no_grad()
    def start(self, inputs: np.ndarray) -> ArrayLike:
        """On a GPU it returns at once, so that the next batch can be sent while this one is computed."""
        batch = self.device.put(inputs)
        logits = pooled(self._logits, batch, "max") if batch.ndim == 5 else self._logits(batch)
        return self.device.take(logits.float().sigmoid())

    def _logits(self, batch: Tensor) -> Tensor:
        if not (size := self.compiled_batch):
            return self.plain(batch)
        # A short batch is padded, since another shape would be compiled anew.
        padded = functional.pad(batch, (0, 0) * (batch.ndim - 1) + (0, -len(batch) % size))
        try:
            return torch.cat([self.model(part) for part in padded.split(size)])[: len(batch)]
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = str(error).strip().partition("\n")[0]
            logging.getLogger("raycap").warning("Tagging without torch.compile, which failed: %s", reason)
            self.compiled_batch = None
            return self.plain(batch)
