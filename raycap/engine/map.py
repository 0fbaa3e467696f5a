"""The one Ray Data runner: it works through shards on a pool of actors, or on tasks if they are few."""

import gc
import pickle
import traceback
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Event, Timer
from typing import Any
from uuid import uuid4

import pyarrow as pa
import ray
from ray import cloudpickle

from raycap.engine.background import in_background
from raycap.engine.cluster.lost_nodes import Shortage
from raycap.engine.cluster.runtime import joined_cluster
from raycap.engine.crash_notes import few_tries
from raycap.engine.failures import Cancelled, explain
from raycap.engine.kept_models import keeping
from raycap.engine.mapper import Item, Mapper
from raycap.engine.resources import Placement
from raycap.errors import RaycapError
from raycap.plugins.loading import with_code

_POLL_SECONDS = 1
# Ray Data takes up to 0.2 seconds to give a free worker its next shard, and only an actor can have shards
# queued. But an actor is a new process, while tasks run in processes that earlier steps have warmed.
_MANY_SHARDS = 8
_SHARDS_FOR_ACTORS = 4
_WARM_SECONDS = 30
_FIRST_WINDOW, _SHARDS_A_WORKER = 256, 32
# Decoding a JPEG takes about 4 ms, and a GPU tags one in a fraction of a millisecond.
_DECODERS_A_GPU = 32


def map_shards(
    mapper: Mapper[Item], items: Sequence[Item], placement: Placement, on_shard: Callable[[Any], None]
) -> None:
    """`on_shard` gets what `write` returns for each shard. It may raise `Cancelled`."""
    if not (windows := _windows(len(items), placement.workers)):
        return

    def built(number: int) -> "Future[Any]":
        return in_background(lambda: [_dataset(mapper, items[windows[number]], placement)])

    ahead = built(0)
    for number in range(1, len(windows) + 1):
        holder = ahead.result()
        ahead = built(number) if number < len(windows) else ahead
        _work_through(holder, placement, on_shard)


def _windows(count: int, workers: int) -> list[slice]:
    """The driver takes a millisecond and some memory for each shard of a dataset, before any is worked on.

    So a very long step is several datasets. Each is built while the last runs, and loads the model anew.
    """
    found, start, size = [], 0, max(_FIRST_WINDOW, _SHARDS_A_WORKER * workers)
    most = 32 * size
    while start < count:
        stop = count if count - start <= 4 * size else start + size
        found.append(slice(start, stop))
        start, size = stop, min(8 * size, most)
    return found


def _work_through(holder: list[Any], placement: Placement, on_shard: Callable[[Any], None]) -> None:
    """It takes the dataset out of `holder`, so that nothing refers to it afterwards."""
    # Ray Data goes on with whichever workers are left, but would wait forever for the last one.
    shortage, abandoned = Shortage(Placement(1, placement.cpus, placement.gpus)), Event()
    draining = in_background(lambda: _drain(holder.pop(), on_shard, abandoned))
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
    share, shipped = len(items) // workers, with_code(mapper)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # One block for each shard: a block is the unit that Ray hands to an actor and retries.
    rows = [{"item": cloudpickle.dumps(item), "key": uuid4().hex} for item in items]
    dataset = ray.data.from_items(rows, override_num_blocks=len(items))
    each_shard = {"batch_size": 1, "batch_format": "pyarrow"}
    if not placement.gpus and share < (_SHARDS_FOR_ACTORS if mapper.has_model else _MANY_SHARDS):
        pool = ray.data.TaskPoolStrategy(size=workers)
        return dataset.map_batches(
            _write_warm, fn_args=(shipped, uuid4().hex), compute=pool, num_cpus=placement.cpus, **each_shard
        )
    if decoders := _decoders(mapper, Placement(workers, placement.cpus, placement.gpus)):
        pool = ray.data.TaskPoolStrategy(size=decoders)
        dataset = dataset.map_batches(_read, fn_args=(shipped,), compute=pool, num_cpus=1, **each_shard)
    # A short queue at the end of a short step would leave other actors idle.
    actors = ray.data.ActorPoolStrategy(
        size=workers,
        max_tasks_in_flight_per_actor=4 if share >= _MANY_SHARDS else 2,
        max_concurrent_calls_per_actor=2 if placement.gpus else 1,
        enable_true_multi_threading=True,
    )
    return dataset.map_batches(
        _Writer,
        fn_constructor_args=(shipped,),
        compute=actors,
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        **each_shard,
    )


def _decoders(mapper: Mapper[Any], actors: Placement) -> int:
    """How many tasks decode for the actors. On CPUs, or with no CPU to spare, the actors do it themselves."""
    if not (mapper.decodes and actors.gpus):
        return 0
    return min(int(joined_cluster().without(actors).cpus), _DECODERS_A_GPU * actors.workers)


def _drain(dataset: Any, on_shard: Callable[[Any], None], abandoned: Event) -> Exception | None:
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
    """A GPU's actor takes two calls at once, so it reads its next shard while the model works on this one."""

    def __init__(self, mapper: Mapper[Any], models: dict[Hashable, Any] | None = None) -> None:
        self.mapper, self.models, self.loaded = mapper, {} if models is None else models, False
        # torch keeps its threads, its device and its CUDA graphs' state for each thread.
        self.model_thread = ThreadPoolExecutor(1)

    def __call__(self, batch: Any) -> Any:
        return pa.table({"outcome": _attempt(batch, "write", lambda: self._read_and_write(batch))})

    def _read_and_write(self, batch: Any) -> Any:
        item = _cell(batch, "item")
        inputs = _cell(batch, "inputs") if "inputs" in batch.column_names else self.mapper.read(item)
        return self.model_thread.submit(self._write, item, inputs).result()

    def _write(self, item: Any, inputs: Any) -> Any:
        # Loading here, and not on construction, makes a bad model an ordinary failure of the shard.
        if not self.loaded:
            with keeping(self.models):
                self.mapper.load()
            self.loaded = True
        return self.mapper.write(item, inputs)


class _Warm:
    """What a task leaves in its process for the next: its step's writer, and the models that it loaded."""

    step: str | None = None
    writer: _Writer | None = None
    cooling: Timer | None = None


def _write_warm(batch: Any, mapper: Mapper[Any], step: str) -> Any:
    if _Warm.cooling:
        _Warm.cooling.cancel()
        _Warm.cooling.join()
    if _Warm.writer is None or _Warm.step != step:
        _Warm.step, _Warm.writer = step, _Writer(mapper, _Warm.writer.models if _Warm.writer else None)
    try:
        return _Warm.writer(batch)
    finally:
        _Warm.cooling = Timer(_WARM_SECONDS, _cool)
        _Warm.cooling.daemon = True
        _Warm.cooling.start()


def _cool() -> None:
    _Warm.writer = None
    gc.collect()
