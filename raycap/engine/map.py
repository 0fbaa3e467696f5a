"""The one Ray Data runner: it works through shards on CPU tasks or on a pool of actors."""

import gc
import pickle
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from threading import Event
from typing import Any
from uuid import uuid4

import pyarrow as pa
import ray

from raycap.engine.background import in_background
from raycap.engine.cluster.lost_nodes import Shortage
from raycap.engine.cluster.runtime import Cancelled
from raycap.engine.crash_notes import few_tries
from raycap.engine.failures import explain
from raycap.engine.mapper import Item, Mapper
from raycap.engine.resources import Placement
from raycap.errors import RaycapError
from raycap.plugins.loading import with_code

_POLL_SECONDS = 1
# Ray Data takes up to 0.2 seconds to give a free worker its next shard. Only an actor can have shards
# queued, so work without a model gets actors too, from this many shards each.
_MANY_SHARDS = 8


def map_shards(
    mapper: Mapper[Item], items: Sequence[Item], placement: Placement, on_shard: Callable[[int], None]
) -> None:
    """`on_shard` gets each shard's image count as it is stored. It may raise `Cancelled`."""
    if not items:
        return
    # Ray Data goes on with whichever workers are left, but would wait forever for the last one.
    shortage, abandoned = Shortage(Placement(1, placement.cpus, placement.gpus)), Event()
    draining = in_background(lambda: _drain(_dataset(mapper, items, placement), on_shard, abandoned))
    try:
        while not wait([draining], _POLL_SECONDS).done:
            if shortage.has_lasted():
                raise shortage.error()
    finally:
        abandoned.set()
    if failure := draining.result():
        # An actor keeps its CPU or GPU for as long as anything refers to its dataset, a traceback included.
        gc.collect()
        raise failure


def _dataset(mapper: Mapper[Item], items: Sequence[Item], placement: Placement) -> Any:
    workers = min(placement.workers, len(items))
    share = len(items) // workers
    # A short queue at the end of a short step would leave other actors idle.
    queued = 4 if share >= _MANY_SHARDS else 2 if share > 2 or placement.gpus else 1
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # One block for each shard: a block is the unit that Ray hands to an actor and retries.
    dataset = ray.data.from_items(
        [{"item": pickle.dumps(item), "key": uuid4().hex} for item in items], override_num_blocks=len(items)
    )
    each_shard = {"batch_size": 1, "batch_format": "pyarrow"}
    if placement.gpus:
        # Reading runs ahead so that a GPU never waits for storage. It reserves no CPU, because the
        # actors may hold them all.
        pool = ray.data.TaskPoolStrategy(size=queued * workers)
        dataset = dataset.map_batches(
            _read, fn_args=(with_code(mapper),), compute=pool, num_cpus=0, **each_shard
        )
    if mapper.has_model or share >= _MANY_SHARDS:
        dataset = dataset.map_batches(
            _Writer,
            fn_constructor_args=(with_code(mapper),),
            compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=queued),
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            **each_shard,
        )
    else:
        pool = ray.data.TaskPoolStrategy(size=workers)
        dataset = dataset.map_batches(
            _write, fn_args=(with_code(mapper),), compute=pool, num_cpus=placement.cpus, **each_shard
        )
    return dataset


def _drain(dataset: Any, on_shard: Callable[[int], None], abandoned: Event) -> Exception | None:
    try:
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for outcome in map(pickle.loads, batch["outcome"].to_pylist()):
                if isinstance(outcome, RaycapError):
                    return outcome
                if abandoned.is_set():
                    return Cancelled()
                on_shard(outcome)
    except Cancelled:
        return Cancelled()
    except Exception as error:
        traceback.print_exc()
        return explain(error, "Ray Data").with_traceback(None)
    return None


def _attempt(batch: Any, stage: str, work: Callable[[], Any]) -> Any:
    """A column of one row, with the result or the failure. Ray Data would reduce an exception to text."""
    try:
        with few_tries(f"{stage}/{batch['key'][0].as_py()}"):
            outcome = work()
    except Exception as error:
        traceback.print_exc()
        outcome = explain(error, "A worker")
    return pa.array([pickle.dumps(outcome)], pa.large_binary())


def _cell(batch: Any, column: str) -> Any:
    value = pickle.loads(batch[column][0].as_buffer())
    if isinstance(value, RaycapError):
        raise value
    return value


def _read(batch: Any, mapper: Mapper[Any]) -> Any:
    return batch.append_column("inputs", _attempt(batch, "read", lambda: mapper.read(_cell(batch, "item"))))


class _Writer:
    def __init__(self, mapper: Mapper[Any]) -> None:
        self.mapper, self.loaded = mapper, False

    def __call__(self, batch: Any) -> Any:
        return pa.table({"outcome": _attempt(batch, "write", lambda: self._write(batch))})

    def _write(self, batch: Any) -> int:
        # Loading here, and not on construction, makes a bad model an ordinary failure of the shard.
        if not self.loaded:
            self.mapper.load()
            self.loaded = True
        item = _cell(batch, "item")
        return self.mapper.write(
            item, _cell(batch, "inputs") if "inputs" in batch.column_names else self.mapper.read(item)
        )


def _write(batch: Any, mapper: Mapper[Any]) -> Any:
    return _Writer(mapper)(batch)
