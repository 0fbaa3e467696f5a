"""Mixer: cross-entropy mixed with self-critical sequence training (Rennie et al., 2017)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.captions.protocol import IGNORED, Captioner, Reading
from raycap.captions.rewarded import RewardedObjective, Written, inputs_of, searched
from raycap.captions.settings import Mixing
from raycap.decoding.sampling import roll_out
from raycap.models.padding import pad


class MixerObjective(RewardedObjective):
    """(1 - alpha) * cross-entropy - alpha * advantage * log p(sample), over the step's gold tokens."""

    settings: Mixing

    def explore(
        self, model: Captioner, batch: dict[str, Any], progress: float, seed: int
    ) -> tuple[dict[str, Any], dict[str, float]]:
        settings, targets = self.settings, batch["targets"]
        alpha, count = settings.alpha * (progress if settings.rising else 1), settings.samples
        inputs: dict[str, Any] = inputs_of(batch)
        # One encoder pass serves decoding and learning, unless its weights or activations are not kept.
        if model is self.model and not model.checkpoints:
            with torch.enable_grad():
                inputs["reading"] = reading = model.read(**inputs)
        else:
            reading = model.skim(**inputs)
        with torch.no_grad():
            written = self._write(model, reading, [target.key for target in targets], seed)
        rewards = self.rewards(model, written, targets)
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
            "has_gold": bool(gold),
        }
        figures = {
            "reward": own.mean(1).sum(),
            "advantage": advantages.mean(1).sum(),
            "length": sum(len(tokens) for row in written for tokens in row[:count]) / count,
            "alpha": alpha * len(targets),
        }
        return inputs | learnt, figures

    def forward(  # type: ignore[override]
        self,
        labels: Tensor,
        weights: Tensor,
        has_gold: bool,
        reading: Reading | None = None,
        **inputs: Tensor,
    ) -> Tensor:
        model, drawn_by = self.model, self.settings.scored_as()
        logits = model.logits(model.read(**inputs) if reading is None else reading, labels)
        if drawn_by is None or not has_gold:
            return (model.losses_of(logits, labels, drawn_by).sum(1) * weights).sum()
        # The gold captions were not drawn, so they are scored under the model's own distribution.
        is_gold = torch.arange(len(labels), device=labels.device) % (self.settings.samples + 1) == 0
        of_gold = is_gold[:, None].expand_as(labels)[labels != IGNORED]
        gold = model.losses_of(logits[of_gold], labels[is_gold]).sum(1)
        drawn = model.losses_of(logits[~of_gold], labels[~is_gold], drawn_by).sum(1)
        return gold @ weights[is_gold] + drawn @ weights[~is_gold]

    def _write(self, model: Captioner, reading: Reading, keys: list[int], seed: int) -> Written:
        """Each image's samples, and then its greedy caption if that is the baseline."""
        sampling, greedy = self.settings.sampling(seed), self.settings.baseline == "greedy"
        if sampling.sample:
            found = roll_out(model.stepper(reading), sampling, keys, with_greedy=greedy)
            return [[each.tokens for each in row] for row in found]
        rows = searched(model, reading, sampling, keys)
        plain = searched(model, reading, self.settings.greedy(), keys) if greedy else [[] for _ in rows]
        count = self.settings.samples
        # The first group repeats the greedy caption, which would have no advantage, so there is one to spare.
        return [
            sorted(row, key=lambda tokens: tokens in own)[:count] + own
            for row, own in zip(rows, plain, strict=True)
        ]
