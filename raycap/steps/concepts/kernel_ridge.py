"""`kernel_ridge`: concept scores by kernel ridge regression on frozen embeddings."""

from collections.abc import Sequence
from functools import partial

from pydantic import Field

from raycap.concepts.matrices import indices_of, vocabulary_of
from raycap.errors import InputError
from raycap.steps.core.contract import Compute, Context, Facts, streamed
from raycap.steps.core.row_mapping import map_rows
from raycap.steps.retrieval.pool import readable_pool
from raycap.steps.retrieval.regression import Regression, regression_in
from raycap.store.results import Result


class KernelRidge(Regression):
    kind = "kernel_ridge"
    yields = "scores"
    learns = "concepts"

    min_count: int = Field(1, ge=1)
    """A concept is learnt only if at least this many training images have it."""

    def fit(self, context: Context) -> Facts:
        labels, pool = readable_pool(self, context, ["train"])
        if not (vocabulary := vocabulary_of(labels.values(), self.min_count)):
            raise InputError(f"No concept occurs in {self.min_count} or more readable training images.")
        rows = (dict.fromkeys(columns, 1.0) for columns in indices_of(labels.values(), vocabulary))
        self.regress(context, pool, dict(zip(labels, rows, strict=True)), len(vocabulary))
        return {"vocabulary": vocabulary, "images": len(labels)}

    @streamed
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        fit, source = context.node.fit, context.node.input("embeddings")
        facts = {"vocabulary": fit.facts["vocabulary"]}
        return map_rows(context, splits, [source], partial(_scorer, fit), context.shard_size, facts)


def _scorer(fit: Result) -> Compute:
    regression = regression_in(fit)
    return lambda ids, embeddings: regression(embeddings).clip(0, 1)
