"""`rewrite`: applies a fuser or an aligner to drafts, which need not be those that it was trained on.

If the model writes nothing for an image, the first draft is kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, cast

from pydantic import Field

from raycap.chat.messages import EMPTY
from raycap.decoding.settings import key_of
from raycap.engine.kept_models import kept
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.sizing import memory
from raycap.sizing.encoders import writer_of
from raycap.sizing.memory import Estimate
from raycap.sizing.sizes import Sizes
from raycap.steps.captions.guided_decoding import Guided
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.inference import Int8Step, worker_device
from raycap.steps.core.stage import Compute, Outcome, Site, Stage
from raycap.steps.refiners.train_rewriter import TrainRewriter, has_text


class Rewrite(Int8Step, Guided):
    kind = "rewrite"
    yields = "captions"

    model: Annotated[str, Input("rewriter")]
    """The step that trained the fuser or the aligner."""
    drafts: Annotated[str | list[str], Input("captions")] = Field(min_length=1)
    """The step or steps whose captions are rewritten: as many as the model learnt from."""

    def check(self, node: Node) -> None:
        super().check(node)
        model = node.input("model")
        learnt, given = len(model.inputs["drafts"]), len(node.inputs["drafts"])
        if learnt != given:
            raise InputError(f"'{model.name}' reads the drafts of {learnt} step(s), not {given}")

    @property
    def streams(self) -> bool:
        return False  # Rows that failed are made again by the next run, and none may be built on them yet.

    def stage(self, site: Site) -> Stage:
        inputs = [*site.node.inputs["drafts"], *self.guidance_inputs(site.node)]
        load = partial(self._load, site.node, site.placement)
        # Only a poor model writes nothing, and a sweep must be able to score that one too.
        return Stage(inputs, load, self.batch(site.placement, 32), max_failures=1)

    def _load(self, node: Node, placement: Placement) -> Compute:
        device, model = worker_device(placement, self.precision), node.input("model")
        step, count = cast(TrainRewriter, model.step), len(node.inputs["drafts"])
        rewriter = kept(("rewriter", model.fit.address, device), partial(step.trained, model, device))
        guide = self.guide(node, rewriter.tokenizer)

        def attempt(ids: list[str], *values: list[list[str]]) -> list[Outcome]:
            drafts = list(zip(*values[:count], strict=True))
            inputs = rewriter.inputs(rewriter.tokens([step.prompt_for(row) for row in drafts]))
            inputs = {name: each.to(device.where) for name, each in inputs.items()}
            keys = [key_of(key) for key in ids]
            written = rewriter.write(rewriter.model, inputs, self, keys, guide(*values[count:]))
            return list(map(_outcome, drafts, written))

        return attempt

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        trainer, size = node.input("model"), memory.value_bytes(self.precision, placement)
        model, prompt = (
            writer_of(sizes.model(trainer.name)),
            cast(TrainRewriter, trainer.step).draft_tokens(trainer, sizes),
        )
        row = memory.writing(model.stack, prompt, self.max_tokens, self.sequences, size)
        rows = min(self.batch(placement, 32).first, sizes.shard_size)
        return memory.inference(replace(model.weights, trained=0), rows * row, size, placement)


def _outcome(drafts: Sequence[list[str]], written: list[str]) -> Outcome:
    if not has_text(drafts):
        return Outcome([], tried=False)
    if captions := [caption for caption in written if caption]:
        return Outcome(captions)
    return Outcome(next(row for row in drafts if has_text([row])), EMPTY.reason)
