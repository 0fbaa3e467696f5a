"""Cuts a shard into batches, and halves them when a GPU runs out of memory."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from raycap.errors import RaycapError
from raycap.store.shards import Rows

T = TypeVar("T")


@dataclass
class Batches:
    step: str
    size: int
    """It only shrinks, and lasts for the life of the actor."""

    def map(self, compute: Callable[..., T], inputs: Sequence[Rows]) -> Iterator[tuple[list[str], T]]:
        """Each batch's IDs, and what `compute` makes of them and of each input's values."""
        ids, start = inputs[0].ids, 0
        while keys := ids[start : start + self.size]:
            try:
                output = compute(keys, *(rows.values[start : start + len(keys)] for rows in inputs))
            except Exception as error:
                if not ((torch := sys.modules.get("torch")) and isinstance(error, torch.OutOfMemoryError)):
                    raise
            else:
                yield keys, output
                start += len(keys)
                continue
            # Only out here is the traceback gone, and with it the failed batch's tensors.
            _free_gpu_memory()
            self._halve(keys)

    def _halve(self, keys: list[str]) -> None:
        if len(keys) == 1:
            raise RaycapError(
                f"{self.step}: the GPU ran out of memory on the single image {keys[0]}. Give the step a "
                "larger share of a GPU (resources.gpus), `precision: bf16`, fewer beams, or a smaller model."
            )
        self.size = len(keys) // 2
        print(
            f"{self.step}: out of GPU memory on {len(keys)} images. Going on with {self.size}.",
            file=sys.stderr,
        )


def _free_gpu_memory() -> None:
    import torch

    from raycap.decoding.t5_graphed import release_buffers

    release_buffers()
    gc.collect()
    torch.cuda.empty_cache()
