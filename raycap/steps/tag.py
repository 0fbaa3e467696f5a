"""`tag`: each concept's probability for each image."""

import shutil
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal, cast

from raycap.engine.resources import Placement
from raycap.settings import SPEED_ONLY
from raycap.steps.base import Facts, Input, Node
from raycap.steps.context import Context
from raycap.steps.mapping import Compute, InferenceStep, map_rows, worker_device
from raycap.steps.train_tagger import TrainTagger

# Images for each actor from which compiling, which takes about a minute, saves more than it costs.
COMPILE_FROM_CPU = 15_000
COMPILE_FROM_GPU = 500_000


class Tag(InferenceStep):
    kind = "tag"
    yields = "scores"

    model: Annotated[str, Input("tagger")]
    images: Annotated[str, Input("pixels")]
    compile: Annotated[bool | Literal["auto"], SPEED_ONLY] = "auto"

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        tagger, placement = context.node.input("model"), context.placement
        batch = min(self.batch(placement, 8), context.shard_size)
        images = sum(len(context.corpus.splits[split].ids) for split in splits)
        build = partial(self._load, tagger, placement, batch, images // placement.workers)
        facts = {"vocabulary": tagger.fit.facts["vocabulary"]}
        return map_rows(context, splits, [context.node.input("images")], build, batch, facts)

    def compiles(self, placement: Placement, images: int) -> bool:
        if self.compile != "auto":
            return self.compile
        repays = images >= (COMPILE_FROM_GPU if placement.gpus else COMPILE_FROM_CPU)
        return repays and shutil.which("g++") is not None

    def _load(self, tagger: Node, placement: Placement, batch: int, images: int) -> Compute:
        from raycap.concepts.cnn import CnnScorer

        device, model = (
            worker_device(placement, self.precision),
            cast(TrainTagger, tagger.step).trained(tagger),
        )
        scorer = CnnScorer(model, device, batch if self.compiles(placement, images) else None)
        return lambda ids, pixels: scorer(pixels)
