"""`vision_tokens`: a captioner's frozen vision tower, run once."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, cast

import numpy as np

from raycap.engine.resources import Placement, Resources, Work
from raycap.sizing import memory
from raycap.sizing.memory import Estimate, Memory
from raycap.sizing.shapes import Weights
from raycap.sizing.sizes import Sizes
from raycap.steps.captions.instructblip import captioning_sizes, source_of
from raycap.steps.captions.vlm import Vlm
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.corrections import Correction, Stored
from raycap.steps.core.inference import Int8Step, worker_device
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.core.stored_runs import placed_on, published_config
from raycap.steps.images.decode import decoder_of, views_of

if TYPE_CHECKING:
    import torch

    from raycap.captions.protocol import Captioner
    from raycap.models.devices import Device


def _was_bicubic(stored: Stored) -> bool:
    config = published_config(stored.node.input("model").models.get("model"))
    return "GPU" in placed_on(stored) and config.get("model_type") in ("idefics3", "smolvlm")


class VisionTokens(Int8Step):
    kind = "vision_tokens"
    yields = "tokens"
    corrections = (
        Correction(
            "bicubic-on-gpus",
            "rows",
            "an earlier raycap resized its images with another filter on a GPU than the model expects",
            _was_bicubic,
        ),
    )

    model: Annotated[str, Input("instructblip", "vlm")]
    """The step that gives the model whose vision tower runs."""
    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    dtype: Literal["float16", "float32"] = "float16"
    """The number format in which the tokens are stored."""
    store: bool = True
    """If false, no tokens are stored, and the steps that follow run the tower themselves."""

    def needs(self) -> tuple[Work, Resources] | None:
        return super().needs() if self.store else None

    def may_import_torch(self) -> bool:
        return False

    @property
    def stands_aside(self) -> bool:
        return not self.store

    def stage(self, site: Site) -> Stage:
        node, placement = site.node, site.placement
        load, facts = (
            partial(self._load, node.input("model"), placement, site.images_a_worker),
            {"bf16": self.may_be_bf16(placement)},
        )
        return Stage([node.input("images")], load, self.batch(placement, 4, 128), facts, takes_tensors=True)

    def tower(self, base: Node, dtype: "torch.dtype", images: int = 0) -> "torch.nn.Module":
        """`images` is how many it will be given, if that is known."""
        from raycap.captions.instructblip.tower import Tower
        from raycap.captions.vlm.tower import Tower as VlmTower
        from raycap.models.towers import quicken

        with source_of(base) as source:
            if isinstance(base.step, Vlm):
                tower: torch.nn.Module = VlmTower.load(source, base.step, self.dtype)
            else:
                tower = Tower.load(source, dtype, self.dtype)
        quicken(tower, images)
        return tower

    def _load(self, base: Node, placement: Placement, images: int) -> Compute:
        from raycap.models.packed_linear import with_packed_weights

        device = worker_device(placement, self.precision)
        tower = with_packed_weights(device.serve(self.tower(base, device.dtype, images)))
        return lambda ids, pixels: tower(device.put(pixels))

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate | None:
        if not self.store:
            return None
        model, size = (
            captioning_sizes(node, sizes),
            memory.value_bytes(self.precision, placement),
        )
        row = model.stored * np.dtype(self.dtype).itemsize * views_of(node, sizes)
        working = (
            size
            * min(self.batch(placement, 4).first, sizes.shard_size)
            * views_of(node, sizes)
            * model.tiles
            * model.tower.passing(model.positions)
        )
        shards = Estimate(Memory(guessed=3 * sizes.shard_size * row), disk=sizes.images[node.name] * row)
        return memory.inference(Weights(model.tower_weights), working, size, placement) + shards


def is_vlm(tokens: Node) -> bool:
    """Whether these tokens are of a `vlm`, and not of InstructBLIP."""
    return any(isinstance(base.step, Vlm) for base in tokens.inputs.get("model", ()))


def has_own_shape(tokens: Node) -> bool:
    return any(isinstance(base.step, Vlm) and base.step.own_shape for base in tokens.inputs.get("model", ()))


def captioner_input(tokens: Node) -> Node:
    """The node whose rows a captioner reads: the stored tokens, or else the pixels."""
    return tokens if cast(VisionTokens, tokens.step).store else tokens.input("images")


def base_captioner(tokens: Node, device: "Device", unrounded: bool = False) -> "Captioner":
    """The model that these tokens belong to, ready for the rows of `captioner_input`."""
    import torch

    from raycap.captions.captioner import Captioner as InstructBlipCaptioner
    from raycap.captions.vlm.families import load_captioner

    step, base = cast(VisionTokens, tokens.step), tokens.input("model")
    tower = None if step.store else step.tower(base, device.dtype)
    dtype = None if unrounded and device.dtype != torch.float32 else device.dtype
    with source_of(base) as source:
        if isinstance(base.step, Vlm):
            return load_captioner(source, base.step, decoder_of(tokens.input("images")).size, dtype, tower)
        return InstructBlipCaptioner.load(source, dtype, tower)
