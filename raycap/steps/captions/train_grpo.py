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
    """Fine-tunes a captioner on a reward with GRPO, which compares the samples of each image."""

    kind = "train_grpo"
    corrections = (*RewardedTraining.corrections, UNCOMPARED_START)

    def objective(self, model: "Captioner", reward: "Reward") -> "Objective":
        from raycap.captions.grpo import GrpoObjective

        return GrpoObjective(model, self, reward, self.qformer_rate)

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        return self._exploring(node, placement, sizes, self.explore.max_tokens, self.samples, self.kl > 0)
