"""Records a function's GPU kernels once, so that they can be launched again without running its Python."""

import gc
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from raycap.models.fusing import require_close

GRAPHS = "RAYCAP_CUDA_GRAPHS"
"""The variable that turns CUDA graphs off, with 0."""

Step = Callable[[], object]
"""It reads and writes tensors that outlive it. What it returns is dropped."""

kept_buffers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""By model, the memory that its recordings work on, and those recordings."""
# Fused attention copies a mask whose rows are not a multiple of this long.
_STRIDE = 16


def release_buffers() -> None:
    """Give back the memory that earlier searches and recordings left for later ones."""
    kept_buffers.clear()
    for recorder in _recorders.values():
        recorder.last = None


def rounded_up(count: int) -> int:
    return math.ceil(count / _STRIDE) * _STRIDE


class _Recorder:
    """A GPU's recordings share one stream and one pool of memory, which makes each of them cheap."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.last: torch.cuda.CUDAGraph | None = None
        """It keeps the pool alive, whose memory serves nothing but graphs."""
        self.has_failed = False

    def record(self, step: Step) -> Step:
        graph, computing = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self.stream.wait_stream(computing)
        try:
            with torch.cuda.stream(self.stream):
                step()  # Libraries set themselves up on first use, which a recording may not.
                self.stream.synchronize()
                # While it records, PyTorch cannot give back cached memory to make room for the graph's own.
                if (
                    torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
                    > torch.cuda.mem_get_info()[0]
                ):
                    torch.cuda.empty_cache()
                # PyTorch frees a stream's cuBLAS workspace when any of its graphs is dropped, though the
                # others still write to it. One that is made while recording stays in the graphs' pool.
                torch._C._cuda_clearCublasWorkspaces()
                with _without_collecting():
                    # Other threads pin the next batches meanwhile.
                    graph.capture_begin(
                        pool=self.last.pool() if self.last else None, capture_error_mode="thread_local"
                    )
                    try:
                        step()
                    finally:
                        graph.capture_end()
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            computing.wait_stream(self.stream)
        self.last = graph
        return graph.replay


_recorders = defaultdict[int, _Recorder](_Recorder)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """The garbage may hold old graphs and compiled kernels, and destroying one spoils a recording."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def may_record(where: torch.device) -> bool:
    return where.type == "cuda" and os.environ.get(GRAPHS) != "0"


def cuda_graph(step: Step) -> Step | None:
    """Runs the step, and gives a replay of it on the same memory. None once a recording has failed here."""
    if (recorder := _recorders[torch.cuda.current_device()]).has_failed:
        return None
    try:
        return recorder.record(step)
    except RuntimeError as error:
        recorder.has_failed = not isinstance(error, torch.OutOfMemoryError)
        raise


def recorded(record: Callable[[Step], Step | None], step: Step, output: Tensor) -> Step | None:
    """None, with a warning, if the step cannot be recorded, or its replay writes another `output`."""
    try:
        if replay := record(step):
            expected = output.nan_to_num(0, 0, 0)
            output.zero_()
            replay()
            require_close([output.nan_to_num(0, 0, 0)], [expected], is_rounded=True)
        return replay
    except torch.OutOfMemoryError:
        raise
    except (ArithmeticError, RuntimeError) as error:
        logging.getLogger(__name__).warning(
            f"Decoding without a CUDA graph, which could not be recorded: {error}"
        )
        return None
