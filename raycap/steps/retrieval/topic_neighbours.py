"""`topic_neighbours`: similar images from within the topics of an image's concepts.

Concepts are clustered into topics, and each training image is filed under the topics of its gold concepts, or
else in a spare group. The nearest images of each of an image's topics, and of the spare group, are merged by
rank: a neighbour earns 1 / (60 + rank) from each list. The best `count` are kept if they pass `floor` and
`concept_floor`. The second applies only if both images have concepts with vectors.
"""

import json
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from raycap.corpus.corpus import Corpus
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.retrieval.neighbours import Neighbour, stored
from raycap.steps.concepts.concept_vectors import vectors_of
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.core.own_patient import knows_patients, own_images
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.retrieval.pool import Retriever, copy_similarity, pool_captions, pool_rows

_TOPICS = "topics.json"


class TopicNeighbours(Retriever):
    kind = "topic_neighbours"

    concepts: Annotated[str, Input("concepts")]
    """The step that gives the asking image's concepts. The pool's images have their gold ones."""
    vectors: Annotated[str, Input("vectors")]
    """The `concept_vectors` step whose vectors are clustered into topics."""
    distance: float = Field(5.0, gt=0)
    """The distance at which Ward's clustering is cut. A larger one gives fewer topics."""
    floor: float = Field(0.95, ge=-1, le=1)
    """The least cosine similarity of a neighbour."""
    concept_floor: float = Field(0.9, ge=-1, le=1)
    """The least cosine between the mean concept vectors of an image and its neighbour."""
    weighted: bool = False
    """Multiply each fused rank score by the two similarities, as the paper does and its code does not."""

    def fit_ignores(self) -> tuple[str, ...]:
        return ("concepts",)

    def also_reads(self, corpus: Corpus) -> Any:
        return {
            key: cuis for split in self.fit_splits() for key, cuis in corpus.labels(split, "concepts").items()
        }

    def fit(self, context: Context) -> Facts:
        from raycap.retrieval.topics import cluster

        facts, labels = self.keep_pool(context), self.also_reads(context.corpus)
        concepts = {key: labels.get(key, []) for key in pool_captions(context.node.fit)}
        vectors = vectors_of(context.node.input("vectors"))
        used = sorted(vectors.keys() & set(chain(*concepts.values())))
        if not used:
            raise InputError(
                f"{context.node.name}: '{self.vectors}' has no vector for any concept of its pool."
            )
        topics = cluster({cui: vectors[cui] for cui in used}, self.distance)
        context.node.fit.write(_TOPICS, json.dumps({"topics": topics, "concepts": concepts}).encode())
        return facts | {"topics": len(set(topics.values()))}

    def stage(self, site: Site) -> Stage:
        load = partial(self._load, site.node, site.placement, copy_similarity(site))
        inputs = [site.node.input("embeddings"), site.node.input("concepts")]
        return Stage(inputs, load, reads_patients=knows_patients(site.node))

    def _load(self, node: Node, placement: Placement, copy: float) -> Compute:
        from raycap.retrieval.index import Index
        from raycap.retrieval.topics import TopicIndex

        captions, learnt = pool_captions(node.fit), json.loads(node.fit.read(_TOPICS))
        first = next(chunks := pool_rows(node.fit, node.fit.facts, captions))
        new_index = partial(Index, first.values.shape[1], placement.threads, copy)
        index = TopicIndex(learnt["topics"], vectors_of(node.input("vectors")), new_index)
        for ids, embeddings in chain([first], chunks):
            index.add(ids, embeddings, [learnt["concepts"][key] for key in ids])
        own = own_images(node.fit)

        def compute(
            ids: list[str], embeddings: np.ndarray, concepts: list[list[str]], patients: Sequence[str] = ()
        ) -> list[list[str]]:
            barred = list(map(own, patients))
            return [
                stored(
                    Neighbour(key, round(similarity, 6), captions[key])
                    for key, similarity, by_concepts in matches
                    if similarity >= self.floor and (by_concepts is None or by_concepts >= self.concept_floor)
                )
                for matches in index.search(ids, embeddings, concepts, self.count, self.weighted, barred)
            ]

        return compute
