"""T5's decoding step as one CUDA graph. Kernel by kernel, the host launches it slower than a GPU runs it."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raycap.decoding.t5 import T5Stepper

Step = Callable[[], Tensor]

_log = logging.getLogger(__name__)


def cuda_graph(step: Step) -> Step:
    """Record the step's kernels. A replay reads and writes the same memory, and runs no Python."""
    # Libraries allocate their workspaces on a stream's first use, which a recording may not.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    # Other threads pin the next batches meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


class GraphedT5Stepper(T5Stepper):
    """Every step has the same shapes: it spans the whole cache, and rows that have ended stay in it."""

    def __init__(
        self, model: Any, encoded: Tensor, mask: Tensor, record: Callable[[Step], Step] = cuda_graph
    ) -> None:
        super().__init__(model, encoded, mask)
        self.record = record

    def begin(self, beams: int, steps: int) -> int:
        rows = super().begin(beams, steps)
        for cache in self.cache:
            cache.zero_()  # A mask does not hide a NaN.
        self.live, self.beams = (torch.arange(count, device=self.device) for count in (rows, beams))
        self.tokens, self.now = self.live.new_zeros(rows, beams), self.live.new_zeros(1)
        self.replay: Step | None = None
        try:
            self.replay = self.record(self._whole_step)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _log.warning(f"Decoding without a CUDA graph, which could not be recorded: {error}")
        return rows

    def _whole_step(self) -> Tensor:
        """It takes its position from a tensor, and running it twice changes nothing."""
        rows, beams = self.tokens.shape
        self.ancestry.index_copy_(2, self.now, self.own[:, None].expand(rows, -1, -1, -1))
        visible = self.ancestry[:, None] + self.bias.index_select(1, self.now)[None, ..., None]
        return self._logits(self.tokens, visible.flatten(-2), self.now * beams + self.beams)

    def step(self, tokens: Tensor) -> Tensor:
        self.tokens[self.live] = tokens
        logits = (self.replay or self._whole_step)()[self.live]
        self.now += 1
        return logits

    def follow(self, parents: Tensor) -> None:
        self.ancestry[self.live] = self.ancestry[self.live].take_along_dim(parents[..., None, None], 1)

    def keep(self, rows: Tensor) -> None:
        self.live = self.live[rows]
