"""`knn`: concept scores from the nearest training images."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from raycap.concepts.matrices import indices_of, vocabulary_of
from raycap.concepts.taggers.knn import neighbour_scores
from raycap.errors import InputError
from raycap.steps.core.contract import Compute, Context, Facts, Input, RayStep, streamed
from raycap.steps.core.learner import Learner
from raycap.steps.core.row_mapping import map_rows
from raycap.steps.retrieval.pool import copy_similarity, exact_index, pool_of
from raycap.store.results import Result

_LABELS = "labels.json"


class Knn(RayStep, Learner):
    kind = "knn"
    yields = "scores"
    learns = "concepts"
    work = "tasks"

    embeddings: Annotated[str, Input("embeddings")]
    """The step that gives the embeddings."""
    neighbours: int = Field(20, ge=1, le=2048)
    """How many of the nearest training images vote."""
    temperature: float | None = Field(None, gt=0)
    """If set, neighbours are weighted by a softmax of their similarity at this temperature."""

    def fit_splits(self) -> tuple[str, ...]:
        return self.corpus_splits("train")

    def fit(self, context: Context) -> Facts:
        """Keeps the labels, and names the stored embeddings. Each actor builds its index from those."""
        _, labels, facts = pool_of(self, context, ["train"])
        if not (vocabulary := vocabulary_of(labels.values())):
            raise InputError("No training image has a concept.")
        context.node.fit.write(_LABELS, json.dumps(labels).encode())
        return {"vocabulary": vocabulary, **facts}

    @streamed
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        fit, source = context.node.fit, context.node.input("embeddings")
        build = partial(self._load, fit, context.placement.threads, copy_similarity(context.node))
        return map_rows(
            context, splits, [source], build, context.shard_size, {"vocabulary": fit.facts["vocabulary"]}
        )

    def _load(self, fit: Result, threads: int, copy: float) -> Compute:
        labels, vocabulary = json.loads(fit.read(_LABELS)), fit.facts["vocabulary"]
        index = exact_index(fit, labels, threads, copy)
        targets = indices_of((labels[key] for key in index.ids), vocabulary)

        def compute(ids: list[str], embeddings: np.ndarray) -> np.ndarray:
            found = index.search(ids, embeddings, self.neighbours)
            return neighbour_scores(found, targets, len(vocabulary), self.temperature)

        return compute
