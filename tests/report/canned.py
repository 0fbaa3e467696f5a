"""The base of steps that stand in for a model."""

from typing import Annotated

from raycap.steps.core.contract import Input, Step
from raycap.store.shards import Rows


class Canned(Step):
    """Writes a fixed row for each readable image, in the place of a model."""

    images: Annotated[str, Input("pixels")]

    def apply(self, context, splits):
        for split in splits:
            for shard, pixels in zip(
                context.node.shards(split), context.node.input("images").shards(split), strict=True
            ):
                ids = pixels.read().ids
                shard.write(Rows(ids, [self.row(key) for key in ids]))
        return {split: self.facts(context, split) for split in splits}

    def facts(self, context, split):
        return {}
