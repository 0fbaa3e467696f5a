"""What the objectives share that learn from a reward for the model's own captions."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raycap.captions.objective import PromptedObjective
from raycap.captions.protocol import Captioner, Reading
from raycap.captions.settings import Rewarding
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import Hypothesis
from raycap.training.objective import Explored

Reward = Callable[[Sequence[str], Sequence[str], Sequence[str]], np.ndarray]
"""From captions, with the gold caption and the image ID of each, to a reward for each."""
Written = list[list[Hypothesis]]
"""Each caption of each image."""
Rewards = Callable[[], np.ndarray]
"""Gives (images, captions), once they have been computed."""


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
        self.settings, self.reward, self._rewarding = settings, reward, ThreadPoolExecutor(1)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for name in ("dropout", "attention_dropout", "activation_dropout"):
                if isinstance(getattr(module, name, None), float):
                    setattr(module, name, 0.0)

    def collate(self, inputs: np.ndarray, targets: Sequence[Any]) -> dict[str, Any]:
        return super().collate(inputs, targets) | {"targets": list(targets)}

    def draw(self, model: Captioner, reading: Reading, keys: list[int], sampling: Decoding) -> Written:
        raise NotImplementedError

    def learnt(
        self, model: Captioner, batch: dict[str, Any], written: Written, rewards: Rewards, progress: float
    ) -> Explored:
        """One pass. It leaves waiting for the rewards to `forward`, which first sets the device to work."""
        raise NotImplementedError

    def read_alone(self, model: Captioner, batch: dict[str, Any]) -> Reading:
        """For a search that serves only this pass."""
        return model.skim(**inputs_of(batch))

    def explore_together(
        self,
        model: Captioner,
        batches: Sequence[dict[str, Any]],
        progress: float,
        seed: int,
        longest: bool = False,
    ) -> list[Explored]:
        """A step of a search takes a GPU hardly longer for more images, so one search serves all passes."""
        targets, sampling = (
            [each for batch in batches for each in batch["targets"]],
            self.settings.sampling(seed),
        )
        if longest:
            sampling = sampling.model_copy(update={"min_tokens": sampling.max_tokens})
        # A search may record a CUDA graph, beside which no metric should run.
        self._rewarding.submit(int).result()
        if len(batches) == 1:
            reading = self.read_alone(model, *(batches := [dict(batches[0])]))
        else:
            images = torch.cat([batch["images"] for batch in batches])
            prompts = {name: each.to(images.device) for name, each in self.prompts(images, targets).items()}
            reading = model.skim(images, **prompts)
        with torch.no_grad():
            written = self.draw(model, reading, [target.key for target in targets], sampling)
        rewards, explored, start = self._rewards(model, written, targets, reading.states), [], 0
        for batch in batches:
            own = slice(start, start := start + len(batch["targets"]))
            explored.append(self.learnt(model, batch, written[own], partial(_rows, rewards, own), progress))
        return explored

    def quality(self, model: Captioner, batch: dict[str, Any]) -> float:
        reading, targets = model.skim(**inputs_of(batch)), batch["targets"]
        written = search(model.stepper(reading), self.settings.greedy(), [0] * len(targets))
        return float(self._rewards(model, written, targets, reading.states).result().sum())

    def _rewards(
        self, model: Captioner, written: Written, targets: list[Target], near: Tensor
    ) -> "Future[np.ndarray]":
        """On a thread of their own. A caption that ran into the length limit pays for it."""
        pairs = [(each.tokens, target) for row, target in zip(written, targets, strict=True) for each in row]
        captions = [model.text.caption(tokens) for tokens, _ in pairs]
        cut = np.array([tokens[-1] != model.text.end for tokens, _ in pairs])
        # A new thread's device is the first GPU.
        device = torch.cuda.device_of(near)

        def computed() -> np.ndarray:
            with torch.no_grad(), device:
                rewards = self.reward(
                    captions, [each.caption for _, each in pairs], [each.id for _, each in pairs]
                )
            return (rewards - self.settings.cut_penalty * cut).reshape(len(written), -1)

        return self._rewarding.submit(computed)


def _rows(rewards: "Future[np.ndarray]", rows: slice) -> np.ndarray:
    return rewards.result()[rows]


def inputs_of(batch: dict[str, Any]) -> dict[str, Tensor]:
    """The images and their prompts."""
    return {name: each for name, each in batch.items() if name not in ("labels", "targets")}
