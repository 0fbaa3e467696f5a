"""Times any mapper's shards, for `raycap bench`."""

from dataclasses import dataclass
from typing import Any

from raycap.engine.mapper import Mapper
from raycap.stopwatch import Lap, Stopwatch, phase


@dataclass
class Timed(Mapper[Any]):
    """Its `write` returns a `Lap` in place of the count of images."""

    inner: Mapper[Any]

    def __post_init__(self) -> None:
        self.has_model = self.inner.has_model

    def load(self) -> None:
        self.inner.load()

    def read(self, item: Any) -> tuple[Any, Stopwatch]:
        watch = Stopwatch()
        with watch.running(), phase("read"):
            return self.inner.read(item), watch

    def write(self, item: Any, inputs: tuple[Any, Stopwatch]) -> Lap:  # type: ignore[override]
        rows, watch = inputs
        with watch.running():
            images = self.inner.write(item, rows)
        return watch.lap(images, self.inner.batch_size)
