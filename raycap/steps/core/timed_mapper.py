"""Times any mapper's shards, for `raycap bench`."""

import time
from dataclasses import dataclass
from typing import Any

from raycap.engine.mapper import Mapper
from raycap.stopwatch import Lap, Stopwatch, phase


@dataclass
class Timed(Mapper[Any]):
    """Its `write` returns a `Lap` in place of the count of images. It runs on actors, as a long step does."""

    inner: Mapper[Any]
    decodes: bool = False
    """Its `read` fetches and decodes files on several threads, so decoding is told by its CPU time."""

    def load(self) -> None:
        self.inner.load()

    def read(self, item: Any) -> tuple[Any, Stopwatch]:
        watch, began = Stopwatch(), time.process_time()
        with watch.running(), phase("read"):
            rows = self.inner.read(item)
        if self.decodes:
            watch.seconds["decode"] = min(time.process_time() - began, watch.seconds["read"])
            watch.seconds["read"] -= watch.seconds["decode"]
        return rows, watch

    def write(self, item: Any, inputs: tuple[Any, Stopwatch]) -> Lap:
        rows, watch = inputs
        with watch.running():
            images = self.inner.write(item, rows)
        return watch.lap(images, self.inner.batch_size)
