"""`gold_concepts`: the corpus's own concepts, to measure how far better tags could take a captioner."""

from collections.abc import Sequence

from raycap.steps.core.contract import Context, Facts, Step
from raycap.store.shards import Rows


class GoldConcepts(Step):
    kind = "gold_concepts"
    yields = "concepts"
    reveals = "concepts"

    def may_import_torch(self) -> bool:
        return False

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        for split in splits:
            labels = context.corpus.labels(split, "concepts")
            for shard in context.node.shards(split):
                ids = context.shard_ids(split, shard.number)
                shard.write(Rows(ids, [labels.get(key, []) for key in ids]))
        return {split: {} for split in splits}
