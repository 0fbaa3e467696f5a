"""A small model that needs no torch, and reads its inputs in both of the ways that real ones do."""

from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from safetensors.numpy import load, save

from raycap.steps.core.contract import Input
from raycap.steps.core.inference import InferenceStep
from raycap.steps.core.stage import Outcome, Stage
from raycap.store.shards import RowReader

hooks = []
"""Each is called with the step's kind and the IDs of every batch, where the work runs in this process."""


def _announce(kind, ids):
    for hook in hooks:
        hook(kind, ids)


class Bands(InferenceStep):
    """Scores each concept by how a band of the image compares with the training images' mean."""

    kind = "bands"
    yields = "scores"
    learns = "concepts"

    images: Annotated[str, Input("pixels")]
    gain: float = 1
    streams: ClassVar[bool] = False

    def fit_splits(self):
        return ("train",)

    def fit(self, context):
        _announce("fit", [])
        reader = RowReader(context.node.input("images").shards("train"))
        mean = reader.read(list(reader.places)).mean(axis=0, dtype=np.float32)
        context.node.fit.write("weights.safetensors", save({"mean": mean}))
        return {"vocabulary": sorted(context.corpus.names)[:8]}

    def stage(self, site):
        node, facts = site.node, {"vocabulary": site.node.fit.facts["vocabulary"]}
        return Stage(
            [node.input("images")], partial(self._load, node.fit), self.batch(site.placement, 8), facts
        )

    def _load(self, fit):
        mean = load(fit.read("weights.safetensors"))["mean"]

        def compute(ids, pixels):
            _announce(self.kind, ids)
            return 0.5 + self.gain * (pixels - mean).reshape(len(ids), 8, -1).mean(axis=2) / 255

        return compute


class Brightness(InferenceStep):
    """Captions each image, as a step whose rows may fail. It fails on each split's fourth."""

    kind = "brightness"
    yields = "captions"

    images: Annotated[str, Input("pixels")]
    streams: ClassVar[bool] = False

    def stage(self, site):
        return Stage(
            [site.node.input("images")],
            lambda: self._attempt,
            self.batch(site.placement, 8),
            max_failures=0.5,
        )

    def _attempt(self, ids, pixels):
        _announce(self.kind, ids)
        return [
            Outcome([f"Brightness {image.sum()}."], "busy" if key.endswith("_3") else None)
            for key, image in zip(ids, pixels, strict=True)
        ]
