"""Puts a shard's pictures on the GPU. Plain JPEG files are decoded and resized there.

Pixels that are stored, as for training, are always decoded on CPUs.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import numpy as np
import torch
import torchvision
from torch import Tensor

from raycap.corpus.images.decode import Fit, fitted_shape
from raycap.models.resizing import squared
from raycap.pipeline.pictures import Jpegs, Pictures
from raycap.steps.core.stage import Feed

T = TypeVar("T")

TOLERANCE = 0.5
"""The grey levels by which a GPU's picture may differ from Pillow's, on average."""
# nvJPEG enlarges subsampled colour more coarsely than libjpeg, which shows where colour changes quickly. A
# picture whose colour changes by more than this from pixel to pixel, at 224 pixels, goes to Pillow after all.
_SMOOTH_COLOUR = 6.0
_CHECKED = 8
_FAILURES_IN_A_ROW = 3
# Decoded files take many times the memory of their squares, so large ones are decoded a few at a time.
_BYTES_AT_ONCE = 2**24


def worker_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


class GpuDecoder:
    """Readers' threads share one. It has a thread and a stream of its own, beside the model's."""

    def __init__(self, where: torch.device) -> None:
        self.where, self.is_sound = where, True
        # Its kernels are short, and the model's next batch waits for them.
        self._stream = torch.cuda.Stream(where, priority=-1) if where.type == "cuda" else None
        self._thread, self._checked, self._failures = ThreadPoolExecutor(1), set[tuple[int, int]](), 0

    def pixels(self, pictures: Pictures, feed: Feed) -> Tensor | np.ndarray:
        """uint8 RGB, ready for the model's stream. Whatever the GPU fails at is left to the host."""
        try:
            whole = self._assembled(pictures, feed)
        except (
            Exception
        ) as error:  # nvJPEG refuses some damage that libjpeg decodes, and memory may be short.
            self._failures += 1
            if self._failures >= _FAILURES_IN_A_ROW:
                self._give_up(f"the GPU's decoder keeps failing: {str(error).strip().partition(chr(10))[0]}")
            return pictures.pixels(feed)
        self._failures = 0 if pictures.jpegs else self._failures
        if self._stream:
            whole.record_stream(torch.cuda.default_stream(self.where))
        return whole

    def _assembled(self, pictures: Pictures, feed: Feed) -> Tensor:
        """What needs only the host is done on the caller's thread."""
        shape, planes = (len(pictures.ids), *pictures.shape), list(pictures.planes)
        whole = self._on_gpu(partial(torch.empty, shape, dtype=torch.uint8, device=self.where))
        for channels, files in _groups(pictures.jpegs) if pictures.jpegs else ():
            is_smooth = self._on_gpu(partial(self._decode_into, whole, files, channels, feed))
            smooth = [row for row, own in zip(files, is_smooth, strict=True) if own]
            if smooth and (feed.size, channels) not in self._checked:
                self._check(whole, {row: files[row] for row in smooth[:_CHECKED]}, feed)
                self._checked.add((feed.size, channels))
            if again := sorted(files.keys() - smooth) if self.is_sound else list(files):
                planes.append((again, _by_pillow([files[row] for row in again], feed)))
        for rows, plane in planes:
            pinned = torch.empty(plane.shape, dtype=torch.uint8, pin_memory=self._stream is not None)
            pinned.numpy()[...] = plane
            self._on_gpu(partial(self._copy_into, whole, rows, pinned))
        return whole

    def _on_gpu(self, work: Callable[[], T]) -> T:
        """The stream is idle before and after. nvJPEG heeds no stream when it writes, so memory that queued
        kernels have yet to read must never be free for it."""

        def drained() -> T:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                try:
                    return work()
                finally:
                    if self._stream:
                        self._stream.synchronize()

        return self._thread.submit(drained).result()

    def _copy_into(self, whole: Tensor, rows: list[int], pinned: Tensor) -> None:
        whole[rows] = pinned.to(self.where, non_blocking=True)

    def _decode_into(self, whole: Tensor, files: dict[int, Tensor], channels: int, feed: Feed) -> list[bool]:
        """Returns whether each picture has smooth colour, or none."""
        whole[list(files)] = images = decoded(
            list(files.values()), channels, feed.size, feed.fit or "stretch", self.where
        )
        if channels == 1:
            return [True] * len(files)
        colour = images[..., ::2].short() - images[..., 1:2]
        change = colour.diff(dim=1).abs_().mean((1, 2, 3), dtype=torch.float32)
        change += colour.diff(dim=2).abs_().mean((1, 2, 3), dtype=torch.float32)
        return (change <= _SMOOTH_COLOUR * min(1, 224 / feed.size)).tolist()

    def _check(self, whole: Tensor, files: dict[int, Tensor], feed: Feed) -> None:
        own = self._on_gpu(lambda: whole[list(files)].cpu().numpy()).astype(np.float32)
        if (off := np.abs(own - _by_pillow(list(files.values()), feed)).mean()) > TOLERANCE:
            self._give_up(f"this GPU's pictures are {off:.1f} grey levels from Pillow's")

    def _give_up(self, reason: str) -> None:
        if self.is_sound:
            self.is_sound = False
            logging.getLogger("raycap").warning(f"Decoding on CPUs, because {reason}.")


def decoded(files: Sequence[Tensor], channels: int, size: int, fit: Fit, where: torch.device) -> Tensor:
    """(files, size, size, channels). nvJPEG is fast only on a list."""
    images = torchvision.io.decode_jpeg(list(files), "GRAY" if channels == 1 else "RGB", where)
    return squared(images, [fitted_shape(each.shape[2], each.shape[1], size, fit) for each in images], size)


def _by_pillow(files: Sequence[Tensor], feed: Feed) -> np.ndarray:
    return np.stack([feed.row([file.numpy()], bytes, None) for file in files])


def _groups(jpegs: Jpegs) -> list[tuple[int, dict[int, Tensor]]]:
    """A number of channels, and by their rows, some files that have it."""
    # A copy, because Ray's arrays are read-only, and torch has no read-only tensors.
    files = torch.from_numpy(jpegs.content.copy()).split(jpegs.sizes)
    groups: dict[tuple[int, int], dict[int, Tensor]] = defaultdict(dict)
    turns = (np.cumsum(jpegs.sizes) // _BYTES_AT_ONCE).tolist()
    for row, file, channels, turn in zip(jpegs.rows, files, jpegs.channels, turns, strict=True):
        groups[turn, channels][row] = file
    return [(channels, alike) for (_, channels), alike in groups.items()]
