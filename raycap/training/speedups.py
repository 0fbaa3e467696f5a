"""Times a training's first steps, and takes up the fast paths that the steps still to come would repay."""

import time
from typing import Any

from torch import distributed

from raycap.decoding import cuda_graphs
from raycap.models import fusing
from raycap.training.card import Card, depends_on_passes
from raycap.training.objective import Objective
from raycap.training.passes import Plan
from raycap.training.recorded import RecordedPass

_TIMED_STEPS = 2
# Recording and checking take as long as about five plain steps.
_FEWEST_TO_RECORD = 20
# A graph keeps its own memory, beside that of its warm-up and of the batches that it does not serve.
_PEAKS_TO_RECORD = 4


class Speedups:
    def __init__(self, objective: Objective, card: Card, plan: Plan) -> None:
        self.objective, self.card, self.plan, self.steps = objective, card, plan, 0

    def are_due(self) -> bool:
        """Call it after each step. The first warms up."""
        self.steps += 1
        if self.steps == 1:
            self.card.mark()
            self.started = time.perf_counter()
        # ZeRO 3's hooks can be neither compiled nor recorded, and fused layers would not be checkpointed.
        return self.steps == 1 + _TIMED_STEPS and self.plan.zero_stage < 3 and not self.plan.recomputed

    def fuse(self, steps_left: int) -> None:
        seconds = (time.perf_counter() - self.started) / _TIMED_STEPS
        if fusing.may_fuse(self.card.where) and fusing.repays("training", seconds * steps_left):
            self.objective.fuse()

    def record(self, batch: dict[str, Any], steps_left: int) -> None:
        """Raises what `RecordedPass` does. `batch` is a typical one."""
        objective, card = self.objective, self.card
        if not (self.plan.records and cuda_graphs.may_record(card.where) and objective.is_static(batch)):
            return
        # Several workers' batch norms talk to each other within the pass.
        if distributed.get_world_size() > 1 and depends_on_passes(objective):
            return
        if steps_left >= _FEWEST_TO_RECORD and card.room() >= _PEAKS_TO_RECORD * card.peak():
            vars(objective)["forward"] = RecordedPass(objective.train(), batch, cuda_graphs.cuda_graph)
