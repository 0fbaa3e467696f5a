"""Mixer: cross-entropy mixed with self-critical sequence training (Rennie et al., 2017)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.captions.protocol import IGNORED, Captioner, Reading
from raycap.captions.rewarded import RewardedObjective, Rewards, Written, inputs_of
from raycap.captions.settings import Mixing
from raycap.decoding.sampling import roll_out
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.models.padding import pad
from raycap.training.objective import Explored


class MixerObjective(RewardedObjective):
    """(1 - alpha) * cross-entropy - alpha * advantage * log p(sample), over the step's gold tokens."""

    settings: Mixing

    def read_alone(self, model: Captioner, batch: dict[str, Any]) -> Reading:
        """One encoder pass serves decoding and learning, unless its weights or activations are not kept."""
        if model is not self.model or model.checkpoints:
            return super().read_alone(model, batch)
        with torch.enable_grad():
            batch["reading"] = model.read(**inputs_of(batch))
        return batch["reading"]

    def draw(self, model: Captioner, reading: Reading, keys: list[int], sampling: Decoding) -> Written:
        """Each image's samples, and then its greedy caption if that is the baseline."""
        greedy = self.settings.baseline == "greedy"
        if sampling.sample:
            return roll_out(model.stepper(reading), sampling, keys, with_greedy=greedy)
        rows = search(model.stepper(reading), sampling, keys)
        if not greedy:
            return rows
        # The first group repeats the greedy caption, which would have no advantage, so there is one to spare.
        return [
            [*sorted(row, key=lambda each: each.tokens == own.tokens)[: self.settings.samples], own]
            for row, (own,) in zip(
                rows, search(model.stepper(reading), self.settings.greedy(), keys), strict=True
            )
        ]

    def learnt(
        self, model: Captioner, batch: dict[str, Any], written: Written, rewards: Rewards, progress: float
    ) -> Explored:
        settings, targets = self.settings, batch["targets"]
        alpha, count = settings.alpha * (progress if settings.rising else 1), settings.samples
        samples = [[each.tokens for each in row[:count]] for row in written]
        # At alpha 1 the gold captions have no weight, and are not run.
        gold = int(alpha < 1)

        def advantages() -> np.ndarray:
            own = rewards()[:, :count]
            others = (own.sum(1, keepdims=True) - own) / max(count - 1, 1)
            return own - (rewards()[:, count:] if settings.baseline == "greedy" else others)

        def weights() -> Tensor:
            each = np.hstack([np.full((len(targets), gold), 1 - alpha), alpha * advantages() / count])
            return torch.tensor(each, dtype=torch.float32, device=batch["images"].device).flatten()

        def figures() -> dict[str, float]:
            return {
                "reward": rewards()[:, :count].mean(1).sum(),
                "advantage": advantages().mean(1).sum(),
                "length": sum(len(tokens) for row in samples for tokens in row) / count,
                "alpha": alpha * len(targets),
            }

        rows = [[target.tokens] * gold + row for target, row in zip(targets, samples, strict=True)]
        labels = pad([tokens for row in rows for tokens in row], IGNORED)[0]
        return Explored(
            inputs_of(batch) | {"labels": labels, "weights": weights, "has_gold": bool(gold)}, figures
        )

    def forward(  # type: ignore[override]
        self,
        labels: Tensor,
        weights: Callable[[], Tensor],
        has_gold: bool,
        reading: Reading | None = None,
        **inputs: Tensor,
    ) -> Tensor:
        model, drawn_by = self.model, self.settings.scored_as()
        logits = model.logits(model.read(**inputs) if reading is None else reading, labels)
        if drawn_by is None or not has_gold:
            return (model.losses_of(logits, labels, drawn_by).sum(1) * weights()).sum()
        # The gold captions were not drawn, so they are scored under the model's own distribution.
        is_gold = torch.arange(len(labels), device=labels.device) % (self.settings.samples + 1) == 0
        of_gold = is_gold[:, None].expand_as(labels)[labels != IGNORED]
        gold = model.losses_of(logits[of_gold], labels[is_gold]).sum(1)
        drawn = model.losses_of(logits[~of_gold], labels[~is_gold], drawn_by).sum(1)
        each = weights()
        return gold @ each[is_gold] + drawn @ each[~is_gold]
