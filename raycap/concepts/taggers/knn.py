"""Tags an image with the concepts of its nearest training images."""

from collections.abc import Sequence

import numpy as np

from raycap.corpus.columnar.unknown import unknown_in

Neighbours = tuple[np.ndarray, np.ndarray]
"""One image's neighbours: their numbers, and their cosine similarities."""


def neighbour_scores(
    found: Sequence[Neighbours],
    labels: Sequence[Sequence[int]],
    concepts: int,
    temperature: float | None = None,
) -> np.ndarray:
    """The share of neighbours with each concept. A temperature weights them by a softmax of similarity.

    A neighbour has no vote on a concept that is unknown for it.
    """
    scores = np.zeros((len(found), concepts))
    for row, (numbers, similarities) in zip(scores, found, strict=True):
        if len(numbers):
            weights = np.exp((similarities - similarities.max()) / (temperature or np.inf), dtype=np.float64)
            for number, weight in zip(numbers, weights / weights.sum(), strict=True):
                row[list(labels[number])] += weight
            if unknown := list(set().union(*(unknown_in(labels[number]) for number in numbers))):
                votes = [[each not in unknown_in(labels[number]) for number in numbers] for each in unknown]
                row[unknown] /= np.maximum(np.array(votes) @ weights / weights.sum(), np.finfo(float).tiny)
    return scores.astype(np.float32)
