"""`caption`: decodes one or more captions for each image."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from raycap.captions.settings import DEFAULT_PROMPT
from raycap.decoding.settings import Decoding
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.steps.base import Facts, Input, Node
from raycap.steps.context import Context
from raycap.steps.mapping import Compute, InferenceStep, map_rows, worker_device
from raycap.steps.train_captioner import TrainCaptioner
from raycap.steps.vision_tokens import base_captioner, captioner_input


class Caption(InferenceStep, Decoding):
    kind = "caption"
    yields = "captions"

    model: Annotated[str, Input("captioner", "instructblip")]
    features: Annotated[str, Input("tokens")]
    prompt: str | None = Field(None, min_length=1)
    """By default, the prompt that the model was trained with."""

    def check(self, node: Node) -> None:
        model, tokens = node.input("model"), node.input("features")
        base = model.input("features").input("model") if model.step.yields == "captioner" else model
        if base is not tokens.input("model"):
            raise InputError(
                f"its model comes from '{base.name}', but its features from '{tokens.input('model').name}'"
            )

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        tokens = context.node.input("features")
        build = partial(self._load, context.node.input("model"), tokens, context.placement)
        return map_rows(context, splits, [captioner_input(tokens)], build, self.batch(context.placement, 64))

    def _load(self, node: Node, tokens: Node, placement: Placement) -> Compute:
        from raycap.captions.generate import write_captions

        device = worker_device(placement, self.precision)
        if isinstance(node.step, TrainCaptioner):
            model, prompt = (
                device.serve(node.step.trained(node, tokens, device)),
                self.prompt or node.step.prompt,
            )
        else:
            model, prompt = device.serve(base_captioner(tokens, device)), self.prompt or DEFAULT_PROMPT

        def compute(ids: list[str], images: np.ndarray) -> list[list[str]]:
            keys = [zlib.crc32(key.encode()) for key in ids]
            rows = write_captions(model, device.put(images), [prompt] * len(ids), self, keys)
            return [[caption.text for caption in row] for row in rows]

        return compute
