"""`blind_caption`: one caption for every image, so that any metric can score a blind baseline."""

from collections.abc import Sequence
from typing import Literal

from raycap.metrics.controls.blind import blind_words, typical_captions
from raycap.steps.core.contract import Context, Facts, Step
from raycap.store.shards import Rows


class BlindCaption(Step):
    kind = "blind_caption"
    yields = "captions"
    learns = "captions"
    is_baseline = True

    form: Literal["sentence", "words"] = "sentence"
    """`sentence` is the training caption with the best mean ROUGE-1 against them all. `words` is the list of
    words that does best, which no sentence beats under ROUGE-1."""

    def may_import_torch(self) -> bool:
        return False

    def fit_splits(self) -> tuple[str, ...]:
        return ("train",)

    def fit(self, context: Context) -> Facts:
        captions = [text for _, text in sorted(context.corpus.labels("train", "captions").items())]
        return {
            "caption": blind_words(captions) if self.form == "words" else typical_captions(captions, 1)[0]
        }

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        for split in splits:
            for shard in context.node.shards(split):
                ids = context.shard_ids(split, shard.number)
                shard.write(Rows(ids, [[context.node.fit.facts["caption"]]] * len(ids)))
        return {split: {} for split in splits}
