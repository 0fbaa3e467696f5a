"""Cross-entropy fine-tuning of a captioner."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raycap.captions.captioner import IGNORED, Captioner
from raycap.captions.text import pad
from raycap.training.objective import Objective


class CaptionObjective(Objective):
    """A target is a caption's tokens."""

    def __init__(self, model: Captioner, prompt: str, qformer_rate: float = 1.0) -> None:
        super().__init__(model)
        self.qformer_rate = qformer_rate
        self.prompt = model.text.prompts([prompt])

    def collate(self, inputs: np.ndarray, targets: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        prompts = {name: row.repeat(len(targets), 1) for name, row in self.prompt.items()}
        return {"images": torch.tensor(inputs), "labels": pad(targets, IGNORED)[0], **prompts}

    def weight(self, target: Sequence[int]) -> int:
        return len(target)

    def forward(self, **batch: Tensor) -> Tensor:
        return self.model(**batch).sum()

    def rate_scale(self, name: str) -> float:
        return self.qformer_rate if name.startswith("qformer.") else 1.0

    def checkpoint_activations(self) -> None:
        for part in (self.model.qformer, self.model.language_model):
            part.gradient_checkpointing_enable({"use_reentrant": False})
