"""Nearest neighbours by cosine similarity, with FAISS."""

import sys
from collections.abc import Container, Sequence
from typing import Any

import faiss
import numpy as np

# A copy of an image has the same embedding, but for rounding that differs from batch to batch.
COPY = 1 - 2e-6
COPY_IN_BF16 = 1 - 5e-4
# A new image may have the name of a pool image, so the same ID counts only with nearly the same embedding.
_ITSELF = 1 - 1e-3
_MOST_ON_GPU = 2048


class Index:
    """Never returns the query itself, a copy of it, or the -1 with which FAISS pads."""

    def __init__(self, width: int, threads: int | None = None, copy: float = COPY, inner: Any = None) -> None:
        """Exact, unless `inner` is another FAISS index."""
        if threads:
            faiss.omp_set_num_threads(threads)
        self.flat, self.copy = inner or faiss.IndexFlatIP(width), copy
        self.ids: list[str] = []
        self.most = sys.maxsize

    def add(self, ids: Sequence[str], vectors: np.ndarray) -> None:
        """A vector that is zero or not finite has no direction, and is left out."""
        units, usable = units_of(vectors)
        self.flat.add(units[usable])
        self.ids += [key for key, kept in zip(ids, usable, strict=True) if kept]

    def to_gpu(self) -> None:
        """Move to the GPUs that faiss-gpu sees, if any. HNSW has no form for them."""
        if faiss.get_num_gpus() and not isinstance(self.flat, faiss.IndexHNSW):
            self.flat, self.most = on_gpus(self.flat), _MOST_ON_GPU

    def search(
        self, ids: Sequence[str], vectors: np.ndarray, count: int, barred: Sequence[Container[str]] = ()
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each query, up to `count` places in `self.ids` and their similarities, nearest first.

        `barred` has for each query the IDs that it may not find.
        """
        units, usable = units_of(vectors)
        found = [(np.zeros(0, np.int64), np.zeros(0, np.float32))] * len(ids)
        short, asked = np.flatnonzero(usable) if self.ids else np.zeros(0, int), count + 4
        most = min(len(self.ids), self.most)
        while len(short):
            asked, again = min(asked, most), []
            for row, similarities, places in zip(short, *self.flat.search(units[short], asked), strict=True):
                same_id = np.array([self.ids[place] == ids[int(row)] for place in places])
                kept = (places >= 0) & (similarities < np.where(same_id, _ITSELF, self.copy))
                if barred and (own := barred[int(row)]):
                    kept &= np.array([self.ids[place] not in own for place in places])
                found[row] = places[kept][:count], similarities[kept][:count]
                # Padding shows that an approximate search has nothing more to give.
                if kept.sum() < count and asked < most and places[-1] >= 0:
                    again.append(row)
            short, asked = np.array(again, int), 4 * asked
        return found


def on_gpus(index: Any) -> Any:
    """The index on the GPUs that faiss-gpu sees, or else as it is."""
    return faiss.index_cpu_to_all_gpus(index) if faiss.get_num_gpus() else index


def units_of(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1)
    usable = np.isfinite(lengths) & (lengths > 0)
    return np.ascontiguousarray(vectors / np.where(usable, lengths, 1)[:, None], np.float32), usable
