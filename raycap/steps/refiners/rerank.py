"""`rerank`: puts first the candidate caption that matches the image best.

For MedCLIP, name the folder of its unzipped ViT checkpoint, and give it images decoded with `shape: pad`. Its
tokenizer comes from the hub, unless that folder has Bio_ClinicalBERT's vocab.txt. MedImageInsight is
`lion-ai/MedImageInsights`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Annotated

from raycap.engine.resources import Placement
from raycap.matching.settings import MatcherKind
from raycap.models import kinds
from raycap.models.configs import config_file
from raycap.pretrained import Source
from raycap.sizing import memory
from raycap.sizing.encoders import encoder_of
from raycap.sizing.memory import Estimate
from raycap.sizing.shapes import Weights
from raycap.sizing.sizes import Sizes
from raycap.steps.core.contract import Input, Model, Node
from raycap.steps.core.inference import InferenceStep, worker_device
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.images.decode import decoder_of


class Rerank(InferenceStep):
    kind = "rerank"
    yields = "captions"

    captions: Annotated[str, Input("captions")]
    """The step whose candidate captions are put in order."""
    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    model: Annotated[str, Model(kinds.IMAGE_TEXT)]
    """An image-text model such as CLIP, SigLIP or MedCLIP: a hub name or a folder."""
    model_kind: MatcherKind = "auto"
    """Which loader reads the model. `auto` tells it from the model's name and files."""

    def stage(self, site: Site) -> Stage:
        inputs = [site.node.input("captions"), site.node.input("images")]
        load = partial(self._load, site.node.models["model"], site.placement, site.images_a_worker)
        return Stage(inputs, load, self.batch(site.placement, 8))

    def _load(self, source: Source, placement: Placement, images: int) -> Compute:
        from raycap.matching.models import load_matcher
        from raycap.matching.rerank import reranked
        from raycap.models.towers import quicken

        device = worker_device(placement, self.precision)
        matcher = device.serve(load_matcher(source, self.model_kind))
        quicken(matcher, images)
        return lambda ids, candidates, pixels: reranked(matcher, pixels, candidates)

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        weights, values, _ = encoder_of(sizes.model(node.name), decoder_of(node.input("images")).size)
        size, rows = (
            memory.value_bytes(self.precision, placement),
            min(self.batch(placement, 8).first, sizes.shard_size),
        )
        return memory.inference(Weights(weights), size * values * rows, size, placement)

    def model_kinds(self, models: Mapping[str, Source]) -> dict[str, kinds.ModelKind]:
        """MedCLIP and MedImageInsight have loaders of their own."""
        source = models.get("model")
        is_usual = source and "medimageinsight" not in source.name.lower() and config_file(source)
        return super().model_kinds(models) if is_usual and self.model_kind == "auto" else {}
