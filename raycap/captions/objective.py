"""Cross-entropy fine-tuning of a captioner."""

from collections.abc import Sequence
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raycap.captions.nf4_linear import Nf4Linear
from raycap.captions.protocol import IGNORED, Captioner
from raycap.models.padding import pad
from raycap.training.objective import Objective

# Batches are collated on several threads, and a tokenizer changes its own settings with each call.
_TOKENIZING = Lock()
_CHARACTERS_IN_A_TOKEN = 4


class Prompted(NamedTuple):
    tokens: list[int]
    prompt: str


class PromptedObjective(Objective):
    """A target has a caption's `tokens`, and a `prompt` of its own."""

    def __init__(self, model: Captioner, qformer_rate: float = 1.0) -> None:
        super().__init__(model)
        self.qformer_rate = qformer_rate

    def collate(self, inputs: np.ndarray, targets: Sequence[Any]) -> dict[str, Any]:
        images, (labels, _) = torch.tensor(inputs), pad([target.tokens for target in targets], IGNORED)
        return {"images": images, "labels": labels, **self.prompts(images, targets)}

    def prompts(self, images: Tensor, targets: Sequence[Any]) -> dict[str, Tensor]:
        with _TOKENIZING:
            return self.model.tokenized(images, [target.prompt for target in targets])

    def size(self, target: Any) -> float:
        return self.weight(target) + len(getattr(target, "prompt", "")) / _CHARACTERS_IN_A_TOKEN

    def weight(self, target: Any) -> int:
        return len(target.tokens)

    def is_cut(self, target: Any) -> bool:
        return bool(getattr(target, "tokens", target)[-1] != self.model.text.end)

    def forward(self, **batch: Tensor) -> Tensor:
        return self.model(**batch).sum()

    def rate_scale(self, name: str) -> float:
        return self.qformer_rate if name.startswith("qformer.") else 1.0

    @property
    def _is_quantized(self) -> bool:
        return any(isinstance(each, Nf4Linear) for each in self.modules())

    def fixed(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch if self.explores or self.decodes else self.model.fixed(batch)

    def is_static(self, batch: dict[str, Any]) -> bool:
        return "places" in batch and self.model.tower is None and not self._is_quantized

    def fuse(self) -> None:
        if not self._is_quantized:
            self.model.fuse()

    def checkpoint_activations(self) -> None:
        self.model.checkpoint_activations()


class CaptionObjective(PromptedObjective):
    """One prompt for all, so that a target is only a caption's tokens."""

    def __init__(self, model: Captioner, prompt: str, qformer_rate: float = 1.0) -> None:
        super().__init__(model, qformer_rate)
        self.prompt = prompt

    def collate(self, inputs: np.ndarray, targets: Sequence[Any]) -> dict[str, Any]:
        return super().collate(inputs, [Prompted(tokens, self.prompt) for tokens in targets])

    def weight(self, target: Any) -> int:
        return len(target)
