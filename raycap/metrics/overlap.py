"""Metrics that are the F1 of two sets drawn from the texts: of words, or of concepts."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

import numpy as np

from raycap.metrics.scorer import Scorer

REMEMBERED_TEXTS = 2**14


def f_measure(hits: np.ndarray, predicted: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """0 where nothing is shared, even between two empty sets."""
    precision, recall = hits / np.maximum(predicted, 1), hits / np.maximum(gold, 1)
    return 2 * precision * recall / np.where(hits > 0, precision + recall, 1)


class Overlap(Scorer):
    def __init__(self, items_in: Callable[[str], frozenset[Hashable]]) -> None:
        self.items_in = lru_cache(REMEMBERED_TEXTS)(items_in)

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        pairs = zip(map(self.items_in, captions), map(self.items_in, references), strict=True)
        counts = np.array([(len(own & true), len(own), len(true)) for own, true in pairs]).reshape(-1, 3)
        return f_measure(*counts.T)[None]

    def table(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        """Every intersection at once, as a product of two matrices of presence."""
        own, true = ([self.items_in(text) for text in side] for side in (captions, references))
        shared = frozenset().union(*own) & frozenset().union(*true)
        column = {item: index for index, item in enumerate(shared)}

        def presence(sets: list[frozenset[Hashable]]) -> np.ndarray:
            matrix = np.zeros((len(sets), len(column)), np.float32)
            for row, items in enumerate(sets):
                matrix[row, [column[item] for item in items & shared]] = 1
            return matrix

        hits = (presence(own) @ presence(true).T).astype(float)
        return f_measure(hits, np.array([[len(each)] for each in own]), np.array([*map(len, true)]))[None]
