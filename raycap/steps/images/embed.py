"""`embed`: one vector for each image, from a frozen vision encoder."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from raycap.engine.resources import Placement
from raycap.pretrained import Source
from raycap.steps.core.contract import Compute, Context, Facts, Input, Model, Node, streamed
from raycap.steps.core.row_mapping import Int8Step, map_rows, worker_device


class Embed(Int8Step):
    kind = "embed"
    yields = "embeddings"

    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    model: Annotated[str, Model()]
    """A timm, transformers or open_clip vision encoder: a hub name or a folder."""
    pooling: Literal["model", "mean", "both"] = "model"
    """`model` takes the encoder's own pooled vector, `mean` the mean of its tokens, and `both` the two side
    by side, each of length 1."""
    across_views: Literal["mean", "max"] = "mean"
    """How the vectors of a study's images become one: their mean, or the largest value in each place."""

    def shares(self, node: Node) -> tuple[str, Node]:
        return self.kind, node.input("images")

    @streamed
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        build = partial(self._load, context.node.models["model"], context.placement)
        facts = {"bf16": self.may_be_bf16(context.placement)}
        batch = self.batch(context.placement, 8)
        return map_rows(context, splits, [context.node.input("images")], build, batch, facts)

    def _load(self, source: Source, placement: Placement) -> Compute:
        from raycap.models.packed_linear import with_packed_weights
        from raycap.models.views import pooled
        from raycap.retrieval.encoders import load_encoder

        device = worker_device(placement, self.precision)
        encoder = with_packed_weights(device.serve(load_encoder(source, self.pooling)))
        return lambda ids, pixels: device.take(pooled(encoder, device.put(pixels), self.across_views).float())
