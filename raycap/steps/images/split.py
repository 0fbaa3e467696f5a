"""`split`: a Monte-Carlo draw of training and validation images. The dev and test splits stay fixed.

Each part gets its share of every concept and of every band of caption lengths, and a patient's images stay
together. A corpus that has its own splits is grouped by article only if the job sets `columns.group`.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field

from raycap.corpus.corpus import Corpus
from raycap.corpus.splits import pooled, stratified
from raycap.settings import SPEED_ONLY
from raycap.steps.core.contract import Context, Facts, Step
from raycap.steps.core.learner import PARTS, POOL


class Split(Step):
    kind = "split"
    yields = "split"

    valid: float | None = Field(None, ge=0, lt=1)
    """The share that validates: by default the corpus's own. At 0 all images train, validated or not."""
    seed: int = Field(0, ge=0)
    """Another seed gives another draw."""
    repeat: Annotated[int, SPEED_ONLY] = Field(1, ge=1, le=100)
    """How many draws to make, with successive seeds."""

    def members(self) -> Sequence[Self]:
        return [self.model_copy(update={"seed": seed}) for seed in range(self.seed, self.seed + self.repeat)]

    def may_import_torch(self) -> bool:
        return False

    def fit_splits(self) -> tuple[str, ...]:
        return POOL

    def memorises(self) -> tuple[str, ...]:
        return ("valid",)

    def also_reads(self, corpus: Corpus) -> Any:
        return [
            (split.ids, split.concepts, split.captions, *filter(None, [split.groups]))
            for name in POOL
            if (split := corpus.splits.get(name))
        ]

    def fit(self, context: Context) -> Facts:
        pool, own = pooled(context.corpus), context.corpus.split("valid").ids
        if self.valid == 0:
            parts = {"train": list(pool.ids), "valid": list(own)}
        else:
            share = self.valid or len(own) / len(pool.ids)
            parts = stratified(pool, {"train": 1 - share, "valid": share}, self.seed)
        context.node.fit.write(PARTS, json.dumps(parts).encode())
        return {name: len(ids) for name, ids in parts.items()}
