"""Runs whole jobs in the test's own process, where a step starts in milliseconds and not in ten seconds."""

import os
from contextlib import ExitStack, contextmanager
from threading import RLock
from unittest import mock

from ray import cloudpickle

from raycap.engine.cluster.runtime import Runtime
from raycap.engine.kept_models import keeping
from raycap.engine.resources import Cluster, Machine
from raycap.pipeline.local import work_here
from raycap.pipeline.worker import Worker

# Steps run side by side on threads, and here they would share torch's random state and process group.
_ONE_STEP = RLock()


def _shipped(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


def run_in_place(runner, pipeline, todo, on_done):
    with _ONE_STEP:
        worker = Worker(_shipped(pipeline))
        with keeping({}):
            worker.load()
        work_here(worker, _shipped(todo.part(0, len(todo))), on_done, may_stop=False)


def join_alone():
    """Makes this process the only worker of a training."""
    from torch import distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)


def _train_on_workers(work, placement, scratch, restarts, watch):
    with _ONE_STEP:
        join_alone()
        _shipped(work)(watch)


@contextmanager
def without_ray():
    """Work is still pickled, as it is on its way to Ray. Training has one worker, and trials take turns."""
    alone = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "RAYCAP_IN_TRIAL": "1"}
    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, alone, GLOO_SOCKET_IFNAME="lo"))
        patches.enter_context(mock.patch.object(Runtime, "cluster", Cluster((Machine(1, 0),))))
        for in_place in ("may_work_here", "is_own_machine", "is_alone", "has_ray"):
            patches.enter_context(mock.patch.object(Runtime, in_place, False))
        patches.enter_context(mock.patch("raycap.pipeline.runner.Runner._run_on_ray", run_in_place))
        patches.enter_context(
            mock.patch("raycap.engine.cluster.remote_calls.on_a_worker", lambda work, _: _shipped(work)())
        )
        patches.enter_context(mock.patch("raycap.engine.train.train_on_workers", _train_on_workers))
        yield
