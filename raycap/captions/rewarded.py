"""What the objectives share that learn from a reward for the model's own captions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from raycap.captions.objective import PromptedObjective
from raycap.captions.protocol import Captioner, Reading
from raycap.captions.settings import Rewarding
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding

Reward = Callable[[Sequence[str], Sequence[str], Sequence[str]], np.ndarray]
"""From captions, with the gold caption and the image ID of each, to a reward for each."""
Written = list[list[list[int]]]
"""The tokens of each caption of each image."""


class Target(NamedTuple):
    id: str
    key: int
    """Seeds the image's samples."""
    caption: str
    tokens: list[int]
    prompt: str


class RewardedObjective(PromptedObjective):
    """There is no dropout, so the model that rescores a sample is the one that drew it."""

    decodes = explores = True

    def __init__(
        self, model: Captioner, settings: Rewarding, reward: Reward, qformer_rate: float = 1.0
    ) -> None:
        super().__init__(model, qformer_rate)
        self.settings, self.reward = settings, reward
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for name in ("dropout", "attention_dropout", "activation_dropout"):
                if isinstance(getattr(module, name, None), float):
                    setattr(module, name, 0.0)

    def collate(self, inputs: np.ndarray, targets: Sequence[Any]) -> dict[str, Any]:
        return super().collate(inputs, targets) | {"targets": list(targets)}

    def quality(self, model: Captioner, batch: dict[str, Any]) -> float:
        reading, targets = model.skim(**inputs_of(batch)), batch["targets"]
        written = searched(model, reading, self.settings.greedy(), [0] * len(targets))
        return float(self.rewards(model, written, targets).sum())

    def rewards(self, model: Captioner, written: Written, targets: list[Target]) -> np.ndarray:
        """(images, captions). A caption that ran into the length limit pays for it."""
        pairs = [(tokens, target) for row, target in zip(written, targets, strict=True) for tokens in row]
        rewards = self.reward(
            [model.text.caption(tokens) for tokens, _ in pairs],
            [target.caption for _, target in pairs],
            [target.id for _, target in pairs],
        )
        cut = np.array([tokens[-1] != model.text.end for tokens, _ in pairs])
        return (rewards - self.settings.cut_penalty * cut).reshape(len(written), -1)


def inputs_of(batch: dict[str, Any]) -> dict[str, Tensor]:
    """The images and their prompts."""
    return {name: each for name, each in batch.items() if name not in ("labels", "targets")}


def searched(model: Captioner, reading: Reading, settings: Decoding, keys: list[int]) -> Written:
    return [[each.tokens for each in row] for row in search(model.stepper(reading), settings, keys)]
