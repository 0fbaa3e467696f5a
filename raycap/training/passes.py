"""How a worker divides its share of a step, and what it gives up when its GPU runs out of memory."""

from dataclasses import dataclass, replace
from typing import Literal

from raycap.errors import RaycapError
from raycap.training.settings import Training

Doing = Literal["placing", "drawing", "learning"]

# The rest is for the backward pass's own tensors, and for the holes between tensors of changing sizes.
_SHARE_OF_ROOM = 0.75
_RECOMPUTED = (0.25, 0.5, 1.0)
PASSES_IN_A_SEARCH = 8
"""A token's keys and values take an eighth or less of what learning from it keeps."""


@dataclass(frozen=True)
class Plan:
    passes: int | None
    """None until a pass has been measured."""
    recomputed: float
    """The share of the layers whose activations are computed again in the backward pass."""
    zero_stage: int
    searched: int = 1
    """How many passes' samples one search draws."""
    records: bool = True
    """Whether a pass may be recorded as a CUDA graph."""
    fuses: bool = True
    """Whether the layers may be compiled."""

    @classmethod
    def as_set(cls, settings: Training) -> "Plan":
        return cls(
            settings.accumulation or 1, float(bool(settings.activation_checkpointing)), settings.zero_stage
        )

    def smaller(self, settings: Training, workers: int, doing: Doing) -> "Plan | None":
        """The next to try, after running out of memory. What the user has set stays as it is."""
        passes, share = self.passes or 1, -(-settings.batch_size // workers)
        if doing == "drawing" and (searched := min(self.searched, passes)) > 1:
            return replace(self, searched=searched // 2)
        if self.zero_stage != settings.zero_stage:
            return replace(self, zero_stage=settings.zero_stage, passes=settings.accumulation)
        if doing != "placing" and settings.accumulation is None and self.passes and passes < share:
            searched = 1 if doing == "drawing" else self.searched
            return replace(self, passes=min(2 * passes, share), searched=searched)
        more = [each for each in _RECOMPUTED if each > self.recomputed]
        if doing == "learning" and settings.activation_checkpointing is None and more:
            return replace(self, recomputed=more[0])
        return None

    def described(self, settings: Training, workers: int) -> str:
        if self.passes is None:
            said = "passes that fit"
        else:
            rows = -(-settings.batch_size // (workers * self.passes))
            said = f"{self.passes} pass{'es' * (self.passes > 1)} of {rows} image{'s' * (rows > 1)} a step"
        said += f", with {self.recomputed:.0%} of the layers checkpointed" * bool(self.recomputed)
        return said + ", and the weights unsharded, since they fit" * (self.zero_stage != settings.zero_stage)


class StartAgain(RaycapError):
    """The workers cannot go on as they are, and can from their checkpoint with another plan."""

    def __init__(self, why: str, plan: Plan) -> None:
        super().__init__(why, plan)
        self.why, self.plan = why, plan

    def __str__(self) -> str:
        return f"Training stopped: {self.why}."


def passes_that_fit(settings: Training, workers: int, row: float, room: float) -> int:
    """`row` is the bytes that one image takes in a pass, and `room` those that are free for them."""
    rows = max(1, int(_SHARE_OF_ROOM * room / max(row, 1)))
    return -(-settings.batch_size // (workers * rows))
