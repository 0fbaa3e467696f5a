"""The `train` block of every step that trains, and the files that training leaves."""

from typing import Annotated, Literal

from pydantic import Field

from raycap.settings import SPEED_ONLY, Settings

WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
HISTORY = "history.json"


class Training(Settings):
    epochs: int = Field(10, ge=1)
    batch_size: int = Field(16, ge=1)
    """Images in one optimizer step, over all workers and accumulated passes."""
    learning_rate: float = Field(1e-4, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    clip: float = Field(0.0, ge=0)
    schedule: Literal["constant", "plateau", "cosine"] = "constant"
    warmup_steps: int = Field(0, ge=0)
    plateau_factor: float = Field(0.1, gt=0, lt=1)
    plateau_patience: int = Field(1, ge=1)
    patience: int | None = Field(3, ge=1)
    keep: Literal["best", "last"] = "best"
    seed: int = Field(0, ge=0)
    accumulation: Annotated[int, SPEED_ONLY] = Field(1, ge=1)
    zero_stage: Annotated[Literal[1, 2, 3], SPEED_ONLY] = 2
    activation_checkpointing: Annotated[bool, SPEED_ONLY] = False
    checkpoint_steps: Annotated[int, SPEED_ONLY] = Field(1000, ge=1)
    restarts: Annotated[int, SPEED_ONLY] = Field(2, ge=0)
