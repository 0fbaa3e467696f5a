"""The one Ray Data runner: it works through shards on CPU tasks or on a pool of actors."""

import pickle
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import ray

from raycap.engine.failures import explain
from raycap.engine.mapper import Item, Mapper
from raycap.engine.resources import Placement


def map_shards(mapper: Mapper[Item], items: Sequence[Item], placement: Placement) -> Iterator[int]:
    """Yields each shard's image count as it is stored, in any order."""
    workers = min(placement.workers, len(items))
    if not workers:
        return
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # One block for each shard: a block is the unit that Ray hands to an actor and retries.
    dataset = ray.data.from_items(
        [{"item": pickle.dumps(item)} for item in items], override_num_blocks=len(items)
    )
    each_shard = {"batch_size": 1, "batch_format": "pyarrow"}
    if placement.gpus:
        # Reading runs ahead so that a GPU never waits for storage. It reserves no CPU, because the
        # actors may hold them all.
        pool = ray.data.TaskPoolStrategy(size=2 * workers)
        dataset = dataset.map_batches(_read, fn_args=(mapper,), compute=pool, num_cpus=0, **each_shard)
    if mapper.has_model:
        dataset = dataset.map_batches(
            _Actor,
            fn_constructor_args=(mapper,),
            compute=ray.data.ActorPoolStrategy(
                size=workers, max_tasks_in_flight_per_actor=2 if placement.gpus else 1
            ),
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            **each_shard,
        )
    else:
        pool = ray.data.TaskPoolStrategy(size=workers)
        dataset = dataset.map_batches(
            _write, fn_args=(mapper,), compute=pool, num_cpus=placement.cpus, **each_shard
        )
    try:
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from batch["images"].to_pylist()
    except Exception as error:
        traceback.print_exc()
        raise explain(error, "A worker") from error


def _read(batch: Any, mapper: Mapper[Any]) -> Any:
    import pyarrow as pa

    inputs = pickle.dumps(mapper.read(pickle.loads(batch["item"][0].as_py())))
    return batch.append_column("inputs", pa.array([inputs], pa.large_binary()))


def _write(batch: Any, mapper: Mapper[Any]) -> dict[str, list[int]]:
    item = pickle.loads(batch["item"][0].as_py())
    fetched = "inputs" in batch.column_names
    inputs = pickle.loads(batch["inputs"][0].as_buffer()) if fetched else mapper.read(item)
    return {"images": [mapper.write(item, inputs)]}


class _Actor:
    def __init__(self, mapper: Mapper[Any]) -> None:
        self.mapper, self.loaded = mapper, False

    def __call__(self, batch: Any) -> dict[str, list[int]]:
        # Loading here, and not on construction, makes a bad model an ordinary error of the task.
        if not self.loaded:
            self.mapper.load()
            self.loaded = True
        return _write(batch, self.mapper)
