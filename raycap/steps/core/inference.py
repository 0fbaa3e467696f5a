"""Steps that run a model: their number format, their batch size and their device."""

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from raycap.engine.resources import Placement, Resources, Work
from raycap.settings import SPEED_ONLY, Precision, ServingPrecision
from raycap.steps.core.precisions import chose
from raycap.steps.core.stage import BatchSize, StagedStep

if TYPE_CHECKING:
    from raycap.models.devices import Device

_FIRST_ON_A_GPU = 32


class InferenceStep(StagedStep):
    work: ClassVar[Work] = "inference"

    precision: Precision = "auto"
    """The model's number format. `auto` is bf16 on a GPU that has it, and fp32 elsewhere. `native` also
    takes bf16 on a CPU that has it."""
    batch_size: Annotated[int | None, SPEED_ONLY] = Field(None, ge=1)
    """How many images the model takes at once. On a GPU, the default follows from the free memory."""

    def may_be_bf16(self, placement: Placement) -> bool:
        return self.precision in ("bf16", "native") or (
            self.precision in ("auto", "fp8") and placement.gpus > 0
        )

    def batch(self, placement: Placement, on_cpu: int, on_gpu: int = 256) -> BatchSize:
        """`on_gpu` is the size from which a larger batch is hardly faster."""
        if size := self.batch_size or (not placement.gpus and on_cpu):
            return BatchSize(size, size)
        return BatchSize(min(_FIRST_ON_A_GPU, on_gpu), on_gpu)


class Int8Step(InferenceStep):
    """A step whose model also runs in 8-bit numbers."""

    precision: ServingPrecision = "auto"  # type: ignore[assignment]
    """The model's number format. `auto` is bf16 on a GPU that has it, and fp32 elsewhere. `native` also
    takes bf16 on a CPU that has it. `int8` keeps the step on CPUs, where it is faster. `fp8` is for Ada and
    Hopper GPUs and later ones, and is emulated elsewhere. Both change the results a little."""

    def needs(self) -> tuple[Work, Resources] | None:
        if self.precision != "int8":
            return super().needs()
        return self.work, self.resources.model_copy(update={"gpus": 0})


def worker_device(placement: Placement, precision: ServingPrecision) -> "Device":
    """Call it on the worker."""
    import torch

    from raycap.models.devices import Device

    torch.set_num_threads(placement.threads)
    device = Device.choose(bool(placement.gpus), precision)
    chose(device.precision)
    return device
