"""A decoder's step as a CUDA graph. Kernel by kernel, the host launches it slower than a GPU runs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raycap.decoding.cuda_graphs import Step, cuda_graph, recorded
from raycap.decoding.decoder_only.stepper import SharedPromptStepper


class GraphedStepper(SharedPromptStepper):
    """Every step of a search has the same shapes and addresses, so one recording serves them all.

    A row that has ended keeps its place.
    """

    def __init__(self, *given: Any, record: Callable[[Step], Step | None] = cuda_graph) -> None:
        super().__init__(*given)
        self.record = record
        self.replay: Step | None = None

    def begin(self, beams: int, steps: int) -> int:
        rows = super().begin(beams, steps)
        self.live = torch.arange(rows, device=self.device)
        self.tokens, self.now = self.live.new_zeros(rows, beams), self.live.new_zeros(1)
        self.logits = self.first.new_empty(rows, beams, self.first.shape[1])
        return rows

    def _next(self, tokens: Tensor) -> Tensor:
        self.tokens[self.live] = tokens
        if self.written == 1:
            self.replay = recorded(self.record, self._fixed_step)
        (self.replay or self._fixed_step)()
        self.now += 1
        return self.logits[self.live]

    def _fixed_step(self) -> None:
        """It takes its position from a tensor, and running it twice changes nothing."""
        self.logits.copy_(self._logits(self.tokens, self.now, self.ancestry.seen.shape[2]))

    def follow(self, parents: Tensor) -> None:
        self.ancestry.follow(parents, self.live)

    def keep(self, rows: Tensor) -> None:
        self.live = self.live[rows]
