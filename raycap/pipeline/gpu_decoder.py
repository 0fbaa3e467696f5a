"""Puts a shard's pictures on the GPU. Plain JPEG files are decoded and resized there."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from raycap.corpus.images.decode import Fit, fitted_shape
from raycap.models.resizing import squared
from raycap.pipeline.pictures import Jpegs, Pictures
from raycap.steps.core.stage import Feed

TOLERANCE = 0.5
"""The grey levels by which a GPU's picture may differ from Pillow's, on average."""
_CHECKED = 8
# Decoded files take many times the memory of their squares, so large ones are decoded a few at a time.
_BYTES_AT_ONCE = 2**24


def worker_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


class GpuDecoder:
    """Readers' threads share one. It works on a stream of its own, beside the model's kernels."""

    def __init__(self, where: torch.device) -> None:
        self.where, self.is_sound = where, True
        self._stream = torch.cuda.Stream(where) if where.type == "cuda" else None
        self._turn, self._checked = Lock(), set[tuple[int, int]]()

    def pixels(self, pictures: Pictures, feed: Feed) -> Tensor | np.ndarray:
        """uint8 RGB, ready for the model's stream. Whatever the GPU fails at is left to the host."""
        try:
            with self._turn, self._own_stream():
                whole = self._assembled(pictures, feed)
        except RuntimeError:  # nvJPEG refuses some damage that libjpeg decodes, and memory may be short.
            return pictures.pixels(feed)
        if not self.is_sound and pictures.jpegs:
            return pictures.pixels(feed)
        if self._stream:
            whole.record_stream(torch.cuda.default_stream(self.where))
        return whole

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
            (done := torch.cuda.Event(blocking=True)).record()
        done.synchronize()

    def _assembled(self, pictures: Pictures, feed: Feed) -> Tensor:
        whole = torch.empty((len(pictures.ids), *pictures.shape), dtype=torch.uint8, device=self.where)
        for rows, plane in pictures.planes:
            whole[rows] = self._pinned(plane).to(self.where, non_blocking=True)
        if pictures.jpegs and feed.fit:
            for rows, files, channels in _groups(pictures.jpegs):
                whole[rows] = images = decoded(files, channels, feed.size, feed.fit, self.where)
                if (feed.size, channels) not in self._checked:
                    self._checked.add((feed.size, channels))
                    self._check(images[:_CHECKED], files[:_CHECKED], feed)
        return whole

    def _pinned(self, array: np.ndarray) -> Tensor:
        tensor = torch.empty(array.shape, dtype=torch.uint8, pin_memory=self._stream is not None)
        tensor.numpy()[...] = array
        return tensor

    def _check(self, images: Tensor, files: Sequence[Tensor], feed: Feed) -> None:
        expected = np.stack([feed.row([file.numpy()], bytes, None) for file in files])
        if (off := np.abs(images.cpu().numpy().astype(np.float32) - expected).mean()) > TOLERANCE:
            self.is_sound = False
            logging.getLogger("raycap").warning(
                f"Decoding on CPUs, because this GPU's JPEG decoder is {off:.1f} grey levels from Pillow's."
            )


def decoded(files: Sequence[Tensor], channels: int, size: int, fit: Fit, where: torch.device) -> Tensor:
    """(files, size, size, channels). nvJPEG is fast only on a list."""
    mode = ImageReadMode.GRAY if channels == 1 else ImageReadMode.RGB
    images = decode_jpeg(list(files), mode, where)
    return squared(images, [fitted_shape(each.shape[2], each.shape[1], size, fit) for each in images], size)


def _groups(jpegs: Jpegs) -> Iterator[tuple[list[int], list[Tensor], int]]:
    """Rows and files that have the same number of channels."""
    # A copy, because Ray's arrays are read-only, and torch has no read-only tensors.
    files = torch.from_numpy(jpegs.content.copy()).split(jpegs.sizes)
    groups: dict[tuple[int, int], Any] = {}
    turns = (np.cumsum(jpegs.sizes) // _BYTES_AT_ONCE).tolist()
    for row, file, channels, turn in zip(jpegs.rows, files, jpegs.channels, turns, strict=True):
        rows, alike, _ = groups.setdefault((turn, channels), ([], [], channels))
        rows.append(row)
        alike.append(file)
    return iter(groups.values())
