"""Embeddings from the job's own models, as both teams retrieve with: a tagger's, or InstructBLIP's."""

from functools import partial
from typing import Annotated, cast

import numpy as np

from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.steps.captions.vision_tokens import VisionTokens, has_own_shape, is_vlm
from raycap.steps.concepts.concept_training import ConceptTraining
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.inference import InferenceStep, worker_device
from raycap.steps.core.stage import Compute, Site, Stage, StagedStep


class EmbedTagger(InferenceStep):
    """A CNN tagger's pooled features."""

    kind = "embed_tagger"
    yields = "embeddings"

    model: Annotated[str, Input("tagger")]
    """The step that trained the CNN tagger."""
    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""

    def check(self, node: Node) -> None:
        if cast(ConceptTraining, node.input("model").step).rows_field != "images":
            raise InputError(f"'{self.model}' is a probe, and has no features of its own")

    def stage(self, site: Site) -> Stage:
        node, placement = site.node, site.placement
        load, facts = (
            partial(self._load, node.input("model"), placement),
            {"bf16": self.may_be_bf16(placement)},
        )
        return Stage([node.input("images")], load, self.batch(placement, 8, 512), facts, takes_tensors=True)

    def _load(self, tagger: Node, placement: Placement) -> Compute:
        device = worker_device(placement, self.precision)
        model = device.serve(cast(ConceptTraining, tagger.step).trained(tagger))
        return lambda ids, pixels: model.embedding(device.put(pixels)).float()


class EmbedTokens(StagedStep):
    """The class token of stored vision tokens, or a vlm's mean token. The tower does not run again."""

    kind = "embed_tokens"
    yields = "embeddings"
    work = "tasks"

    features: Annotated[str, Input("tokens")]
    """The step that stores the vision tokens."""

    def check(self, node: Node) -> None:
        if not cast(VisionTokens, node.input("features").step).store:
            raise InputError(f"it reads stored tokens, and '{self.features}' has `store: false`")

    def stage(self, site: Site) -> Stage:
        tokens = site.node.input("features")
        # Tokens from before this fact was recorded get the wider allowance for rounding.
        facts = {"bf16": site.facts(tokens).get("bf16", True)}
        pooled = _mean_tokens if is_vlm(tokens) else _class_tokens
        if has_own_shape(tokens):
            pooled = _mean_tokens_before_the_grid
        return Stage([tokens], lambda: pooled, facts=facts)


def _class_tokens(ids: list[str], tokens: np.ndarray) -> np.ndarray:
    return tokens[:, 0].astype(np.float32) if tokens.ndim == 3 else _mean_tokens(ids, tokens[:, :, 0])


def _mean_tokens_before_the_grid(ids: list[str], tokens: np.ndarray) -> np.ndarray:
    return _mean_tokens(ids, tokens[..., :-1, :])


def _mean_tokens(ids: list[str], tokens: np.ndarray) -> np.ndarray:
    """A study's empty slots are zeros, and do not count."""
    listed = tokens.reshape(len(tokens), -1, tokens.shape[-1])
    return listed.sum(1, np.float32) / listed.any(2).sum(1, np.float32)[:, None].clip(1)
