"""The `train` block of every step that trains, and the files that training leaves."""

from typing import Annotated, Literal

from pydantic import Field

from raycap.settings import SPEED_ONLY, Settings

WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
PIECES = r"checkpoint-[0-9]+-[0-9a-f]{8}-[-\w]+\.(safetensors|json)"
"""The names of the files that hold a checkpoint's state."""
HISTORY = "history.json"


class Training(Settings):
    epochs: int = Field(10, ge=1)
    """The most passes over the training images."""
    batch_size: int = Field(16, ge=1)
    """Images in one optimizer step, over all workers and accumulated passes."""
    learning_rate: float = Field(1e-4, gt=0)
    """AdamW's learning rate, at its highest."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    clip: float = Field(0.0, ge=0)
    """The largest norm of the gradient. 0 turns clipping off."""
    schedule: Literal["constant", "plateau", "cosine"] = "constant"
    """How the learning rate changes: not at all, down when validation stalls (`plateau`), or along a
    cosine."""
    warmup_steps: int = Field(0, ge=0)
    """The optimizer steps over which the learning rate rises at the start."""
    plateau_factor: float = Field(0.1, gt=0, lt=1)
    """What the `plateau` schedule multiplies the learning rate by."""
    plateau_patience: int = Field(1, ge=1)
    """The epochs with no better validation after which the `plateau` schedule lowers the rate."""
    patience: int | None = Field(3, ge=1)
    """Stop after this many epochs with no better validation. Null never stops early."""
    keep: Literal["best", "last", "best_or_start"] = "best"
    """Which epoch's weights are kept: the `best` on validation, or the `last`. `best_or_start` also validates
    the model that training starts from, and keeps that if no epoch beats it. In a step that learns from a
    reward, `best` does so too."""
    average: float = Field(0.0, ge=0, lt=1)
    """Validate and keep a moving average of the weights (EMA), with this decay for each step, such as 0.99.
    0 keeps the weights themselves."""
    stop_after: int | None = Field(None, ge=1)
    """Stop after this epoch, while the schedule still spans `epochs`. `raycap refit` sets it."""
    drops: tuple[int, ...] = ()
    """The epochs after which the rate is multiplied by `plateau_factor`. `raycap refit` sets them, in place
    of the `plateau` schedule."""
    seed: int = Field(0, ge=0)
    """Seeds new weights, the order of the images, dropout and augmentation."""
    accumulation: Annotated[int | None, SPEED_ONLY] = Field(None, ge=1)
    """The passes in which a worker takes its share of a batch. More passes need less memory. By default, as
    few as fit a GPU, and one on CPUs or with batch norm."""
    zero_stage: Annotated[Literal[1, 2, 3], SPEED_ONLY] = 2
    """What DeepSpeed spreads over the workers: 1 the optimizer's state, 2 also the gradients, 3 also the
    weights."""
    offload: Annotated[bool, SPEED_ONLY] = False
    """Keep the fp32 weights and the optimizer's state in host memory, and update them there. Under ZeRO 3,
    the model's weights also wait there until a layer needs them."""
    activation_checkpointing: Annotated[bool | None, SPEED_ONLY] = None
    """Save memory by computing activations again in the backward pass. By default, a GPU does so for as few
    layers as it must, and CPUs for none."""
    checkpoint_steps: Annotated[int, SPEED_ONLY] = Field(1000, ge=1)
    """Save a checkpoint after this many optimizer steps, as well as after each epoch."""
    restarts: Annotated[int, SPEED_ONLY] = Field(2, ge=0)
    """How often training may start again from its checkpoint after a worker crashes."""

    @property
    def last_epoch(self) -> int:
        return min(self.epochs, self.stop_after or self.epochs)

    def heeds_validation(self) -> bool:
        """Whether the weights that are kept can depend on the validation images."""
        chooses = self.keep == "best" or self.patience is not None or self.schedule == "plateau"
        return self.keep == "best_or_start" or (chooses and self.epochs > 1)
