"""Runs one stage over a sequence of shards, in batches that may span several of them."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raycap.errors import RaycapError
from raycap.pipeline.batch_sizes import BatchSizer
from raycap.pipeline.failures import Budget, unwrapped
from raycap.pipeline.lots import FILES, PATIENTS, TEXT, Lot
from raycap.pipeline.values import concatenated, on_host
from raycap.steps.core.contract import Node
from raycap.steps.core.precisions import PrecisionNotes
from raycap.steps.core.stage import Stage
from raycap.store.shards import Rows, joined


def inputs_of(stage: Stage) -> list[str]:
    return [
        *(node.name for node in stage.inputs),
        *[FILES] * stage.reads_files,
        *[PATIENTS] * stage.reads_patients,
        *[TEXT] * bool(stage.reads_text),
    ]


@dataclass
class _Open:
    """A shard, some of whose rows the stage has yet to compute."""

    lot: Lot
    inputs: list[Rows]
    done: int = 0
    outputs: list[Any] = field(default_factory=list)

    @property
    def left(self) -> int:
        return len(self.inputs[0].ids) - self.done


class Batcher:
    """A stage with its model loaded."""

    def __init__(self, node: Node, stage: Stage, gpus: float, spans: bool, budget: Budget | None) -> None:
        self.node, self.stage, self.budget = node, stage, budget
        self.spans = spans and stage.batch is not None
        self.sizer, self.precision = BatchSizer(node.name, stage.batch, gpus), PrecisionNotes()
        with self.precision.watching():
            self.compute = stage.load()

    def through(self, lots: Iterable[Lot]) -> Iterator[Lot]:
        """The same lots in the same order, each as soon as it has this stage's rows."""
        waiting: deque[_Open] = deque()
        for lot in lots:
            is_due = self.node.name in lot.work.computed
            # An ID names an image only within its split.
            if waiting and not (is_due and lot.work.split == waiting[0].lot.work.split):
                yield from self._finished(waiting, flush=True)
            if is_due:
                waiting.append(_Open(lot, joined([lot.rows[name] for name in inputs_of(self.stage)])))
                yield from self._finished(waiting, flush=not self.spans)
            else:
                yield lot
        yield from self._finished(waiting, flush=True)

    def _finished(self, waiting: deque[_Open], flush: bool) -> Iterator[Lot]:
        """Computes every full batch. With `flush`, it computes the last, short one too."""
        while True:
            while waiting and not waiting[0].left:
                yield self._closed(waiting.popleft())
            left = sum(each.left for each in waiting)
            size = self.sizer.size or left
            if not left or (left < size and not flush):
                return
            self._compute(waiting, min(size, left))

    def _compute(self, waiting: Iterable[_Open], size: int) -> None:
        began, shares, wanted = time.perf_counter(), [], size
        for each in waiting:
            if count := min(each.left, wanted):
                shares.append((each, slice(each.done, each.done + count)))
                wanted -= count
        ids = [key for each, rows in shares for key in each.inputs[0].ids[rows]]
        if (output := self.sizer.attempt(ids, lambda: self._output(ids, shares))) is None:
            return
        if self.budget:
            self.budget.see(shares[0][0].lot.work.split, ids, output)
        seconds, start = time.perf_counter() - began, 0
        for each, rows in shares:
            count, each.done = rows.stop - rows.start, rows.stop
            each.outputs.append(output[start : (start := start + count)])
            each.lot.spent("compute", seconds * count / size, self.node.name)

    def _output(self, ids: list[str], shares: Sequence[tuple[_Open, slice]]) -> Any:
        values = [
            concatenated([each.inputs[place].values[rows] for each, rows in shares])
            for place in range(len(shares[0][0].inputs))
        ]
        output = self.compute(ids, *(values if self.stage.takes_tensors else map(on_host, values)))
        if len(output) != len(ids):
            raise RaycapError(
                f"{self.node.name}: {len(ids)} images went in, and {len(output)} rows came out."
            )
        return output

    def _closed(self, done: _Open) -> Lot:
        lot, name, ids = done.lot, self.node.name, done.inputs[0].ids
        empty: Any = [] if self.node.has_text else np.zeros(0, np.float32)
        values = concatenated(done.outputs) if ids else empty
        if self.stage.max_failures is not None:
            values, lot.failed[name], lot.skipped[name] = unwrapped(ids, values)
        lot.rows[name] = Rows(ids, values)
        return lot
