"""Exact nearest neighbours by cosine similarity, with FAISS."""

from collections.abc import Sequence

import faiss
import numpy as np

# A copy of an image has the same embedding, but for rounding that differs from batch to batch.
COPY = 1 - 2e-6
COPY_IN_BF16 = 1 - 5e-4


class Index:
    """Never returns the query itself, a copy of it, or the -1 with which FAISS pads."""

    def __init__(self, width: int, threads: int | None = None, copy: float = COPY) -> None:
        if threads:
            faiss.omp_set_num_threads(threads)
        self.flat, self.copy = faiss.IndexFlatIP(width), copy
        self.ids: list[str] = []

    def add(self, ids: Sequence[str], vectors: np.ndarray) -> None:
        """A vector that is zero or not finite has no direction, and is left out."""
        units, usable = _units(vectors)
        self.flat.add(units[usable])
        self.ids += [key for key, kept in zip(ids, usable, strict=True) if kept]

    def search(
        self, ids: Sequence[str], vectors: np.ndarray, count: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each query, up to `count` places in `self.ids` and their similarities, nearest first."""
        units, usable = _units(vectors)
        found = [(np.zeros(0, np.int64), np.zeros(0, np.float32))] * len(ids)
        short, asked = np.flatnonzero(usable) if self.ids else np.zeros(0, int), count + 4
        while len(short):
            asked = min(asked, len(self.ids))
            for row, similarities, places in zip(short, *self.flat.search(units[short], asked), strict=True):
                kept = (
                    (places >= 0)
                    & (similarities < self.copy)
                    & [self.ids[place] != ids[int(row)] for place in places]
                )
                found[row] = places[kept][:count], similarities[kept][:count]
            short = np.array(
                [row for row in short if len(found[row][0]) < count and asked < len(self.ids)], int
            )
            asked *= 4
        return found


def _units(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1)
    usable = np.isfinite(lengths) & (lengths > 0)
    return np.ascontiguousarray(vectors / np.where(usable, lengths, 1)[:, None], np.float32), usable
