"""Ray Data shards parcels of work across a pool of actors, or across tasks if there are only a few.

A pool is one dataset that lasts through many steps. Its source yields the parcels that the driver posts.
"""

import asyncio
import gc
import pickle
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any, NamedTuple, Protocol
from uuid import uuid4

import pyarrow as pa
import ray
from ray import cloudpickle

from raycap.engine.background import in_background
from raycap.engine.cluster.lost_nodes import Shortage, beside_caller, callers_node
from raycap.engine.crash_notes import few_tries
from raycap.engine.dealing import HELD, Dealer
from raycap.engine.failures import explain
from raycap.engine.ray_internals import slower_data_polls
from raycap.engine.resources import Placement
from raycap.errors import RaycapError
from raycap.plugins.loading import with_code

_POLL_SECONDS = 1
_END_SECONDS = 10
_STALLED_TICKS = 3
# Ray Data's own ten polls a second would be most of the driver's work, and long parcels do not need them.
_POLLS_A_PARCEL = 8
_EACH_PARCEL = {"batch_size": 1, "batch_format": "pyarrow"}

OnNews = Callable[[Any], None]
"""Gets what a parcel gave, and None for each second in which none ends. It may raise `Cancelled`."""


class Task(Protocol):
    """What a worker's process does with each parcel of a step. An actor calls it on several threads."""

    key: str

    def prepare(self) -> None:
        """Begin to load, and return at once."""

    def __call__(self, parcel: Any, is_repeat: bool) -> Any:
        """A parcel is repeated if its worker died."""


class _Outcome(NamedTuple):
    news: Any
    """Or a `RaycapError`, which Ray Data would reduce to text if it were raised."""
    key: str = ""
    seconds: float | None = None


def on_tasks(task: Task, parcels: Sequence[Any], placement: Placement, on_news: OnNews) -> None:
    """For short steps on CPUs. An actor is a new process, while tasks run where earlier steps did."""
    dataset = _dataset([_row(task, each) for each in parcels]).map_batches(
        lambda batch, task: _attempt(batch, lambda: task),
        fn_args=(with_code(task),),
        compute=ray.data.TaskPoolStrategy(size=placement.workers),
        num_cpus=placement.cpus,
        **_EACH_PARCEL,
    )
    outcomes = _Outcomes(dataset, placement)
    try:
        for _ in parcels:
            on_news(outcomes.next(on_news).news)
    finally:
        outcomes.is_wanted = False


class Pool:
    """Actors that keep their processes, with what they have imported, from one step to the next."""

    def __init__(self, placement: Placement, first: Task) -> None:
        self.placement, self.post = placement, beside_caller(_Post).remote()
        actors = ray.data.ActorPoolStrategy(
            size=placement.workers,
            max_tasks_in_flight_per_actor=HELD,
            max_concurrent_calls_per_actor=HELD,
            enable_true_multi_threading=True,
        )
        posted = _dataset([{"start": 0}]).map_batches(
            _posted, fn_args=(self.post,), num_cpus=0, label_selector=callers_node(), **_EACH_PARCEL
        )
        self._announce(first)
        self.outcomes = _Outcomes(
            posted.map_batches(
                ParcelWorker,
                fn_constructor_args=(self.post,),
                compute=actors,
                num_cpus=placement.cpus,
                num_gpus=placement.gpus,
                **_EACH_PARCEL,
            ),
            placement,
        )

    def map(self, task: Task, dealer: Dealer, parcel: Callable[[int, int], Any], on_news: OnNews) -> None:
        """`parcel` makes one of a range of shards. After a failure, the pool can only be closed."""
        # The post takes calls in any order, and no parcel may come before its task.
        self._announce(task)
        while not ray.wait([self._announced], timeout=_POLL_SECONDS)[0]:
            on_news(None)
        out: dict[str, tuple[dict[str, Any], int]] = {}
        stalled = 0

        def on_tick(news: None) -> None:
            nonlocal stalled
            on_news(None)
            stalled = stalled + 1 if self._are_stranded(out) else 0
            for row, _ in out.values() if stalled == _STALLED_TICKS else ():
                self.post.put.remote(row)

        with slower_data_polls() as poll_every:
            while True:
                while shards := dealer.next():
                    self.post.put.remote(row := _row(task, parcel(shards.start, shards.stop)))
                    out[row["key"]] = row, len(shards)
                if not out:
                    return
                shortest = dealer.seconds_for(min(size for _, size in out.values()))
                poll_every(min(shortest / _POLLS_A_PARCEL, _POLL_SECONDS))
                if (outcome := self.outcomes.next(on_tick)).key in out:
                    dealer.finished(out.pop(outcome.key)[1], outcome.seconds)
                    on_news(outcome.news)
                    stalled = 0

    def _are_stranded(self, keys: Iterable[str]) -> bool:
        """Ray keeps a lost node's parcels for its actor, which cannot start again while the others hold the
        cluster. Once those have nothing else to do, the parcels must be posted again."""
        joined, begun = ray.get(self.post.whereabouts.remote(list(keys)))
        alive = self.outcomes.shortage.nodes
        return bool(joined - alive and joined & alive) and alive.isdisjoint(begun)

    def _announce(self, task: Task) -> None:
        if getattr(self, "_task", None) != task.key:
            self._task = task.key
            self._announced = self.post.announce.remote(cloudpickle.dumps(with_code(task)))

    def close(self) -> None:
        """Frees the actors' CPUs and GPUs, even in the middle of a parcel."""
        self.outcomes.is_wanted = False
        if not ray.is_initialized():
            return
        with suppress(ray.exceptions.RayError):
            for actor in ray.get(self.post.close.remote(), timeout=_END_SECONDS):
                ray.kill(actor)
        wait([self.outcomes.draining], _END_SECONDS)
        ray.kill(self.post)
        # An actor that is still starting lives for as long as anything refers to its dataset.
        gc.collect()


class _Post:
    """Holds the current step's task, and the parcels that Ray Data has yet to take."""

    def __init__(self) -> None:
        self.rows: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self.task, self.actors = b"", list[Any]()
        self.nodes, self.begun = set[str](), dict[str, str]()

    async def announce(self, task: bytes) -> None:
        self.task = task

    async def current(self) -> bytes:
        return self.task

    async def join(self, actor: Any, node: str) -> None:
        self.actors.append(actor)
        self.nodes.add(node)

    async def begin(self, key: str, node: str) -> None:
        self.begun[key] = node

    async def whereabouts(self, keys: list[str]) -> tuple[set[str], set[str]]:
        """The nodes that have had an actor, and those on which any of these parcels was last begun."""
        self.begun = {key: self.begun[key] for key in keys if key in self.begun}
        return self.nodes, set(self.begun.values())

    async def put(self, row: dict[str, Any]) -> None:
        self.rows.put_nowait(row)

    async def get(self) -> dict[str, Any] | None:
        return await self.rows.get()

    async def close(self) -> list[Any]:
        self.rows.put_nowait(None)
        return self.actors


def _posted(start: Any, post: Any) -> Iterator[Any]:
    while row := ray.get(post.get.remote()):
        yield pa.Table.from_pylist([row])


class ParcelWorker:
    def __init__(self, post: Any) -> None:
        self.post, self.lock = post, Lock()
        self.task: Task | None = None
        self.last_end: float | None = None
        self.node = ray.get_runtime_context().get_node_id()
        post.join.remote(ray.get_runtime_context().current_actor, self.node)
        # A task that cannot be read fails its first parcel, where Ray Data would start the actor again.
        with suppress(Exception):
            self._task_of(None).prepare()

    def __call__(self, batch: Any) -> Any:
        self.post.begin.remote(batch["key"][0].as_py(), self.node)
        return _attempt(batch, lambda: self._task_of(batch["task"][0].as_py()), self._took)

    def _task_of(self, key: str | None) -> Task:
        with self.lock:
            if self.task is None or self.task.key != key:
                self.task, self.last_end = pickle.loads(ray.get(self.post.current.remote())), None
            return self.task

    def _took(self, arrived: float) -> float | None:
        """Parcels overlap, so each counts from the end of the one before."""
        with self.lock:
            before, self.last_end = self.last_end, time.monotonic()
            return None if before is None else self.last_end - max(before, arrived)


def _row(task: Task, parcel: Any) -> dict[str, Any]:
    return {"task": task.key, "key": uuid4().hex, "parcel": cloudpickle.dumps(parcel)}


def _dataset(rows: list[dict[str, Any]]) -> Any:
    """Each row is a block, which is the unit that Ray hands to a worker, and repeats after a crash."""
    dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    dataset.context.enable_progress_bars, dataset.context.target_max_block_size = False, 1
    # The driver keeps few parcels under way. Sharing out the cluster among them would double its work.
    dataset.context.op_resource_reservation_enabled = False
    return dataset


def _attempt(
    batch: Any, task: Callable[[], Task], took: Callable[[float], float | None] = lambda arrived: None
) -> Any:
    arrived, (row,) = time.monotonic(), batch.to_pylist()
    try:
        with few_tries(row["key"]) as is_repeat:
            # A parcel that was posted twice may still come when its step is over.
            news = own(pickle.loads(row["parcel"]), is_repeat) if (own := task()).key == row["task"] else None
        outcome = _Outcome(news, row["key"], took(arrived))
    except Exception as error:
        traceback.print_exc()
        outcome = _Outcome(explain(error, "A worker"))
    return pa.table({"outcome": [pickle.dumps(outcome)]})


class _Outcomes:
    """Runs a dataset on a thread, and hands over what comes out."""

    def __init__(self, dataset: Any, placement: Placement) -> None:
        # Ray Data goes on with whichever workers are left, but would wait forever for the last one.
        self.shortage = Shortage(Placement(1, placement.cpus, placement.gpus))
        self.queue, self.is_wanted, holder = SimpleQueue[_Outcome](), True, [dataset]
        self.draining: Future[None] = in_background(lambda: self._drain(holder.pop()))

    def _drain(self, dataset: Any) -> None:
        try:
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                if not self.is_wanted:
                    return
                for outcome in batch["outcome"].to_pylist():
                    self.queue.put(pickle.loads(outcome))
        except Exception as error:
            if self.is_wanted:
                traceback.print_exc()
                self.queue.put(_Outcome(explain(error, "Ray Data").with_traceback(None)))

    def next(self, on_news: OnNews) -> _Outcome:
        while True:
            try:
                outcome = self.queue.get(timeout=_POLL_SECONDS)
            except Empty:
                on_news(None)
                if self.shortage.has_lasted():
                    raise self.shortage.error() from None
                continue
            if isinstance(outcome.news, RaycapError):
                raise outcome.news
            return outcome
