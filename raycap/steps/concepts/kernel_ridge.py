"""`kernel_ridge`: concept scores by kernel ridge regression on frozen embeddings."""

from functools import partial
from math import nan

from pydantic import Field

from raycap.concepts.matrices import indices_of, vocabulary_of
from raycap.corpus.columnar.unknown import unknown_in
from raycap.errors import InputError
from raycap.steps.core.contract import Context, Facts
from raycap.steps.core.stage import Compute, Site, Stage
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
        rows = (
            dict.fromkeys(columns, 1.0) | dict.fromkeys(unknown_in(columns), nan)
            for columns in indices_of(labels.values(), vocabulary)
        )
        self.regress(context, pool, dict(zip(labels, rows, strict=True)), len(vocabulary))
        return {"vocabulary": vocabulary, "images": len(labels)}

    def stage(self, site: Site) -> Stage:
        fit, source = site.node.fit, site.node.input("embeddings")
        return Stage([source], partial(_scorer, fit), facts={"vocabulary": fit.facts["vocabulary"]})


def _scorer(fit: Result) -> Compute:
    regression = regression_in(fit)
    return lambda ids, embeddings: regression(embeddings).clip(0, 1)
