"""`train_mixer`: fine-tunes a captioner on a mix of cross-entropy and a reward."""

from typing import TYPE_CHECKING

from raycap.captions.settings import Mixing
from raycap.engine.resources import Placement
from raycap.sizing.memory import Estimate
from raycap.sizing.sizes import Sizes
from raycap.steps.captions.rewarded_training import RewardedTraining
from raycap.steps.core.contract import Node
from raycap.steps.core.corrections import Correction, Stored

if TYPE_CHECKING:
    from raycap.captions.protocol import Captioner
    from raycap.captions.rewarded import Reward
    from raycap.training.objective import Objective


def _drew_otherwise(stored: Stored) -> bool:
    step = stored.node.step
    return bool(step.alpha and step.scored_as() is not None)


class TrainMixer(RewardedTraining, Mixing):
    kind = "train_mixer"
    corrections = (
        *RewardedTraining.corrections,
        Correction(
            "scored-as-drawn",
            "fit",
            "an earlier raycap scored the samples without their temperature and blocked n-grams",
            _drew_otherwise,
        ),
    )

    def objective(self, model: "Captioner", reward: "Reward") -> "Objective":
        from raycap.captions.mixer import MixerObjective

        return MixerObjective(model, self, reward, self.qformer_rate)

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        return self._exploring(node, placement, sizes, self.explore.max_tokens, 1 + self.samples, False)
