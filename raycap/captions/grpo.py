"""Group relative policy optimisation (Shao et al., 2024)."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from raycap.captions.protocol import IGNORED, Captioner, Reading
from raycap.captions.rewarded import Reward, RewardedObjective, Rewards, Written, inputs_of
from raycap.captions.settings import Grouping
from raycap.decoding.sampling import roll_out
from raycap.decoding.settings import Decoding
from raycap.models.padding import pad
from raycap.training.objective import Explored

# Keeps the advantages of a group whose rewards hardly differ from growing without bound.
_LEAST_SPREAD = 1e-4


@dataclass
class Groups:
    """The samples of some images. A row is a sample, and a column is a token."""

    labels: Tensor
    rewards: Rewards
    starting: Tensor | None
    """The log-probabilities under the model that training started from."""
    drawn: Tensor | None = None
    """Those under the model that drew them. The first update notes them, which saves a pass."""

    @cached_property
    def advantages(self) -> Tensor:
        rewards = self.rewards()
        spread = rewards.std(1, ddof=1, keepdims=True) + _LEAST_SPREAD
        advantages = (rewards - rewards.mean(1, keepdims=True)) / spread
        return torch.tensor(advantages, dtype=torch.float32, device=self.labels.device).view(-1, 1)


class GrpoObjective(RewardedObjective):
    """Each token's clipped objective and KL term, averaged over its sample, and then over the samples.

    The starting model is this one with the first values of the weights that are trained. Under LoRA those are
    the adapters, so no second model is held.
    """

    settings: Grouping

    def __init__(
        self, model: Captioner, settings: Grouping, reward: Reward, qformer_rate: float = 1.0
    ) -> None:
        super().__init__(model, settings, reward, qformer_rate)
        self.updates, self.drawn_by = settings.updates, settings.sampling(0)
        self.first_values = {
            name: each.detach().clone()
            for name, each in model.named_parameters()
            if each.requires_grad and settings.kl
        }

    def weight(self, target: Any) -> int:
        return 1

    def draw(self, model: Captioner, reading: Reading, keys: list[int], sampling: Decoding) -> Written:
        return roll_out(model.stepper(reading), sampling, keys)

    def learnt(
        self, model: Captioner, batch: dict[str, Any], written: Written, rewards: Rewards, progress: float
    ) -> Explored:
        inputs, samples = inputs_of(batch), [each for row in written for each in row]
        groups, count = (
            self.groups(model, inputs, [each.tokens for each in samples], rewards),
            self.settings.samples,
        )

        @cache
        def figures() -> dict[str, float]:
            found = {
                "reward": rewards().mean(1).sum(),
                "spread": rewards().std(1, ddof=1).sum(),
                "length": sum(len(each.tokens) for each in samples) / count,
            }
            if groups.starting is not None:
                starting = (groups.starting.sum(1) / (groups.labels != IGNORED).sum(1)).sum().item()
                found["kl"] = (sum(each.score for each in samples) - starting) / count
            return found

        return Explored(inputs | {"groups": groups}, figures)

    def groups(
        self, model: Captioner, inputs: dict[str, Tensor], samples: list[list[int]], rewards: Rewards
    ) -> Groups:
        where, starting = inputs["images"].device, None
        labels = pad(samples, IGNORED)[0].to(where)
        if self.first_values:
            self.first_values = {
                name: each.to(model.get_parameter(name)) for name, each in self.first_values.items()
            }
            given = inputs | {"labels": labels, "drawn_by": self.drawn_by}
            starting = -functional_call(model, self.first_values, kwargs=given)
        return Groups(labels, rewards, starting)

    def forward(self, groups: Groups, **inputs: Tensor) -> Tensor:  # type: ignore[override]
        settings, real = self.settings, groups.labels != IGNORED
        now = -self.model(labels=groups.labels, drawn_by=self.drawn_by, **inputs)
        if groups.drawn is None:
            groups.drawn = now.detach()
        ratio = (now - groups.drawn).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        losses = -torch.minimum(ratio * groups.advantages, clipped * groups.advantages)
        if groups.starting is not None:
            # The ratio makes this an estimate under the present model, in its gradient too.
            gap = groups.starting - now
            losses = losses + settings.kl * ratio * (gap.exp() - gap - 1)
        return ((losses * real).sum(1) / real.sum(1)).sum() / settings.samples
