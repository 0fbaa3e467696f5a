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
from raycap.steps.core.contract import Context, Facts, Input
from raycap.steps.core.learner import Learner
from raycap.steps.core.own_patient import keep_patients, knows_patients, own_images
from raycap.steps.core.stage import Compute, Site, Stage, StagedStep
from raycap.steps.retrieval.pool import copy_similarity, exact_index, pool_of
from raycap.store.results import Result

_LABELS = "labels.json"


class Knn(StagedStep, Learner):
    kind = "knn"
    yields = "scores"
    learns = "concepts"
    work = "tasks"
    avoids_own_patient = True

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
        return {"vocabulary": vocabulary, **facts, **keep_patients(context)}

    def stage(self, site: Site) -> Stage:
        fit, source = site.node.fit, site.node.input("embeddings")
        load = partial(self._load, fit, site.placement.threads, copy_similarity(site))
        facts = {"vocabulary": fit.facts["vocabulary"]}
        return Stage([source], load, facts=facts, reads_patients=knows_patients(site.node))

    def _load(self, fit: Result, threads: int, copy: float) -> Compute:
        labels, vocabulary = json.loads(fit.read(_LABELS)), fit.facts["vocabulary"]
        index, own = exact_index(fit, labels, threads, copy), own_images(fit)
        targets = indices_of((labels[key] for key in index.ids), vocabulary)

        def compute(ids: list[str], embeddings: np.ndarray, patients: Sequence[str] = ()) -> np.ndarray:
            found = index.search(ids, embeddings, self.neighbours, list(map(own, patients)))
            return neighbour_scores(found, targets, len(vocabulary), self.temperature)

        return compute
