"""`train_mixer`: fine-tunes a captioner on a mix of cross-entropy and a reward.

The loss is (1 - alpha) * cross-entropy - alpha * advantage * log p(sample), summed over tokens and divided by
the step's gold tokens. The advantage is a sample's reward less its baseline, so the reward's weights also set
its size against cross-entropy.

Dropout is off, and a sample is scored under the `explore` settings that drew it, because the gradient is
right only under that distribution. Diverse beams are searched and not drawn, so they are scored under the
model's own.

`alpha: 0` with `reward: {image_gain: 1}` learns by cross-entropy alone, and stops early by the gain. A reward
takes its IDF weights, and the other captions of an image gain, from the training captions.
"""

from typing import TYPE_CHECKING

from raycap.captions.settings import Mixing
from raycap.engine.resources import Placement
from raycap.sizing.memory import Estimate
from raycap.sizing.sizes import Sizes
from raycap.steps.captions.rewarded_training import UNCOMPARED_START, RewardedTraining
from raycap.steps.captions.train_captioner import TrainCaptioner
from raycap.steps.core.contract import Node
from raycap.steps.core.corrections import Correction, Stored

if TYPE_CHECKING:
    from raycap.captions.protocol import Captioner
    from raycap.captions.rewarded import Reward
    from raycap.training.objective import Objective


def _drew_otherwise(stored: Stored) -> bool:
    step, explore = stored.node.step, stored.node.step.explore
    has_rules = explore.exact or explore.temperature != 1 or explore.no_repeat_ngram
    return bool(step.alpha and explore.method == "top_p" and has_rules)


def _drew_from_fewer_tokens(stored: Stored) -> bool:
    step, explore = stored.node.step, stored.node.step.explore
    rules_out = explore.top_p < 1 or explore.min_tokens
    return bool(step.alpha and explore.method == "top_p" and rules_out and not explore.exact)


class TrainMixer(RewardedTraining, Mixing):
    kind = "train_mixer"
    corrections = (
        *TrainCaptioner.corrections,
        Correction(
            "scored-as-drawn",
            "fit",
            "an earlier raycap scored the samples without their temperature and blocked n-grams",
            _drew_otherwise,
        ),
        Correction(
            "scored-in-nucleus",
            "fit",
            "an earlier raycap drew the samples with `top_p` and `min_tokens`, and scored them without",
            _drew_from_fewer_tokens,
        ),
        UNCOMPARED_START,
    )

    def objective(self, model: "Captioner", reward: "Reward") -> "Objective":
        from raycap.captions.mixer import MixerObjective

        return MixerObjective(model, self, reward, self.qformer_rate)

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        return self._exploring(node, placement, sizes, self.explore.max_tokens, 1 + self.samples, False)
