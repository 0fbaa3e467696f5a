"""Keeps a worker in one of Ray's processes, which is handed parcels of shards on several threads."""

import gc
import sys
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from threading import Timer
from typing import Any
from uuid import uuid4

from raycap.engine.kept_models import keeping
from raycap.engine.spare_cores import SpareCores
from raycap.pipeline.lots import Done, Work
from raycap.pipeline.reading import Reading
from raycap.pipeline.stages import Pipeline
from raycap.pipeline.todo import Todo
from raycap.pipeline.worker import Order, Worker

_WARM_SECONDS = 30
# torch gives up the interpreter lock at each operation. By default, a busy thread then keeps it for 5 ms.
_SWITCH_SECONDS = 1e-4


@dataclass
class Hosted:
    """A pipeline, as the engine's `Task`."""

    pipeline: Pipeline
    command: str
    """Models are kept only within a command, since the next may have trained them anew."""
    spare_cores: int
    """How many cores elsewhere decode for each worker."""
    key: str = field(default_factory=lambda: uuid4().hex)

    def prepare(self) -> None:
        _host.thread.submit(_host.worker_for, self)

    def __call__(self, parcel: Todo, is_repeat: bool) -> Done:
        return _host.work_through(self, parcel, is_repeat)


class _Inbox:
    """The shards of one pipeline that its worker has yet to take. After a failure, they all fail."""

    def __init__(self) -> None:
        self.orders: deque[Order] = deque()
        self.error: BaseException | None = None

    def put(self, work: Work) -> "Future[Done]":
        self.orders.append(order := Order(work, Future()))
        order.outcome.add_done_callback(self._note)
        return order.outcome

    def _note(self, outcome: "Future[Done]") -> None:
        self.error = self.error or outcome.exception()

    def take(self) -> Order | None:
        while self.orders and self.error:
            self.orders.popleft().outcome.set_exception(self.error)
        return self.orders.popleft() if self.orders else None


class _Host:
    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        """The models' own. Only it touches `worker` and takes from an inbox."""
        self.models: dict[Hashable, Any] = {}
        self.worker: Worker | None = None
        self.command = self.key = ""
        self.inboxes: dict[str, _Inbox] = {}
        self.last: object = None
        """Stands for the latest parcel."""

    def work_through(self, task: Hosted, parcel: Todo, is_repeat: bool) -> Done:
        done, inbox, outcomes = Done(), self.inboxes.setdefault(task.key, _Inbox()), []
        self.last = mark = object()
        for work in parcel:
            if is_repeat and _is_stored(task.pipeline, work):
                done.images += work.images
            else:
                outcomes.append(inbox.put(work))
        self.thread.submit(self._run, task, inbox)
        wait(outcomes)
        if not task.pipeline.placement.gpus:
            # A task's process stays with Ray, and would hold the last model for good.
            cooling = Timer(_WARM_SECONDS, self.thread.submit, (self._cool, mark))
            cooling.daemon = True
            cooling.start()
        for outcome in outcomes:
            done.add(outcome.result())
        return done

    def worker_for(self, task: Hosted) -> Worker:
        if self.worker is None or self.key != task.key:
            self._drop(with_models=self.command != task.command or not task.pipeline.may_reuse_models)
            if task.pipeline.placement.gpus:
                sys.setswitchinterval(_SWITCH_SECONDS)
            spare = SpareCores() if task.spare_cores else None
            if spare:
                spare.warm(task.spare_cores, (Reading, list(task.pipeline.feeds.values())))
            worker = Worker(task.pipeline, task.spare_cores or task.pipeline.placement.threads, spare)
            with keeping(self.models):
                worker.load()
            self.worker, self.key, self.command = worker, task.key, task.command
        return self.worker

    def _run(self, task: Hosted, inbox: _Inbox) -> None:
        try:
            if inbox.orders and not inbox.error:
                self.worker_for(task).run(inbox.take)
        except BaseException as error:
            inbox.error = inbox.error or error
        if inbox.error:
            inbox.take()

    def _cool(self, mark: object) -> None:
        if self.last is mark:
            self._drop(with_models=True)

    def _drop(self, with_models: bool) -> None:
        if with_models:
            self.models.clear()
        if self.worker is not None:
            self.worker.close()
            self.worker = None
            gc.collect()


def _is_stored(pipeline: Pipeline, work: Work) -> bool:
    """A worker that died may have finished some shards of its parcel."""
    kept = [node.shard(work.split, work.number) for node, split in pipeline.kept if split == work.split]
    noted = (pipeline.nodes[name].shard(work.split, work.number) for name in work.unnoted)
    return all(shard.folder.exists(shard.name) for shard in kept) and all(
        shard.folder.exists(shard.rejects_name) for shard in noted
    )


_host = _Host()
