"""DS4DH's cluster RAG: retrieval within the topics of an image's concepts."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from raycap.retrieval.index import Index, units_of

FALLBACK = 0
_RANK_OFFSET = 60


def cluster(vectors: Mapping[str, np.ndarray], distance: float) -> dict[str, int]:
    """Each concept's topic, from 1: Ward's clusters, cut at a Euclidean distance."""
    if len(vectors) < 2:
        return dict.fromkeys(vectors, 1)
    tree = linkage(np.array(list(vectors.values()), np.float64), "ward")
    return dict(zip(vectors, fcluster(tree, distance, "distance").tolist(), strict=True))


class Match(NamedTuple):
    id: str
    similarity: float
    concept_similarity: float | None
    """The cosine of the two images' concept centroids, where both have one."""


class TopicIndex:
    """An image is in the index of each of its concepts' topics, or else in the fallback."""

    def __init__(
        self, topics: Mapping[str, int], vectors: Mapping[str, np.ndarray], new_index: Callable[[], Index]
    ) -> None:
        self.topics, self.vectors = topics, vectors
        self.indexes: dict[int, Index] = defaultdict(new_index)
        self.concepts: dict[str, Sequence[str]] = {}

    def _topics_of(self, concepts: Sequence[str]) -> set[int]:
        return {self.topics[cui] for cui in concepts if cui in self.topics}

    def add(self, ids: Sequence[str], embeddings: np.ndarray, concepts: Sequence[Sequence[str]]) -> None:
        self.concepts |= dict(zip(ids, concepts, strict=True))
        for topic, rows in _rows_by_topic([self._topics_of(own) or {FALLBACK} for own in concepts]).items():
            self.indexes[topic].add([ids[row] for row in rows], embeddings[rows])

    def search(
        self,
        ids: Sequence[str],
        embeddings: np.ndarray,
        concepts: Sequence[Sequence[str]],
        count: int,
        weighted: bool = False,
        barred: Sequence[Container[str]] = (),
    ) -> list[list[Match]]:
        """The `count` best by reciprocal rank fusion of each topic's `count` nearest, and the fallback's.

        `weighted` multiplies each fused score by both similarities, where the concepts' is known. A query
        with no topic that holds an image gets its nearest of all.
        """
        own = [self._topics_of(each) & self.indexes.keys() for each in concepts]
        asked = [
            (topics | {FALLBACK}) & self.indexes.keys() if topics else set(self.indexes) for topics in own
        ]
        fused: list[dict[str, float]] = [defaultdict(float) for _ in ids]
        cosines: list[dict[str, float]] = [{} for _ in ids]
        for topic, rows in sorted(_rows_by_topic(asked).items()):
            index = self.indexes[topic]
            found = index.search(
                [ids[row] for row in rows], embeddings[rows], count, barred and [barred[row] for row in rows]
            )
            for row, (places, similarities) in zip(rows, found, strict=True):
                for rank, (place, similarity) in enumerate(zip(places, similarities.tolist(), strict=True)):
                    fused[row][index.ids[place]] += 1 / (_RANK_OFFSET + rank) if own[row] else 0
                    cosines[row][index.ids[place]] = similarity
        return [self._ranked(*each, weighted)[:count] for each in zip(fused, cosines, concepts, strict=True)]

    def _ranked(
        self, fused: Mapping[str, float], cosines: Mapping[str, float], cuis: Sequence[str], weighted: bool
    ) -> list[Match]:
        def rank(match: Match) -> tuple[float, float]:
            weights = [max(each, 0) for each in match[1:] if weighted and each is not None]
            return -round(fused[match.id] * prod(weights), 12), -match.similarity

        matches = (
            Match(key, cosines[key], self._concept_similarity(cuis, self.concepts[key])) for key in fused
        )
        return sorted(matches, key=rank)

    def _concept_similarity(self, *sides: Sequence[str]) -> float | None:
        known = [[self.vectors[cui] for cui in sorted(set(side)) if cui in self.vectors] for side in sides]
        if not all(known):
            return None
        (one, other), _ = units_of(np.array([np.mean(each, 0) for each in known]))
        return float(one @ other)


def _rows_by_topic(topics: Sequence[set[int]]) -> dict[int, list[int]]:
    rows = defaultdict(list)
    for row, own in enumerate(topics):
        for topic in own:
            rows[topic].append(row)
    return rows
