"""Several steps as one piece of work, in which a shard's rows pass from each to the next in memory."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from raycap.engine.mapper import Mapper
from raycap.steps.core.batching import Batches
from raycap.steps.core.contract import Stage
from raycap.steps.core.precisions import PrecisionNotes
from raycap.steps.core.row_mapping import computed_rows, join
from raycap.store.shards import Rows, Shard


class StreamWork(NamedTuple):
    """One shard of images. Steps go by name."""

    stored: dict[str, Shard]
    """The inputs that are read from the store."""
    fed: dict[str, Any]
    """The inputs that are made from the image files, each with the item for its feed."""
    computed: dict[str, Shard]
    """In order, each with its place in the store."""
    kept: frozenset[str]
    """Those of `computed` that are written there."""
    images: int


class Passed(NamedTuple):
    images: int
    seconds: dict[str, float]
    """What each step took of it."""


@dataclass
class Stream(Mapper[StreamWork]):
    feeds: dict[str, Mapper[Any]]
    stages: dict[str, Stage]
    shard_size: int

    def __post_init__(self) -> None:
        self.has_model = any(stage.batch_size for stage in self.stages.values())
        self.threaded = all(stage.threaded for stage in self.stages.values())
        self.decodes = bool(self.feeds)

    def load(self) -> None:
        self._loaded = {}
        for name, stage in self.stages.items():
            notes = PrecisionNotes()
            with notes.watching():
                self._loaded[name] = stage.build(), Batches(name, stage.batch_size or self.shard_size), notes

    def read(self, item: StreamWork) -> tuple[dict[str, Rows], dict[str, float]]:
        rows, seconds = {name: shard.read() for name, shard in item.stored.items()}, dict[str, float]()
        for name, files in item.fed.items():
            began = time.perf_counter()
            rows[name] = self.feeds[name].read(files)
            seconds[name] = time.perf_counter() - began
        return rows, seconds

    def write(self, item: StreamWork, inputs: tuple[dict[str, Rows], dict[str, float]]) -> Passed:
        rows, seconds = inputs
        for name, shard in item.computed.items():
            began, (compute, batches, notes) = time.perf_counter(), self._loaded[name]
            given = join([rows[each.name] for each in self.stages[name].inputs])
            rows[name] = computed_rows(batches, compute, given, shard.is_text)
            notes.leave_in(shard.folder)
            if name in item.kept:
                shard.write(rows[name])
            seconds[name] = time.perf_counter() - began
        return Passed(item.images, seconds)
