"""IVF and HNSW indexes, which are built once and stored."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import faiss
import numpy as np
from safetensors.numpy import load, save

from raycap.retrieval.index import Index, units_of
from raycap.retrieval.settings import Indexing

Chunks = Callable[[], Iterable[tuple[Sequence[str], np.ndarray]]]
"""Reads the IDs and vectors a few at a time, as often as it is called."""

_POINTS_PER_CELL = 40


def build(chunks: Chunks, count: int, settings: Indexing, threads: int) -> bytes:
    width = next(iter(chunks()))[1].shape[1]
    inner: Any
    if settings.kind == "hnsw":
        inner = faiss.IndexHNSWFlat(width, settings.links, faiss.METRIC_INNER_PRODUCT)
        inner.hnsw.efConstruction, inner.hnsw.efSearch = 4 * settings.links, settings.effort
    else:
        cells = settings.cells or round(4 * count**0.5)
        stride = max(1, count // (cells * _POINTS_PER_CELL))
        sample, usable = units_of(np.concatenate([vectors[::stride].copy() for _, vectors in chunks()]))
        cells = max(1, min(cells, int(usable.sum()) // _POINTS_PER_CELL))
        inner = faiss.index_factory(width, f"IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT)
        inner.nprobe = settings.effort
        inner.train(sample[usable])
    index = Index(width, threads, inner=inner)
    for ids, vectors in chunks():
        index.add(ids, vectors)
    return save(
        {
            "index": faiss.serialize_index(inner),
            "ids": np.frombuffer(json.dumps(index.ids).encode(), np.uint8),
        }
    )


def opened(content: bytes, threads: int, copy: float) -> Index:
    arrays = load(content)
    inner = faiss.deserialize_index(arrays["index"])
    index = Index(inner.d, threads, copy, inner)
    index.ids = json.loads(arrays["ids"].tobytes())
    return index
