"""`neighbours`: each image's most similar labelled images, with their captions.

An image never retrieves itself, a copy of itself, an image of its own patient, or one with no caption. A
useful `floor` depends on the encoder, and an image with no neighbour above it gets the plain prompt.

For new images, `predict` finds patients by DICOM headers, paths and tables, `raycap.load` by headers and
paths, and `serve` by headers. Exact and IVF search use a GPU if faiss-gpu sees one.
"""

from collections.abc import Sequence
from functools import cache, partial
from importlib.metadata import distributions

import numpy as np

from raycap.engine.resources import Placement, Resources, Work
from raycap.extras import FAISS_GPU_BUILDS
from raycap.retrieval.neighbours import Neighbour, stored
from raycap.retrieval.settings import Indexing
from raycap.steps.core.contract import Context, Facts
from raycap.steps.core.own_patient import knows_patients, own_images
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.retrieval.pool import (
    Retriever,
    copy_similarity,
    exact_index,
    on_a_worker,
    pool_captions,
    pool_rows,
)
from raycap.store.results import Result

_INDEX = "index.safetensors"


@cache
def _has_gpu_build() -> bool:
    return any(next(iter(distributions(name=name)), None) for name in FAISS_GPU_BUILDS)


class Neighbours(Retriever):
    kind = "neighbours"

    index: Indexing = Indexing()
    """How the search is indexed: exactly, or approximately for millions of images."""

    def needs(self) -> tuple[Work, Resources] | None:
        on_gpu = self.index.kind != "hnsw" and (self.resources.gpus or _has_gpu_build())
        return (self.work, self.resources) if on_gpu else super().needs()

    def fit(self, context: Context) -> Facts:
        facts = self.keep_pool(context)
        if self.index.kind != "exact":
            on_a_worker(
                context, partial(_build_index, self.index, context.node.fit, facts, context.placement.threads)
            )
        return facts

    def stage(self, site: Site) -> Stage:
        load = partial(self._load, site.node.fit, site.placement, copy_similarity(site))
        return Stage([site.node.input("embeddings")], load, reads_patients=knows_patients(site.node))

    def _load(self, fit: Result, placement: Placement, copy: float) -> Compute:
        from raycap.retrieval.approximate import opened

        captions, own = pool_captions(fit), own_images(fit)
        if self.index.kind == "exact":
            index = exact_index(fit, captions, placement.threads, copy)
        else:
            index = opened(fit.read(_INDEX), placement.threads, copy)
        if placement.gpus:
            index.to_gpu()

        def compute(ids: list[str], embeddings: np.ndarray, patients: Sequence[str] = ()) -> list[list[str]]:
            return [
                stored(
                    Neighbour(index.ids[place], round(similarity, 6), captions[index.ids[place]])
                    for place, similarity in zip(places, similarities.tolist(), strict=True)
                    if similarity >= self.floor
                )
                for places, similarities in index.search(
                    ids, embeddings, self.count, list(map(own, patients))
                )
            ]

        return compute


def _build_index(settings: Indexing, fit: Result, facts: Facts, threads: int) -> None:
    from raycap.retrieval.approximate import build

    captions = pool_captions(fit)
    fit.write(_INDEX, build(partial(pool_rows, fit, facts, captions), len(captions), settings, threads))
