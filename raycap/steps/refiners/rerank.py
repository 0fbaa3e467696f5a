"""`rerank`: puts first the candidate caption that matches the image best."""

from functools import partial
from typing import Annotated

from raycap.engine.resources import Placement
from raycap.matching.settings import MatcherKind
from raycap.pretrained import Source
from raycap.steps.core.contract import Input, Model
from raycap.steps.core.inference import InferenceStep, worker_device
from raycap.steps.core.stage import Compute, Site, Stage


class Rerank(InferenceStep):
    kind = "rerank"
    yields = "captions"

    captions: Annotated[str, Input("captions")]
    """The step whose candidate captions are put in order."""
    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    model: Annotated[str, Model()]
    """An image-text model such as CLIP, SigLIP or MedCLIP: a hub name or a folder."""
    model_kind: MatcherKind = "auto"
    """Which loader reads the model. `auto` tells it from the model's name and files."""

    def stage(self, site: Site) -> Stage:
        inputs = [site.node.input("captions"), site.node.input("images")]
        load = partial(self._load, site.node.models["model"], site.placement)
        return Stage(inputs, load, self.batch(site.placement, 8))

    def _load(self, source: Source, placement: Placement) -> Compute:
        from raycap.matching.models import load_matcher
        from raycap.matching.rerank import reranked

        device = worker_device(placement, self.precision)
        matcher = device.serve(load_matcher(source, self.model_kind))
        return lambda ids, candidates, pixels: reranked(matcher, pixels, candidates)
