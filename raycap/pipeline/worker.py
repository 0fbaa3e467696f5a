"""Reads, computes and writes at once: readers, then the models on the calling thread, then writers."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from threading import Thread
from typing import NamedTuple

from raycap.pipeline.batching import Batcher, inputs_of
from raycap.pipeline.lots import Done, Lot, Work
from raycap.pipeline.readers import Elsewhere, Readers
from raycap.pipeline.stages import Pipeline, through
from raycap.pipeline.values import leaving, on_host
from raycap.pipeline.writers import store
from raycap.pretrained import preload
from raycap.steps.core.contract import Node
from raycap.stopwatch import lap_of

# The most that a worker holds in shards that wait for the models, and again in those that wait for a writer.
_BYTES_WAITING = 2**30
# A GPU finishes 200 shards a second, and an object store takes a tenth of a second over each.
_WRITERS_FOR_A_GPU = 32
_READERS_FOR_A_GPU = 4


class Order(NamedTuple):
    work: Work
    outcome: "Future[Done]"
    """It is set once the shard is stored."""


class Worker:
    def __init__(self, pipeline: Pipeline, cores: int = 1, elsewhere: Elsewhere | None = None) -> None:
        """`cores` may decode at once: those of this process, or those that `elsewhere` reaches."""
        self.pipeline, self.on_gpu = pipeline, bool(pipeline.placement.gpus)
        self.readers, self.loaded = Readers(pipeline, elsewhere), dict[Node, Batcher]()
        # With a GPU, a reader's thread spends part of its time on the upload, while its core is free.
        self._threads = cores + _READERS_FOR_A_GPU if self.on_gpu else cores if pipeline.is_threaded else 1
        self._reader_pool = ThreadPoolExecutor(self._threads)
        self._writers = _WRITERS_FOR_A_GPU if self.on_gpu else self._threads
        self._writer_pool = ThreadPoolExecutor(self._writers)
        self._reading: dict[Future[Lot], Order] = {}
        self._writing: set[Future[None]] = set()
        self._read_bytes = self._written_bytes = _BYTES_WAITING
        self._preloading = Thread(target=preload, args=(pipeline.ahead,), daemon=True)

    def load(self) -> None:
        """Call it on the thread that will `run`, since torch keeps its state for each thread."""
        self.loaded = self.pipeline.load()
        tail = list(self.loaded) if self.pipeline.is_threaded else self.pipeline.tail()
        self._tail = [self.loaded[node] for node in tail]
        self._models = [stage for node, stage in self.loaded.items() if node not in tail]
        self.readers.use_gpu()

    def run(self, take: Callable[[], Order | None]) -> None:
        """Computes shards until `take` has none and all that it gave are with the writers.

        If one fails, so do the others that were not yet with the writers.
        """
        under_way: dict[Lot, Order] = {}
        try:
            for lot in through(self._models, self._lots(take, under_way)):
                self._hand_on(lot, under_way[lot])
                del under_way[lot]
                self._await_writers()
        except BaseException as error:
            for order in (*under_way.values(), *self._reading.values()):
                order.outcome.set_exception(error)
            for reading in self._reading:
                reading.cancel()
            self._reading.clear()
            raise

    def close(self) -> None:
        """Waits for the shards that are being read or stored."""
        self._reader_pool.shutdown(cancel_futures=True)
        self._writer_pool.shutdown()
        if self._preloading.is_alive():
            self._preloading.join()

    def _lots(self, take: Callable[[], Order | None], under_way: dict[Lot, Order]) -> Iterator[Lot]:
        self._read_ahead(take)
        while self._reading:
            # A GPU decodes a shard many times as fast as a core does, and must not wait for the core's.
            awaited = list(self._reading)[: None if self.readers.gpu else 1]
            wait(awaited, return_when=FIRST_COMPLETED)
            ready = next(filter(Future.done, awaited))
            lot = ready.result()
            under_way[lot] = self._reading.pop(ready)
            self._read_bytes = _bytes_of(lot)
            self._read_ahead(take)
            yield lot
            self._read_ahead(take)

    def _read_ahead(self, take: Callable[[], Order | None]) -> None:
        most = _fitting(self._read_bytes, 2 * self._threads if self._threads > 1 else 1)
        while len(self._reading) < most and (order := take()):
            self._reading[self._reader_pool.submit(self._read, order.work)] = order

    def _read(self, work: Work) -> Lot:
        lot = self.readers.read(work)
        # Here a shard's pixels are still in the core's cache.
        return self._finished(lot) if self.pipeline.is_threaded else lot

    def _hand_on(self, lot: Lot, order: Order) -> None:
        if not self.pipeline.is_threaded:
            self._let_go(lot, {name for each in self._tail for name in inputs_of(each.stage)})
        self._written_bytes = _bytes_of(lot)
        lot.rows = {name: rows._replace(values=leaving(rows.values)) for name, rows in lot.rows.items()}
        self._writing.add(self._writer_pool.submit(self._write, lot, order.outcome))

    def _await_writers(self) -> None:
        self._writing = {each for each in self._writing if not each.done()}
        if len(self._writing) > _fitting(self._written_bytes, self._writers):
            wait(self._writing, return_when=FIRST_COMPLETED)
        # The models have now imported all that they need, so another thread may import beside them.
        if self.pipeline.ahead and self._preloading.ident is None:
            self._preloading.start()

    def _let_go(self, lot: Lot, needed: set[str]) -> None:
        kept = {node.name for node, split in self.pipeline.kept if split == lot.work.split}
        lot.rows = {name: rows for name, rows in lot.rows.items() if name in needed or name in kept}

    def _finished(self, lot: Lot) -> Lot:
        self._let_go(lot := next(through(self._tail, [lot])), set())
        return lot

    def _write(self, lot: Lot, outcome: "Future[Done]") -> None:
        try:
            began = time.perf_counter()
            lot.rows = {name: rows._replace(values=on_host(rows.values)) for name, rows in lot.rows.items()}
            lot.spent("compute", time.perf_counter() - began)
            store(lot if self.pipeline.is_threaded else self._finished(lot), self.pipeline, self.loaded)
        except BaseException as error:
            outcome.set_exception(error)
            return
        size = min((each.sizer.size for each in self.loaded.values() if each.sizer.size), default=None)
        lap = partial(lap_of, lot.work.images, lot.phases, size)
        work, laps = lot.work, [lap()] if self.pipeline.is_timed else []
        rows = {(name, work.split): len(each.ids) for name, each in lot.rows.items() if name in work.computed}
        outcome.set_result(Done(work.images, lot.seconds, laps, Counter(rows)))


def _bytes_of(lot: Lot) -> int:
    return sum(getattr(rows.values, "nbytes", 0) for rows in lot.rows.values())


def _fitting(shard_bytes: int, most: int) -> int:
    return min(most, max(2, _BYTES_WAITING // max(1, shard_bytes)))
