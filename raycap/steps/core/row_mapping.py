"""Applies a function to every row of some splits, skipping the shards that are stored already."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from raycap.engine.mapper import LazyItems, Mapper
from raycap.engine.resources import Placement, Resources, Work
from raycap.errors import InputError
from raycap.settings import SPEED_ONLY, Precision, ServingPrecision
from raycap.steps.core.batching import Batches
from raycap.steps.core.contract import Compute, Context, Facts, Node, RayStep, Stage
from raycap.steps.core.precisions import PrecisionNotes, chose
from raycap.steps.core.timed_mapper import Timed
from raycap.store.shards import Rows, Shard

if TYPE_CHECKING:
    from raycap.models.devices import Device


class InferenceStep(RayStep):
    work: ClassVar[Work] = "inference"

    precision: Precision = "auto"
    """The model's number format. `auto` is bf16 on a GPU that has it, and fp32 elsewhere. `native` also
    takes bf16 on a CPU that has it."""
    batch_size: Annotated[int | None, SPEED_ONLY] = Field(None, ge=1)
    """How many images the model takes at once. The default depends on the step and the device."""

    def may_be_bf16(self, placement: Placement) -> bool:
        return self.precision in ("bf16", "native") or (self.precision == "auto" and bool(placement.gpus))

    def batch(self, placement: Placement, on_cpu: int) -> int:
        return self.batch_size or (128 if placement.gpus else on_cpu)


class Int8Step(InferenceStep):
    """A step whose model also runs in 8-bit integers."""

    precision: ServingPrecision = "auto"  # type: ignore[assignment]
    """The model's number format. `auto` is bf16 on a GPU that has it, and fp32 elsewhere. `native` also
    takes bf16 on a CPU that has it. `int8` keeps the step on CPUs, where it is faster, and changes the
    results a little."""

    def needs(self) -> tuple[Work, Resources] | None:
        if self.precision != "int8":
            return super().needs()
        return self.work, self.resources.model_copy(update={"gpus": 0})


def worker_device(placement: Placement, precision: ServingPrecision) -> "Device":
    """Call it on the worker."""
    import torch

    from raycap.models.devices import Device

    torch.set_num_threads(placement.threads)
    device = Device.choose(bool(placement.gpus), precision)
    chose(device.precision)
    return device


class ShardWork(NamedTuple):
    inputs: list[Shard]
    output: Shard
    images: int
    split: str = ""


@dataclass
class ShardReader(Mapper[ShardWork]):
    """Gives `write` the rows of each input, lined up."""

    build: Callable[[], Compute]
    batches: Batches

    @property
    def batch_size(self) -> int | None:
        return self.batches.size if self.has_model else None

    def load(self) -> None:
        self.precision = PrecisionNotes()
        with self.precision.watching():
            self.compute = self.build()

    def store(self, output: Shard, rows: Rows) -> None:
        self.precision.leave_in(output.folder)
        output.write(rows)

    def read(self, item: ShardWork) -> list[Rows]:
        return join([shard.read() for shard in item.inputs])


@dataclass
class _RowMapper(ShardReader):
    has_model: bool
    threaded: bool

    def write(self, item: ShardWork, inputs: list[Rows]) -> int:
        self.store(item.output, computed_rows(self.batches, self.compute, inputs, item.output.is_text))
        return item.images


def computed_rows(batches: Batches, compute: Compute, inputs: Sequence[Rows], is_text: bool) -> Rows:
    outputs = [output for _, output in batches.map(compute, inputs)]
    if is_text:
        return Rows(inputs[0].ids, list(chain(*outputs)))
    return Rows(inputs[0].ids, np.concatenate(outputs) if outputs else np.zeros(0, np.float32))


def join(inputs: Sequence[Rows]) -> list[Rows]:
    """Line up by ID, keeping the images that every input has. One that is missing was rejected."""
    shared = set(inputs[0].ids).intersection(*(rows.ids for rows in inputs[1:]))
    ids = [key for key in inputs[0].ids if key in shared]
    return [rows if rows.ids == ids else rows.take(ids) for rows in inputs]


def map_rows(
    context: Context,
    splits: Sequence[str],
    inputs: Sequence[Node],
    build: Callable[[], Compute],
    batch_size: int | None = None,
    facts: Facts | None = None,
    threaded: bool = False,
) -> dict[str, Facts]:
    """With a `batch_size`, `build` loads a model, once in each worker. For `threaded`, see `Mapper`."""
    threaded = threaded or context.node.step.follows
    if context.on_stage:
        context.node.promised = facts or {}
        context.on_stage(Stage(inputs, build, batch_size, threaded=threaded))
    else:
        batches = Batches(context.node.name, batch_size or context.shard_size)
        mapper = _RowMapper(build, batches, batch_size is not None, threaded)
        run_missing(context, splits, mapper, paired_with(context, splits, inputs))
    return {split: facts or {} for split in splits}


def paired_with(
    context: Context, splits: Sequence[str], inputs: Sequence[Node]
) -> Callable[[str, Shard], ShardWork]:
    """From a shard to write, to the work that makes it of the inputs' shards of the same number."""
    sources = {split: [node.shards(split) for node in inputs] for split in splits}

    def work(split: str, output: Shard) -> ShardWork:
        shards = [source[output.number] for source in sources[split]]
        return ShardWork(shards, output, len(context.shard_ids(split, output.number)), split)

    return work


def map_items(
    context: Context, mapper: Mapper[Any], items: Sequence[Any], on_item: Callable[[int], None]
) -> None:
    if on_lap := context.on_lap:

        def on_timed(lap: Any) -> None:
            on_lap(lap)
            on_item(lap.images)

        timed = Timed(mapper, context.node.step.yields == "pixels")
        context.runner.map(timed, items, context.placement, on_timed)
    else:
        context.runner.map(mapper, items, context.placement, on_item)


def run_missing(
    context: Context, splits: Sequence[str], mapper: Mapper[Any], work: Callable[[str, Shard], Any]
) -> None:
    node, items, done = context.node, [], 0
    for split in splits:
        stored = node.rows[split].names()
        for shard in node.shards(split):
            if shard.name in stored:
                done += len(context.shard_ids(split, shard.number))
            else:
                items.append((split, shard))
    total = sum(len(context.corpus.splits[split].ids) for split in splits)
    with context.counting(total) as meter:

        def on_shard(images: int) -> None:
            nonlocal done
            meter.update(done := done + images)
            context.stop_if_cancelled()

        map_items(context, mapper, LazyItems(work, items), on_shard)
    require_written(context, splits)


def require_written(context: Context, splits: Sequence[str]) -> None:
    node = context.node
    for split in splits:
        if not node.rows[split].names() >= {shard.name for shard in node.shards(split)}:
            raise InputError(
                f"Workers wrote to {context.store.address}, but their files are not there. On several nodes, "
                "--out (or --store) must be a shared file system or an object store."
            )
