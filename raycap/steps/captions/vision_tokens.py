"""`vision_tokens`: InstructBLIP's frozen vision tower, run once."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, cast

from raycap.engine.resources import Placement, Resources, Work
from raycap.steps.captions.instructblip import source_of
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.core.row_mapping import Compute, InferenceStep, map_rows, worker_device

if TYPE_CHECKING:
    from raycap.captions.instructblip.captioner import Captioner
    from raycap.models.devices import Device


class VisionTokens(InferenceStep):
    kind = "vision_tokens"
    yields = "tokens"

    model: Annotated[str, Input("instructblip")]
    """The step that gives the InstructBLIP model whose vision tower runs."""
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

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        if not self.store:
            return {split: {} for split in splits}
        build = partial(self._load, context.node.input("model"), context.placement)
        return map_rows(
            context,
            splits,
            [context.node.input("images")],
            build,
            self.batch(context.placement, 4),
            {"bf16": self.may_be_bf16(context.placement)},
        )

    def _load(self, base: Node, placement: Placement) -> Compute:
        from raycap.captions.instructblip.tower import Tower

        device = worker_device(placement, self.precision)
        with source_of(base) as source:
            tower = device.serve(Tower.load(source, device.dtype, self.dtype))
        return lambda ids, pixels: device.take(tower(device.put(pixels)))


def captioner_input(tokens: Node) -> Node:
    """The node whose rows a captioner reads: the stored tokens, or else the pixels."""
    return tokens if cast(VisionTokens, tokens.step).store else tokens.input("images")


def base_captioner(tokens: Node, device: "Device", unrounded: bool = False) -> "Captioner":
    """The model that these tokens belong to, ready for the rows of `captioner_input`."""
    import torch

    from raycap.captions.instructblip.captioner import Captioner
    from raycap.captions.instructblip.tower import Tower

    step = cast(VisionTokens, tokens.step)
    with source_of(tokens.input("model")) as source:
        tower = None if step.store else Tower.load(source, device.dtype, step.dtype)
        as_stored = unrounded and device.dtype != torch.float32
        return Captioner.load(source, None if as_stored else device.dtype, tower)
