"""The first part of a worker: it fetches a shard's inputs, from the store and from the image files."""

import time
from collections.abc import Callable
from functools import partial
from threading import BoundedSemaphore
from typing import TYPE_CHECKING, Any

from raycap.corpus.corpus import image_content
from raycap.files import locate
from raycap.pipeline.batching import inputs_of
from raycap.pipeline.lots import FILES, PATIENTS, TEXT, Lot, Work
from raycap.pipeline.pictures import Packer
from raycap.pipeline.reading import Reading
from raycap.pipeline.stages import Pipeline
from raycap.steps.core.contract import Node
from raycap.store.shards import Rows

if TYPE_CHECKING:
    from raycap.pipeline.gpu_decoder import GpuDecoder

Elsewhere = Callable[[Callable[[], Any]], Any]
"""Calls a function in another process, on a core that no worker holds."""

# So many shards keep a GPU's decoder busy. While they are under way, other readers decode on their cores.
_FOR_THE_GPU = 5


class Readers:
    """Threads share one."""

    def __init__(self, pipeline: Pipeline, elsewhere: Elsewhere | None) -> None:
        self.pipeline, self.nodes = pipeline, pipeline.nodes
        self.elsewhere = elsewhere or (lambda work: work())
        self.gpu: GpuDecoder | None = None
        self._for_gpu = BoundedSemaphore(_FOR_THE_GPU)
        self._on_gpu = pipeline.feeds_on_gpu

    def use_gpu(self) -> None:
        """Call it once the models are loaded, since it imports torch."""
        if self._on_gpu:
            from raycap.pipeline import gpu_decoder

            self.gpu = gpu_decoder.GpuDecoder(gpu_decoder.worker_gpu())

    def read(self, work: Work) -> Lot:
        lot, pipeline = Lot(work), self.pipeline
        for node in pipeline.feeds:
            if node.name in work.computed:
                self._decode(lot, node)
        began = time.perf_counter()
        stages = (stage for node, stage in pipeline.stages.items() if node.name in work.computed)
        lot.rows |= {PATIENTS: work.patients} if work.patients else {}
        lot.rows |= {TEXT: work.text} if work.text else {}
        for name in {name for stage in stages for name in inputs_of(stage)}.difference(
            work.computed, lot.rows
        ):
            lot.rows[name] = (
                self._files(work) if name == FILES else self.nodes[name].shard(work.split, work.number).read()
            )
        lot.spent("read", time.perf_counter() - began)
        return lot

    def _files(self, work: Work) -> Rows:
        (fs, _), files = locate(self.pipeline.corpus), work.files.by_id()
        return Rows([*files], [partial(image_content, fs, next(iter(each), None)) for each in files.values()])

    def _decode(self, lot: Lot, node: Node) -> None:
        pipeline, work, began = self.pipeline, lot.work, time.perf_counter()
        feed, gpu = pipeline.feeds[node], self.gpu if node in self._on_gpu else None
        for_gpu = gpu is not None and gpu.is_sound and self._for_gpu.acquire(blocking=False)
        try:
            pictures, lot.rejects[node.name], digests, decoding = self.elsewhere(
                Reading(
                    pipeline.corpus,
                    pipeline.listed_on,
                    work.files,
                    Packer(feed, work.unit, for_gpu),
                    work.split in pipeline.undigested,
                )
            )
            pixels = gpu.pixels(pictures, feed) if gpu else pictures.pixels(feed)
        finally:
            if for_gpu:
                self._for_gpu.release()
        lot.rows[node.name], lot.digests = Rows(pictures.ids, pixels), lot.digests | digests
        seconds = time.perf_counter() - began
        lot.spent("decode", min(decoding, seconds), node.name)
        lot.spent("read", max(0, seconds - decoding), node.name)
