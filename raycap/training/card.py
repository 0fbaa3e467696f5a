"""The memory of a worker's GPU, and the plan with which a training starts on it."""

from dataclasses import replace

import torch
from torch import distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raycap.models.devices import Device
from raycap.training.objective import Objective
from raycap.training.passes import PASSES_IN_A_SEARCH, Plan
from raycap.training.settings import Training

_SHARE_FOR_WHOLE_WEIGHTS = 0.5


class Card:
    def __init__(self, where: torch.device, share: float = 1.0) -> None:
        self.where, self.share = where, share

    def room(self) -> float:
        """The bytes that this worker may still take."""
        (free, total), held = torch.cuda.mem_get_info(self.where), torch.cuda.memory_allocated(self.where)
        return min(free + torch.cuda.memory_reserved(self.where), self.share * total) - held

    def mark(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.where)
        self._marked = torch.cuda.memory_allocated(self.where)

    def peak(self) -> int:
        """The most bytes that were taken since the mark."""
        return torch.cuda.max_memory_allocated(self.where) - self._marked


def card_of(device: Device, share: float) -> Card | None:
    return Card(device.where, share) if device.where.type == "cuda" else None


def least_room(card: Card) -> float:
    """Over all workers, which must follow one plan."""
    distributed.all_reduce(
        room := torch.tensor(float(card.room()), device=card.where), distributed.ReduceOp.MIN
    )
    return room.item()


def depends_on_passes(objective: Objective) -> bool:
    """Batch norm does, since it sees one pass at a time, and under checkpointing each pass twice."""
    return any(isinstance(each, _BatchNorm) and each.training for each in objective.train().modules())


def first_plan(objective: Objective, settings: Training, device: Device, card: Card) -> Plan:
    plan = replace(Plan.as_set(settings), passes=settings.accumulation, searched=PASSES_IN_A_SEARCH)
    # ZeRO 3 would gather the whole model for every step's samples, and then layer by layer in every pass.
    if objective.explores and settings.zero_stage == 3 and not settings.offload:
        whole = device.dtype.itemsize * sum(each.numel() for each in objective.parameters())
        if whole <= _SHARE_FOR_WHOLE_WEIGHTS * least_room(card):
            return replace(plan, zero_stage=2)
    return plan


def recompute(objective: Objective, share: float) -> None:
    """Checkpoint this share of each stack of transformers' layers, and all layers of any other model."""
    objective.checkpoint_activations()
    for stack in (each for each in objective.modules() if isinstance(each, nn.ModuleList)):
        layers = [each for each in stack if getattr(each, "gradient_checkpointing", False)]
        for layer in layers[: int(len(layers) * (1 - share))]:
            vars(layer)["gradient_checkpointing"] = False
