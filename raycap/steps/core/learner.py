"""Steps that learn from labelled images: the corpus's own splits, or those that a `split` step drew."""

import json
from typing import Annotated, Any, ClassVar

from raycap.corpus.tables.labels import Task
from raycap.steps.core.contract import Context, Input, Node, Step
from raycap.store.shards import Shard

POOL = ("train", "valid")
PARTS = "parts.json"
"""The file in which a step that yields a split lists each part's IDs."""


class Learner(Step):
    learns: ClassVar[Task]

    split: Annotated[str | None, Input("split")] = None
    """A `split` step, whose train and valid images are used in place of the corpus's own."""

    def corpus_splits(self, part: str) -> tuple[str, ...]:
        """Where the images of `train`, `valid` or `dev` lie."""
        return POOL if self.split and part in POOL else (part,)

    def part(self, context: Context, rows: Node, part: str) -> tuple[list[Shard], dict[str, Any]]:
        """Shards that hold the part's rows among others, and the part's labels."""
        splits = self.corpus_splits(part)
        labels = {
            key: label for split in splits for key, label in context.corpus.labels(split, self.learns).items()
        }
        if splits == POOL:
            drawn = json.loads(context.node.input("split").fit.read(PARTS))[part]
            labels = {key: labels[key] for key in drawn if key in labels}
        return [shard for split in splits for shard in rows.shards(split)], labels
