"""`neighbours`: each image's most similar labelled images, with their captions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import distributions

import numpy as np

from raycap.engine.mapper import Mapper
from raycap.engine.resources import Placement, Resources, Work
from raycap.extras import FAISS_GPU_BUILDS
from raycap.retrieval.neighbours import Neighbour, stored
from raycap.retrieval.settings import Indexing
from raycap.steps.core.contract import Compute, Context, Facts, streamed
from raycap.steps.core.row_mapping import map_items, map_rows
from raycap.steps.retrieval.pool import Retriever, copy_similarity, exact_index, pool_captions, pool_rows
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
            builder = _Builder(self.index, facts, context.placement.threads)
            map_items(context, builder, [context.node.fit], lambda images: context.stop_if_cancelled())
        return facts

    @streamed
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        node = context.node
        build = partial(self._load, node.fit, context.placement, copy_similarity(node))
        return map_rows(context, splits, [node.input("embeddings")], build, context.shard_size)

    def _load(self, fit: Result, placement: Placement, copy: float) -> Compute:
        from raycap.retrieval.approximate import opened

        captions = pool_captions(fit)
        if self.index.kind == "exact":
            index = exact_index(fit, captions, placement.threads, copy)
        else:
            index = opened(fit.read(_INDEX), placement.threads, copy)
        if placement.gpus:
            index.to_gpu()

        def compute(ids: list[str], embeddings: np.ndarray) -> list[list[str]]:
            return [
                stored(
                    Neighbour(index.ids[place], round(similarity, 6), captions[index.ids[place]])
                    for place, similarity in zip(places, similarities.tolist(), strict=True)
                    if similarity >= self.floor
                )
                for places, similarities in index.search(ids, embeddings, self.count)
            ]

        return compute


@dataclass
class _Builder(Mapper[Result]):
    settings: Indexing
    facts: Facts
    threads: int
    has_model = False

    def read(self, item: Result) -> None:
        return None

    def write(self, item: Result, inputs: None) -> int:
        from raycap.retrieval.approximate import build

        captions = pool_captions(item)
        item.write(
            _INDEX,
            build(partial(pool_rows, item, self.facts, captions), len(captions), self.settings, self.threads),
        )
        return len(captions)
