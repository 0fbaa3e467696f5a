"""What a step is handed when it runs."""

from collections.abc import Callable
from dataclasses import dataclass

from raycap.corpus.corpus import Corpus
from raycap.engine.resources import Placement
from raycap.engine.runtime import Cancelled, Runtime
from raycap.progress import Progress
from raycap.steps.base import Node
from raycap.stopwatch import Lap
from raycap.store.folder import Folder

OnEpoch = Callable[[int, float], None]


@dataclass(frozen=True)
class Context:
    node: Node
    corpus: Corpus
    shard_size: int
    placement: Placement
    store: Folder
    runtime: Runtime
    progress: Progress
    on_epoch: OnEpoch | None = None
    """Told each epoch's number and validation loss."""
    on_lap: Callable[[Lap], None] | None = None
    """If it is set, the workers time their work."""

    def shard_ids(self, split: str, number: int) -> list[str]:
        return self.corpus.splits[split].ids[number * self.shard_size : (number + 1) * self.shard_size]

    def stop_if_cancelled(self) -> None:
        if self.runtime.cancelled.is_set():
            raise Cancelled
