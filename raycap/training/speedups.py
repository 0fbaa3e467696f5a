"""Times a training's first steps, and takes up the fast paths that the steps still to come would repay.

All workers take the same paths. ZeRO 2 adds up their gradients in the order in which each makes them, and a
fast path has another order, so a worker that went its own way would add one weight's gradient to another's.

Neither fused layers nor the CUDA graph are used under ZeRO 3 or with activation checkpointing, and 4-bit
layers are not fused. Graphs serve timm's taggers, and InstructBLIP with T5 on stored vision tokens. A tagger
with batch norm is recorded only on one GPU.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import distributed

from raycap.decoding import cuda_graphs
from raycap.models import fusing
from raycap.training.card import Card, depends_on_passes
from raycap.training.objective import Objective
from raycap.training.passes import Plan, StartAgain
from raycap.training.recorded import RecordedPass
from raycap.training.zero import Sharded

_TIMED_STEPS = 2
# Recording and checking take as long as about five plain steps.
_FEWEST_TO_RECORD = 20
# The graphs share one pool of memory. A warm-up, or a batch that no graph serves, needs as much beside it.
_PEAKS_TO_RECORD = 2.5
# For each trained weight: the lone update's two fp32 gradients, and all the copies that its check makes.
_LONE_BYTES, _TRIAL_BYTES = 8, 48


class Speedups:
    def __init__(self, objective: Objective, card: Card, plan: Plan) -> None:
        self.objective, self.card, self.plan, self.steps = objective, card, plan, 0
        self.is_fused, self.fallbacks = False, fusing.Fused.fallbacks

    def are_due(self) -> bool:
        """Call it after each step. The first warms up."""
        self.steps += 1
        if self.steps == 1:
            self.card.mark()
            self.started = time.perf_counter()
        # ZeRO 3's hooks can be neither compiled nor recorded, and fused layers would not be checkpointed.
        return self.steps == 1 + _TIMED_STEPS and self.plan.zero_stage < 3 and not self.plan.recomputed

    def update_alone(self, sharded: Sharded) -> None:
        count = sum(each.numel() for each in sharded.trainable.values())
        if self.card.room() >= max(self.card.peak() + _LONE_BYTES * count, _TRIAL_BYTES * count):
            sharded.update_alone()

    def fuse(self, steps_left: int) -> None:
        seconds = (time.perf_counter() - self.started) / _TIMED_STEPS
        may_fuse = self.plan.fuses and fusing.may_fuse(self.card.where)
        self.is_fused = self._on_all(may_fuse and fusing.repays("training", seconds * steps_left))
        if self.is_fused:
            self.objective.fuse()

    def require_alike(self) -> None:
        """Call it before each backward pass."""
        is_shared = self.is_fused and distributed.get_world_size() > 1
        if is_shared and not self._on_all(fusing.Fused.fallbacks == self.fallbacks):
            raise StartAgain("a worker could not fuse its layers", replace(self.plan, fuses=False))

    def record(self, batch: dict[str, Any], steps_left: int) -> None:
        """`batch` is a typical one."""
        objective, card = self.objective, self.card
        # Several workers' batch norms talk to each other within the pass.
        if distributed.get_world_size() > 1 and depends_on_passes(objective):
            return
        may_record = self.plan.records and cuda_graphs.may_record(card.where) and objective.is_static(batch)
        repays = may_record and steps_left >= _FEWEST_TO_RECORD
        if self._on_all(repays and card.room() >= _PEAKS_TO_RECORD * card.peak()):
            with self._or_without_graphs():
                passes = RecordedPass(objective.train(), batch, cuda_graphs.cuda_graph)
            vars(objective)["forward"] = self._or_without_graphs()(passes)

    @contextmanager
    def _or_without_graphs(self) -> Iterator[None]:
        """A recording that fails can leave the GPU unusable to this process."""
        try:
            yield
        except (ArithmeticError, RuntimeError) as error:
            why = f"its CUDA graph could not be recorded ({str(error).strip().partition(chr(10))[0]})"
            raise StartAgain(why, replace(self.plan, records=False)) from error

    def _on_all(self, holds: bool) -> bool:
        distributed.all_reduce(against := torch.tensor(float(not holds), device=self.card.where))
        return not against
