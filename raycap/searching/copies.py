"""Groups the thumbnails that show the same picture.

An index of their coarse edges proposes a few candidates for each, and the fine edges decide.
"""

import math
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import Any

import faiss
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raycap.retrieval.index import on_gpus
from raycap.retrieval.thumbnails import SIDE, edges_of

SIMILARITY = 0.95
"""Among 900 of ROCO's images, different ones reached 0.77, and 99% of their copies were above 0.97."""
_COARSE = 8
# A copy's coarse edges are nearly always more alike than its fine ones. This allows for the exceptions.
_SLACK = 0.02
_CANDIDATES = 8
EXACT_UP_TO = 20_000
_PROBES, _POINTS_PER_CELL = 4, 40
_QUERIES, _PICTURES = 2**14, 2**8


def groups_of(
    thumbnails: np.ndarray, similarity: float = SIMILARITY, on_done: Callable[[int], None] = lambda done: None
) -> list[np.ndarray]:
    """The rows of each group of two or more, in order. A copy of a copy is in the same group."""
    firsts: dict[bytes, int] = {}
    rows = np.arange(len(thumbnails))
    twins = np.array(
        [
            firsts.setdefault(blake2b(each, digest_size=12).digest(), row)
            for row, each in enumerate(thumbnails)
        ]
    )
    links, due = [np.stack([rows, twins])], rows[twins == rows]
    del firsts
    while True:
        found, crowded = _links(thumbnails, due, similarity, on_done)
        links.append(found)
        ends = np.hstack(links)
        labels = connected_components(coo_array((np.ones(ends.shape[1], bool), ends), (len(rows),) * 2))[1]
        # Where all of a row's candidates were copies, they may have hidden more. One of each group goes on.
        due, on_done = crowded[np.unique(labels[crowded], return_index=True)[1]], lambda done: None
        if len(due) < 2:
            break
    grouped = rows[np.bincount(labels)[labels] > 1]
    grouped = grouped[np.argsort(labels[grouped], kind="stable")]
    groups = np.split(grouped, np.flatnonzero(np.diff(labels[grouped])) + 1) if len(grouped) else []
    return sorted(groups, key=lambda group: group[0])


def _links(
    thumbnails: np.ndarray, rows: np.ndarray, similarity: float, on_done: Callable[[int], None]
) -> tuple[np.ndarray, np.ndarray]:
    """(2, pairs) of copies among these rows, and the rows that had no candidate but copies."""
    keys = np.concatenate([_coarse_edges(thumbnails[part]) for part in _parts(rows, _PICTURES)])
    index = _index_of(keys)
    links = []
    for places in _parts(np.arange(len(rows)), _QUERIES):
        nearness, found = index.search(keys[places], _CANDIDATES + 1)
        query, rank = np.nonzero(
            (found >= 0) & (found != places[:, None]) & (nearness >= similarity - _SLACK)
        )
        for pairs in _parts(np.stack([rows[places[query]], rows[found[query, rank]]], 1), _PICTURES):
            one, other = (edges_of(thumbnails[side]) for side in pairs.T)
            links.append(pairs[np.einsum("ij,ij->i", one, other) >= similarity])
        on_done(len(thumbnails) - len(rows) + int(places[-1]) + 1)
    ends = np.concatenate([np.empty((0, 2), int), *links]).T
    return ends, np.flatnonzero(np.bincount(ends[0]) >= _CANDIDATES)


def _index_of(keys: np.ndarray) -> Any:
    """A large one looks only in the cells that are nearest to a query."""
    index: Any = faiss.IndexFlatIP(keys.shape[1])
    if len(keys) > EXACT_UP_TO:
        recipe = f"IVF{2 * math.isqrt(len(keys))},Flat"
        index = faiss.index_factory(keys.shape[1], recipe, faiss.METRIC_INNER_PRODUCT)
        index.nprobe, index.cp.min_points_per_centroid = _PROBES, 1
        index.cp.max_points_per_centroid = _POINTS_PER_CELL
        index.train(keys)
    (index := on_gpus(index)).add(keys)
    return index


def _coarse_edges(thumbnails: np.ndarray) -> np.ndarray:
    blocks = thumbnails.reshape(-1, _COARSE, SIDE // _COARSE, _COARSE, SIDE // _COARSE)
    return edges_of(blocks.sum(2, np.uint16).sum(3, np.uint16))


def _parts(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
