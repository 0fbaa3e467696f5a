"""What the steps share that fine-tune a captioner on a reward."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from raycap.decoding.settings import key_of
from raycap.engine.resources import Placement, Resources
from raycap.metrics.registry import needs_images
from raycap.settings import SPEED_ONLY
from raycap.sizing import memory
from raycap.sizing.memory import Estimate, Memory
from raycap.sizing.sizes import Sizes
from raycap.steps.captions.train_captioner import Example, TrainCaptioner, captioner_sizes
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.core.corrections import Correction
from raycap.steps.core.inference import worker_device
from raycap.steps.core.training import Encode, train
from raycap.steps.scoring.metric_settings import Measured, metric_models
from raycap.store.shards import RowReader, Shard
from raycap.training.settings import Training

if TYPE_CHECKING:
    from raycap.captions.protocol import Captioner
    from raycap.captions.rewarded import Reward
    from raycap.models.devices import Device
    from raycap.training.objective import Objective

UNCOMPARED_START = Correction(
    "uncompared-start",
    "fit",
    "an earlier raycap kept its best epoch without checking that it beats the model that it started from",
    lambda stored: stored.node.step.train.keep == "best",
)


class RewardedTraining(TrainCaptioner, Measured):
    reward: dict[str, float] = Field({"rouge1": 1.0}, min_length=1)
    """The weight of each metric in the reward. A metric may be your own `module:Name`."""
    reward_images: Annotated[str | None, Input("pixels")] = None
    """The step whose pixels an image-text metric sees. By default, those that the captioner sees."""
    reward_resources: Annotated[Resources | None, SPEED_ONLY] = None
    """Actors of their own for the reward's metrics. Without them, each training worker loads the metrics."""
    train: Training = Training(epochs=3, learning_rate=5e-6, clip=1.0)
    """The settings of training: epochs, batch size, learning rate and so on."""

    def objective(self, model: "Captioner", reward: "Reward") -> "Objective":
        raise NotImplementedError

    def training(self) -> Training:
        """Learning from samples is noisy enough for every epoch to be worse than the start."""
        keep = "best_or_start" if self.train.keep == "best" else self.train.keep
        return self.train.model_copy(update={"keep": keep})

    def metric_names(self) -> Sequence[str]:
        return list(self.reward)

    def helpers(self) -> Resources | None:
        return self.reward_resources

    def check(self, node: Node) -> None:
        super().check(node)
        if self.model:
            self.require_as_trained(node, node.input("model"))

    def fit_reaches(self, node: Node) -> Sequence[Node]:
        """The pixels that the reward sees."""
        seen = node.inputs.get("reward_images") or node.input("features").inputs["images"]
        return seen if needs_images(self.reward) else ()

    def fit(self, context: Context) -> Facts:
        node, data = context.node, self.examples(context)
        captions, corpus = [example.caption for example in data[0].labels.values()], context.corpus
        panel = self.panel(node, captions, self.concept_names(corpus), self.findings(corpus))
        shown = [
            shard
            for each in self.fit_reaches(node)
            for split in self.fit_splits()
            for shard in each.shards(split)
        ]
        reward: Callable[..., Reward] = partial(self._reward, panel, shown)
        with ExitStack() as stack:
            if helpers := context.placement.helpers:
                from raycap.engine.actor_pool import actor_pool

                pool = stack.enter_context(actor_pool(partial(self._on_actor, reward, helpers), helpers))
                reward = lambda device: pool  # noqa: E731
            return train(context, self, partial(self._rewarded, node, reward), data)

    def _on_actor(self, reward: Callable[["Device"], "Reward"], placement: Placement) -> "Reward":
        return reward(worker_device(placement, "fp32"))

    def _reward(self, panel: Callable[["Device"], Any], pixels: list[Shard], device: "Device") -> "Reward":
        from raycap.models.devices import Device

        # An advantage is a small difference of scores, which bf16 would round away.
        score, reader = panel(Device.choose(device.where.type == "cuda", "fp32")), RowReader(pixels)

        def reward(captions: Sequence[str], gold: Sequence[str], ids: Sequence[str]) -> Any:
            scores = score(captions, gold, reader.read(ids) if pixels else None)
            return sum(weight * scores[name] for name, weight in self.reward.items())

        return reward

    def _rewarded(
        self, node: Node, reward: Callable[["Device"], "Reward"], device: "Device"
    ) -> tuple["Objective", Encode]:
        from raycap.captions.rewarded import Target

        model = self._model(node, node.input("features"), device)

        def encode(examples: list[Example]) -> list[Target]:
            rows = model.text.targets([example.caption for example in examples], self.max_tokens)
            return [
                Target(key, key_of(key), caption, tokens, prompt)
                for (key, caption, prompt), tokens in zip(examples, rows, strict=True)
            ]

        return self.objective(model, reward(device)), encode

    def _exploring(
        self, node: Node, placement: Placement, sizes: Sizes, tokens: int, copies: int, keeps_start: bool
    ) -> Estimate:
        """The estimate, for `copies` samples of up to so many tokens for each image."""
        (model, weights, prompt), size = (
            captioner_sizes(node, self, sizes),
            memory.value_bytes(self.precision, placement),
        )
        rows = memory.rows_in_a_search(self.train, placement)
        more = Memory(
            size * weights.trained * keeps_start,
            rows * memory.writing(model.captioner.stack, prompt, tokens, copies, size),
        )
        more += Memory() if self.reward_resources else metric_models(node, placement, sizes)
        written = max(tokens, min(self.max_tokens, sizes.caption_tokens))
        return self._estimate(node, placement, sizes, written, copies, True) + memory.on_device(
            more, placement
        )
