"""Mixer: cross-entropy mixed with self-critical sequence training (Rennie et al., 2017)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raycap.captions.generate import reading_of, stepper_of
from raycap.captions.instructblip.captioner import IGNORED, Captioner, Reading
from raycap.captions.instructblip.text import pad
from raycap.captions.objective import PromptedObjective
from raycap.captions.settings import Mixing
from raycap.models.decoding.sampling import roll_out
from raycap.models.decoding.search import search
from raycap.models.decoding.settings import Decoding

Reward = Callable[[Sequence[str], Sequence[str], Sequence[str]], np.ndarray]
"""From captions, with the gold caption and the image ID of each, to a reward for each."""

_PROMPTS = ("prompt", "prompt_mask", "qformer_prompt", "qformer_mask")


class Target(NamedTuple):
    id: str
    key: int
    """Seeds the image's samples."""
    caption: str
    tokens: list[int]
    prompt: str


class MixerObjective(PromptedObjective):
    """(1 - alpha) * cross-entropy - alpha * advantage * log p(sample), over the step's gold tokens.

    There is no dropout, so the model that rescores a sample is the one that drew it.
    """

    decodes = explores = True

    def __init__(self, model: Captioner, settings: Mixing, reward: Reward, qformer_rate: float = 1.0) -> None:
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

    def explore(
        self, model: Captioner, batch: dict[str, Any], progress: float, seed: int
    ) -> tuple[dict[str, Any], dict[str, float]]:
        settings, targets, images = self.settings, batch["targets"], batch["images"]
        alpha, count = settings.alpha * (progress if settings.rising else 1), settings.samples
        inputs = {"images": images, **{name: batch[name] for name in _PROMPTS}}
        # One encoder pass serves decoding and learning, unless its weights or activations are not kept.
        if model is self.model and not model.checkpoints:
            with torch.enable_grad():
                inputs["reading"] = reading = model.read(**inputs)
        else:
            reading = self._read(model, batch)
        with torch.no_grad():
            written = self._write(model, reading, [target.key for target in targets], seed)
        rewards = self._rewards(model, written, targets)
        own = rewards[:, :count]
        others = (own.sum(1, keepdims=True) - own) / max(count - 1, 1)
        advantages = own - (rewards[:, count:] if settings.baseline == "greedy" else others)

        # At alpha 1 the gold captions have no weight, and are not run.
        gold = int(alpha < 1)
        rows = [[target.tokens] * gold + row[:count] for target, row in zip(targets, written, strict=True)]
        weights = np.hstack([np.full((len(rows), gold), 1 - alpha), alpha * advantages / count])
        learnt = {
            "labels": pad([tokens for row in rows for tokens in row], IGNORED)[0],
            "weights": torch.tensor(weights, dtype=torch.float32).flatten(),
        }
        figures = {
            "reward": own.mean(1).sum(),
            "advantage": advantages.mean(1).sum(),
            "length": sum(len(tokens) for row in written for tokens in row[:count]) / count,
            "alpha": alpha * len(targets),
        }
        return inputs | learnt, figures

    def forward(self, weights: Tensor, reading: Reading | None = None, **batch: Tensor) -> Tensor:  # type: ignore[override]
        losses = self.model(**batch) if reading is None else self.model.losses(reading, batch["labels"])
        return (losses.sum(1) * weights).sum()

    def quality(self, model: Captioner, batch: dict[str, Any]) -> float:
        written = self._search(
            model, self._read(model, batch), self.settings.greedy(), [0] * len(batch["targets"])
        )
        return float(self._rewards(model, written, batch["targets"]).sum())

    def _read(self, model: Captioner, batch: dict[str, Any]) -> Reading:
        return reading_of(model, batch["images"], **{name: batch[name] for name in _PROMPTS})

    def _write(self, model: Captioner, reading: Reading, keys: list[int], seed: int) -> list[list[list[int]]]:
        """Each image's samples, and then its greedy caption if that is the baseline."""
        sampling, greedy = self.settings.sampling(seed), self.settings.baseline == "greedy"
        if sampling.sample:
            found = roll_out(stepper_of(model, reading), sampling, keys, with_greedy=greedy)
            return [[each.tokens for each in row] for row in found]
        rows = self._search(model, reading, sampling, keys)
        plain = self._search(model, reading, self.settings.greedy(), keys) if greedy else [[] for _ in rows]
        count = self.settings.samples
        # The first group repeats the greedy caption, which would have no advantage, so there is one to spare.
        return [
            sorted(row, key=lambda tokens: tokens in own)[:count] + own
            for row, own in zip(rows, plain, strict=True)
        ]

    def _search(
        self, model: Captioner, reading: Reading, settings: Decoding, keys: list[int]
    ) -> list[list[list[int]]]:
        return [[each.tokens for each in row] for row in search(stepper_of(model, reading), settings, keys)]

    def _rewards(self, model: Captioner, written: list[list[list[int]]], targets: list[Target]) -> np.ndarray:
        """(images, captions). A caption that ran into the length limit pays for it."""
        pairs = [(tokens, target) for row, target in zip(written, targets, strict=True) for tokens in row]
        rewards = self.reward(
            [model.text.caption(tokens) for tokens, _ in pairs],
            [target.caption for _, target in pairs],
            [target.id for _, target in pairs],
        )
        cut = np.array([tokens[-1] != model.text.end for tokens, _ in pairs])
        return (rewards - self.settings.cut_penalty * cut).reshape(len(written), -1)
