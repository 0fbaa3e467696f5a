"""`embed`: one vector for each image, from a frozen vision encoder.

An open_clip encoder needs the extra `open-clip`. Without a network, BiomedCLIP also needs its text tower's
config.json in the Hugging Face cache.
"""

from functools import partial
from typing import Annotated, Literal

from raycap.engine.resources import Placement
from raycap.models import kinds
from raycap.pretrained import Source
from raycap.sizing import memory
from raycap.sizing.encoders import encoder_of
from raycap.sizing.memory import Estimate
from raycap.sizing.shapes import Weights
from raycap.sizing.sizes import Sizes
from raycap.steps.core.contract import Input, Model, Node
from raycap.steps.core.inference import Int8Step, worker_device
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.images.decode import decoder_of


class Embed(Int8Step):
    kind = "embed"
    yields = "embeddings"
    shares = "images"

    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    model: Annotated[str, Model(kinds.ENCODER)]
    """A timm, transformers or open_clip vision encoder: a hub name or a folder."""
    pooling: Literal["model", "mean", "both"] = "model"
    """`model` takes the encoder's own pooled vector, `mean` the mean of its tokens, and `both` the two side
    by side, each of length 1."""
    across_views: Literal["mean", "max"] = "mean"
    """How the vectors of a study's images become one: their mean, or the largest value in each place."""

    def stage(self, site: Site) -> Stage:
        node, placement = site.node, site.placement
        load, facts = (
            partial(self._load, node.models["model"], placement, site.images_a_worker),
            {"bf16": self.may_be_bf16(placement)},
        )
        return Stage([node.input("images")], load, self.batch(placement, 8), facts, takes_tensors=True)

    def _load(self, source: Source, placement: Placement, images: int) -> Compute:
        from raycap.models.packed_linear import with_packed_weights
        from raycap.models.towers import quicken
        from raycap.models.views import pooled
        from raycap.retrieval.encoders import load_encoder

        device = worker_device(placement, self.precision)
        model = device.serve(load_encoder(source, self.pooling))
        quicken(model, images)
        encoder = with_packed_weights(model)
        return lambda ids, pixels: pooled(encoder, device.put(pixels), self.across_views).float()

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        weights, values, width = encoder_of(sizes.model(node.name), decoder_of(node.input("images")).size)
        size, rows = (
            memory.value_bytes(self.precision, placement),
            min(self.batch(placement, 8).first, sizes.shard_size),
        )
        return memory.inference(Weights(weights), size * values * rows, size, placement) + Estimate(
            disk=4 * width * sizes.images[node.name]
        )
