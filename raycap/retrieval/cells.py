"""An index of unit vectors, which looks only in the cells nearest to a query. A small one is exact."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import faiss
import numpy as np

EXACT_UP_TO = 20_000
_POINTS_PER_CELL = 40


def index_of(chunks: Callable[[], Iterable[np.ndarray]], count: int, width: int, codes: str = "Flat") -> Any:
    """`chunks` gives about `count` vectors a few at a time, each time that it is called.

    `codes` is FAISS's name for how a large index holds them.
    """
    index: Any = faiss.IndexFlatIP(width)
    if count > EXACT_UP_TO:
        cells, random = math.isqrt(count), np.random.default_rng(0)
        share = cells * _POINTS_PER_CELL / count
        sample = np.concatenate([each[random.random(len(each)) < share] for each in chunks()])
        index = faiss.index_factory(width, f"IVF{cells},{codes}", faiss.METRIC_INNER_PRODUCT)
        index.cp.min_points_per_centroid = 1
        index.train(sample)
    for vectors in chunks():
        index.add(vectors)
    return index


def ready(index: Any, probes: int) -> Any:
    """The index, set to look in so many cells, and on the GPUs that faiss-gpu sees, if any."""
    if isinstance(index, faiss.IndexIVF):
        index.nprobe = min(probes, index.nlist)
    return faiss.index_cpu_to_all_gpus(index) if faiss.get_num_gpus() else index
