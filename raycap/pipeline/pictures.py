"""A shard's images on their way from a reader to the model, in as few bytes as they need."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raycap.corpus.images.plain_jpeg import plain_jpeg_channels
from raycap.corpus.images.views import Unit
from raycap.steps.core.stage import Feed


class Jpegs(NamedTuple):
    """Files that are left for a GPU to decode."""

    content: np.ndarray
    """Their bytes, one after another."""
    sizes: list[int]
    channels: list[int]
    rows: list[int]


class Pictures(NamedTuple):
    ids: list[str]
    shape: tuple[int, ...]
    """Of one row, with three channels."""
    planes: list[tuple[list[int], np.ndarray]]
    """The grey images with one channel, and the others with three, each with their rows."""
    jpegs: Jpegs | None

    def pixels(self, feed: Feed) -> np.ndarray:
        """All rows as RGB, on the host."""
        if not self.jpegs and [each.shape[-1] for _, each in self.planes] == [3]:
            return self.planes[0][1]
        whole = np.empty((len(self.ids), *self.shape), np.uint8)
        for rows, images in self.planes:
            for row, image in zip(rows, images, strict=True):
                _fill(whole[row], image)
        if self.jpegs:
            files = np.split(self.jpegs.content, np.cumsum(self.jpegs.sizes[:-1], dtype=int))
            for row, file in zip(self.jpegs.rows, files, strict=True):
                _fill(whole[row], feed.row([file], bytes, None))
        return whole


def _fill(target: np.ndarray, image: np.ndarray) -> None:
    if image.shape[-1] == 3:
        target[...] = image
        return
    # NumPy takes several times as long to broadcast over a last axis of three.
    for channel in range(3):
        target[..., channel] = image[..., 0]


class Packer:
    """Decodes a shard's images. Threads may share one."""

    def __init__(self, feed: Feed, unit: Unit, for_gpu: bool = False) -> None:
        self.feed, self.slots = feed, feed.slots(unit)
        self.leaves_jpegs = for_gpu and feed.fit is not None and self.slots is None

    def decoded(self, files: Sequence[Any], read: Callable[[Any], bytes]) -> np.ndarray | tuple[bytes, int]:
        """One ID's pixels, or else its file and that file's channels. Raises `Unreadable`."""
        if not (self.leaves_jpegs and files):
            return self.feed.row(files, read, self.slots)
        if channels := plain_jpeg_channels(content := read(files[0])):
            return content, channels
        return self.feed.row(files, lambda file: content, None)

    def packed(self, ids: list[str], images: Sequence[np.ndarray | tuple[bytes, int]]) -> Pictures:
        """Of what `decoded` gave."""
        shape = (*([self.slots] if self.slots else []), self.feed.size, self.feed.size, 3)
        arrays = {row: each for row, each in enumerate(images) if isinstance(each, np.ndarray)}
        groups = ([row for row in arrays if arrays[row].shape[-1] == channels] for channels in (1, 3))
        planes = [(rows, np.stack([arrays[row] for row in rows])) for rows in groups if rows]
        if not (files := {row: each for row, each in enumerate(images) if isinstance(each, tuple)}):
            return Pictures(ids, shape, planes, None)
        contents, channels = zip(*files.values(), strict=True)
        content = np.frombuffer(b"".join(contents), np.uint8)
        return Pictures(ids, shape, planes, Jpegs(content, [*map(len, contents)], [*channels], [*files]))
