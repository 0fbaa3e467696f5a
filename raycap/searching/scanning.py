"""Searches very many unit vectors on a CPU: short codes of all of them propose, and the vectors decide.

An index of cells would look at fewer. But a text is far from every image, so its matches lie in many cells.
"""

import math
from typing import Any

import faiss
import numpy as np

# FAISS adds up a byte for each part in 16 bits, so more parts could overflow.
_MOST_PARTS = 256
_CANDIDATES, _CANDIDATES_A_MATCH = 3000, 8


def coder_for(sample: np.ndarray) -> Any:
    """An empty index, which keeps at most 128 bytes of each vector that is added."""
    parts = min(width := sample.shape[1], _MOST_PARTS)
    # The rotation spreads the few large dimensions of real embeddings over all parts.
    recipe = f"RR{math.ceil(width / parts) * parts},PQ{parts}x4fs"
    coder = faiss.index_factory(width, recipe, faiss.METRIC_INNER_PRODUCT)
    coder.train(sample)
    return coder


class Scan:
    """Answers one query as a FAISS index does. It reads few of `vectors`, which may be a mapped file."""

    def __init__(self, codes: Any, vectors: np.ndarray) -> None:
        self.codes, self.vectors, self.d = codes, vectors, codes.d

    def search(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        (proposed,) = self.codes.search(queries, _CANDIDATES + _CANDIDATES_A_MATCH * count)[1]
        rows = np.sort(proposed[proposed >= 0])
        similarities = self.vectors[rows].astype(np.float32) @ queries[0]
        best = np.argsort(-similarities, kind="stable")[:count]
        return similarities[None, best], rows[None, best]
