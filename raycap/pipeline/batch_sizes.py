"""Fits a stage's batches to the GPU: they grow into the free memory, and halve when it runs out."""

import gc
import sys
from collections.abc import Callable
from typing import Any

from raycap.errors import RaycapError
from raycap.steps.core.stage import BatchSize

# The rest is for longer captions than the first batch's, other stages, and the shards that are read ahead.
_SHARE_OF_FREE = 0.5


class BatchSizer:
    def __init__(self, step: str, sizes: BatchSize | None, gpus: float) -> None:
        self.step, self.gpus = step, gpus
        self.most = sizes.most if sizes else None
        self.size = sizes.first if sizes else None
        """The size lasts for the life of the worker. None stands for a whole shard."""

    def attempt(self, ids: list[str], compute: Callable[[], Any]) -> Any | None:
        """What `compute` gives, or None if it ran out of memory. The size is then smaller."""
        cuda = _cuda() if len(ids) == self.size != self.most else None
        if cuda:
            cuda.reset_peak_memory_stats()
            before = cuda.memory_allocated()
        try:
            output = compute()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            if cuda:
                self._grow((cuda.max_memory_allocated() - before) / len(ids), cuda)
            return output
        # Only out here is the traceback gone, and with it the failed batch's tensors.
        _free_gpu_memory()
        self._halve(ids)
        return None

    def _grow(self, bytes_a_row: float, cuda: Any) -> None:
        """To a power of two, so that workers whose free memory differs a little still share compiled code."""
        free, total = cuda.mem_get_info()
        held = cuda.memory_allocated()
        room = _SHARE_OF_FREE * min(free + cuda.memory_reserved() - held, self.gpus * total - held)
        fitting = 1 << max(0, int(room / max(1, bytes_a_row)).bit_length() - 1)
        self.size = self.most = max(self.size or 1, min(fitting, self.most or 1))

    def _halve(self, ids: list[str]) -> None:
        if len(ids) == 1:
            raise RaycapError(
                f"{self.step}: the GPU ran out of memory on the single image {ids[0]}. Give the step a "
                "larger share of a GPU (resources.gpus), `precision: bf16`, fewer beams, or a smaller model."
            )
        self.size = self.most = len(ids) // 2
        print(
            f"{self.step}: out of GPU memory on {len(ids)} images. Going on with {self.size}.",
            file=sys.stderr,
        )


def is_out_of_memory(error: BaseException) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(error, torch.OutOfMemoryError)


def _cuda() -> Any | None:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _free_gpu_memory() -> None:
    import torch

    from raycap.decoding.cuda_graphs import release_buffers

    release_buffers()
    gc.collect()
    torch.cuda.empty_cache()
