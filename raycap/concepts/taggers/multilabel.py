"""What the CNN tagger and the linear probe share: a sigmoid head, its loss, and its use."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.concepts.matrices import counts_of
from raycap.corpus.columnar.unknown import unknown_in
from raycap.models.devices import Device
from raycap.models.views import pooled
from raycap.training.objective import Objective

Targets = Sequence[Sequence[int]]
"""Each image's concept indices."""
Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From logits, the gold as 0 and 1, and the cells that count if not all do, to the batch's summed loss."""

_COMPILED_SIZES = 3
_SURELY_ABSENT = -30.0


def start_from_frequencies(head: nn.Linear, targets: Targets) -> None:
    """Begin at each concept's base rate, which the first epochs would otherwise be spent learning."""
    counts, known = counts_of(targets, head.out_features)
    with torch.no_grad():
        head.weight.zero_()
        head.bias.copy_(torch.tensor((counts + 0.5) / (known + 1)).logit())


def gold_matrix(targets: Targets, concepts: int) -> Tensor:
    """1 for a concept that is present, 0 for one that is absent, and -1 for one that is unknown."""
    gold = torch.zeros(len(targets), concepts)
    for row, target in enumerate(targets):
        gold[row, list(target)] = 1
        if unknown := unknown_in(target):
            gold[row, list(unknown)] = -1
    return gold


def without_unknown(logits: Tensor, gold: Tensor) -> tuple[Tensor, Tensor]:
    """An unknown concept becomes an absent one that the model is sure of, whatever it really says.

    That costs nothing and has no gradient in any loss, including one of the user's that knows no mask.
    """
    return logits.masked_fill(gold < 0, _SURELY_ABSENT), gold.clamp(min=0)


class MultiLabelObjective(Objective):
    """For a model that ends in `head`. The loss is binary cross-entropy, summed over concepts, or `loss`."""

    fp32_weights = True

    def __init__(self, model: Any, loss: Loss | None = None) -> None:
        super().__init__(model)
        self.loss = loss or partial(functional.binary_cross_entropy_with_logits, reduction="sum")

    def collate(self, inputs: np.ndarray, targets: Targets) -> dict[str, Tensor]:
        return {"inputs": torch.tensor(inputs), "present": gold_matrix(targets, self.model.head.out_features)}

    def forward(self, inputs: Tensor, present: Tensor, counted: Tensor | None = None) -> Tensor:
        return self.loss(*without_unknown(self.model(inputs).float(), present), counted)


class Scorer:
    """Concept probabilities from a trained tagger, channels-last and optionally compiled."""

    def __init__(self, model: nn.Module, device: Device, compiles: bool = False) -> None:
        served: Any = device.serve(model)
        self.device, self.plain = device, served.to(memory_format=torch.channels_last)
        self.compiled = torch.compile(served, dynamic=False, options={"freezing": True}) if compiles else None
        self.last_size, self.compiled_sizes = 0, set[int]()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.start(inputs).cpu().numpy()

    @torch.no_grad()
    def start(self, inputs: np.ndarray | Tensor) -> Tensor:
        """On a GPU it returns at once, so that the next batch can be sent while this one is computed."""
        batch = self.device.put(inputs)
        logits = pooled(self._logits, batch, "max") if batch.ndim == 5 else self._logits(batch)
        return logits.float().sigmoid()

    def _logits(self, batch: Tensor) -> Tensor:
        """Each shape is compiled anew, so only a size that comes twice in a row is. Others run as they are.

        No batch is padded, and so a smaller one always takes less memory.
        """
        if len(batch) == self.last_size and len(self.compiled_sizes) < _COMPILED_SIZES:
            self.compiled_sizes.add(len(batch))
        self.last_size = len(batch)
        if self.compiled is None or len(batch) not in self.compiled_sizes:
            return self.plain(batch)
        try:
            return self.compiled(batch)
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = str(error).strip().partition("\n")[0]
            logging.getLogger("raycap").warning("Tagging without torch.compile, which failed: %s", reason)
            self.compiled = None
            return self.plain(batch)
