"""T5's decoding step as one CUDA graph. Kernel by kernel, the host launches it slower than a GPU runs it."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from raycap.decoding.t5 import T5Stepper

Step = Callable[[], Tensor]

_log = logging.getLogger(__name__)


class _Recorder:
    """A GPU's recordings share one stream and one pool of memory, which makes each of them cheap."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.last: torch.cuda.CUDAGraph | None = None
        """It keeps the pool alive."""
        self.has_failed = False

    def record(self, step: Step) -> Step:
        graph, computing = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self.stream.wait_stream(computing)
        try:
            with torch.cuda.stream(self.stream):
                step()  # Libraries allocate their workspaces on first use, which a recording may not.
                self.stream.synchronize()
                # Other threads pin the next batches meanwhile.
                graph.capture_begin(
                    pool=self.last.pool() if self.last else None, capture_error_mode="thread_local"
                )
                try:
                    logits = step()
                finally:
                    graph.capture_end()
        finally:
            computing.wait_stream(self.stream)
        self.last = graph

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


@cache
def _recorder(gpu: int) -> _Recorder:
    return _Recorder()


def cuda_graph(step: Step) -> Step:
    """Record the step's kernels. A replay reads and writes the same memory, and runs no Python."""
    if (recorder := _recorder(torch.cuda.current_device())).has_failed:
        return step
    try:
        return recorder.record(step)
    except RuntimeError as error:
        recorder.has_failed = not isinstance(error, torch.OutOfMemoryError)
        raise


class GraphedT5Stepper(T5Stepper):
    """Every step has the same shapes: it spans the whole cache, and rows that have ended stay in it."""

    def __init__(
        self, model: Any, encoded: Tensor, mask: Tensor, record: Callable[[Step], Step] = cuda_graph
    ) -> None:
        super().__init__(model, encoded, mask)
        self.record = record

    def begin(self, beams: int, steps: int) -> int:
        rows = super().begin(beams, steps)
        for each in self.cache:
            each.zero_()  # A mask does not hide a NaN.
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
