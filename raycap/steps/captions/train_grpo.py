"""`train_grpo`: fine-tunes a captioner on a reward, by comparing the samples of each image."""

from typing import TYPE_CHECKING

from raycap.captions.settings import Grouping
from raycap.engine.resources import Placement
from raycap.sizing.memory import Estimate
from raycap.sizing.sizes import Sizes
from raycap.steps.captions.rewarded_training import UNCOMPARED_START, RewardedTraining
from raycap.steps.core.contract import Node

if TYPE_CHECKING:
    from raycap.captions.protocol import Captioner
    from raycap.captions.rewarded import Reward
    from raycap.training.objective import Objective


class TrainGrpo(RewardedTraining, Grouping):
    """Fine-tunes a captioner on a reward with GRPO, which compares the samples of each image.

    A sample's advantage is its reward less its group's mean, divided by the group's standard deviation. Each
    token's loss is -min(r * advantage, clip(r) * advantage) + kl * r * (exp(d) - d - 1). Here r is the
    token's probability now over its probability when it was drawn, and d is its log-probability under the
    starting model less that under the present one. This equals TRL's `loss_type="grpo"`.

    `train.batch_size` counts images, and not samples. Clipping matters only from the second of the `updates`.
    With `recipe: full`, each worker keeps a whole copy of the starting layers, which ZeRO does not shard.

    Sampling needs the whole model on each GPU. So under ZeRO 3 without `offload`, a model that takes at most
    half of the free memory stays whole, and a larger one is gathered once in each step.
    """

    kind = "train_grpo"
    corrections = (*RewardedTraining.corrections, UNCOMPARED_START)

    def objective(self, model: "Captioner", reward: "Reward") -> "Objective":
        from raycap.captions.grpo import GrpoObjective

        return GrpoObjective(model, self, reward, self.qformer_rate)

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        return self._exploring(node, placement, sizes, self.explore.max_tokens, self.samples, self.kl > 0)
