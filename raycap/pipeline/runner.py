"""Decides where a command's work is done: in the calling process, on Ray's tasks, or on a pool of actors."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from threading import RLock, Timer
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from uuid import uuid4

from raycap.engine import local
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.dealing import Dealer
from raycap.engine.kept_models import drop_kept, keeping
from raycap.engine.resources import Placement
from raycap.pieces import in_turn
from raycap.pipeline.applying import apply
from raycap.pipeline.local import work_here
from raycap.pipeline.lots import Done
from raycap.pipeline.stages import Pipeline
from raycap.pipeline.todo import Todo
from raycap.pipeline.worker import Worker
from raycap.pretrained import Source
from raycap.steps.core.contract import Context, Facts
from raycap.steps.core.stage import Stage

if TYPE_CHECKING:
    from raycap.engine.data import Pool

T = TypeVar("T")
Where = Literal["faster", "trial", "actors"]
"""`trial` does all its work in this process, which keeps its models for a sweep's next trial."""

FEW_SHARDS = 32
"""With more, a model goes to Ray without first being tried here."""
_SHARDS_FOR_ACTORS = 4
# Decoding a JPEG takes about 2 ms, and a GPU tags one in a twentieth of that.
_DECODERS_A_GPU = 32
_FIRST_IMAGES_ON_A_GPU = 1024
# Other jobs may need the GPUs of a pool that waits, as for one of their leases.
_IDLE_SECONDS = 60


class Runner:
    def __init__(self, runtime: Runtime, where: Where = "faster", threads: int | None = None) -> None:
        """A trial has `threads` for its models, or else as many as one worker of each step would."""
        self.runtime, self.where, self.threads = runtime, where, threads
        self.ahead: Sequence[Source] = ()
        """The models that GPUs will run next."""
        self._command, self._models = uuid4().hex, dict[Hashable, Any]()
        self._lock, self._busy, self._idle = RLock(), list[Placement](), dict["Pool", Timer]()

    def apply(self, context: Context, split: str, stage: Stage) -> Facts:
        node, pipeline = context.node, Pipeline(context.placement, stages={context.node: stage})
        pipeline.kept = {(node, split)}
        return apply(pipeline, {node: [split]}, context, self.run)[0][node, split]

    def run(self, pipeline: Pipeline, todo: Todo, on_done: Callable[[Done | None], None]) -> None:
        """`on_done` hears of finished shards, and is given None now and then while there are none."""
        if todo and (done := self._run_here(pipeline, todo, on_done)) < len(todo):
            self._models.clear()
            self.runtime.start()
            self._run_on_ray(pipeline, todo.part(done, len(todo)) if done else todo, on_done)

    def call(self, work: Callable[[], None], placement: Placement) -> None:
        """Once, with the cores of one worker."""
        if self.where == "trial" or self.runtime.is_alone:
            with local.as_a_worker("A worker"):
                return work()
        from raycap.engine.cluster.remote_calls import on_a_worker

        self.runtime.start()
        with self._room(one := replace(placement, workers=1)):
            return on_a_worker(work, one)

    def each(self, works: Sequence[Callable[[], T]]) -> Iterator[T]:
        """Does pieces of work on Ray's free cores if it is up already, and else here."""
        if len(works) > 1 and self.runtime.has_ray:
            from raycap.engine.cluster.remote_calls import on_free_cores

            with self._room(Placement(1, 1, 0)):
                yield from on_free_cores(works)
        else:
            yield from in_turn(works)

    def train(
        self, work: Callable[..., None], placement: Placement, scratch: str, restarts: int, watch: Any
    ) -> None:
        self._models.clear()
        is_small = self.where == "faster" and self.runtime.is_alone and not placement.gpus
        is_one = placement.workers == 1 and not placement.helpers
        if is_one and (is_small or self.where == "trial") and local.can_train_here():
            drop_kept()
            return local.train_here(work, watch, bool(placement.gpus))
        self.runtime.start()
        from raycap.engine.train import train_on_workers

        with self._room(placement):
            return train_on_workers(work, placement, scratch, restarts, watch)

    def close(self) -> None:
        """Ends the actors that wait for a next step."""
        for pool in list(self._idle):
            self._end(pool)

    def _run_here(self, pipeline: Pipeline, todo: Todo, on_done: Callable[[Done], None]) -> int:
        """Returns how many shards it did."""
        runtime, placement, is_few = self.runtime, pipeline.placement, len(todo) <= FEW_SHARDS
        # A cluster's head is given no images and no models.
        is_light = is_few and pipeline.is_light and runtime.may_work_here
        on_threads = pipeline.is_threaded and (runtime.is_own_machine or is_light)
        # Once Ray is up, steps run side by side on threads, which would share torch.
        in_turn = runtime.is_alone and (is_few or placement.workers == 1)
        if self.where == "actors" or not (self.where == "trial" or on_threads or in_turn):
            return 0
        with local.as_a_worker("A worker"):
            if not (on_threads or pipeline.may_reuse_models):
                self._models.clear()
            worker = Worker(pipeline, placement.workers if on_threads else 1)
            with keeping({} if on_threads else self._models):
                worker.load()
            if self.threads or not (self.where == "trial" or on_threads or placement.gpus):
                local.use_threads(self.threads or max(1, int(placement.workers * placement.cpus)))
            return work_here(worker, todo, on_done, may_stop=self.where == "faster" and not is_light)

    def _run_on_ray(self, pipeline: Pipeline, todo: Todo, on_done: Callable[[Done | None], None]) -> None:
        from raycap.engine import data
        from raycap.pipeline.hosting import Hosted

        placement = replace(pipeline.placement, workers=min(pipeline.placement.workers, len(todo)))
        if (
            not placement.gpus
            and self.where != "actors"
            and len(todo) < _SHARDS_FOR_ACTORS * placement.workers
        ):
            with self._room(placement):
                parcels = [todo.part(number, number + 1) for number in range(len(todo))]
                return data.on_tasks(Hosted(pipeline, self._command, 0), parcels, placement, on_done)
        pool = self._waiting_pool(placement, pipeline.placement.workers)
        placement = pool.placement if pool else placement
        free = self.runtime.cluster.without(placement).machines if placement.gpus and pipeline.feeds else ()
        spare = sum(machine.room(1, 0) for machine in free)
        cores = min(math.ceil(spare / placement.workers), _DECODERS_A_GPU)
        task = Hosted(replace(pipeline, ahead=self.ahead if placement.gpus else ()), self._command, cores)
        first = (
            math.ceil(_FIRST_IMAGES_ON_A_GPU / max(work.images for work in todo.works))
            if placement.gpus
            else 1
        )
        with self._room(placement):
            pool = pool or data.Pool(placement, task)
            try:
                pool.map(task, Dealer(len(todo), placement.workers, first), todo.part, on_done)
            except BaseException:
                pool.close()
                raise
            return self._keep(pool) if placement.gpus else pool.close()

    def _waiting_pool(self, wanted: Placement, most: int) -> "Pool | None":
        with self._lock:
            for pool in self._idle:
                own = pool.placement
                if replace(own, workers=wanted.workers) == wanted and wanted.workers <= own.workers <= most:
                    self._idle.pop(pool).cancel()
                    return pool
        return None

    def _keep(self, pool: "Pool") -> None:
        with self._lock:
            self._idle[pool] = timer = Timer(_IDLE_SECONDS, self._end, (pool,))
            timer.daemon = True
            timer.start()

    def _end(self, pool: "Pool") -> None:
        with self._lock:
            if timer := self._idle.pop(pool, None):
                timer.cancel()
                pool.close()

    @contextmanager
    def _room(self, placement: Placement) -> Iterator[None]:
        """Waiting pools end if they hold what this work needs."""
        with self._lock:
            self._busy.append(placement)
            if self._idle and not self.runtime.cluster.holds(
                [*self._busy, *(p.placement for p in self._idle)]
            ):
                self.close()
        try:
            yield
        finally:
            with self._lock:
                self._busy.remove(placement)
