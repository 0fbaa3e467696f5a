"""Runs whole jobs in the test's own process, where a step starts in milliseconds and not in ten seconds."""

import os
from contextlib import ExitStack, contextmanager
from threading import RLock
from unittest import mock

from ray import cloudpickle

from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Cluster, Machine

# Steps run side by side on threads, and here they would share torch's random state and process group.
_ONE_STEP = RLock()


def _shipped(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


def _map_shards(mapper, items, placement, on_shard):
    with _ONE_STEP:
        mapper = _shipped(mapper)
        if items:
            mapper.load()
        for item in map(_shipped, items):
            on_shard(mapper.write(item, mapper.read(item)))


def _train_on_workers(work, placement, scratch, restarts, watch):
    from torch import distributed

    with _ONE_STEP:
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        _shipped(work)(watch)


@contextmanager
def without_ray():
    """Work is still pickled, as it is on its way to Ray. Training has one worker, and trials take turns."""
    alone = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "RAYCAP_IN_TRIAL": "1"}
    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, alone, GLOO_SOCKET_IFNAME="lo"))
        patches.enter_context(mock.patch.object(Runtime, "cluster", Cluster((Machine(1, 0),))))
        for in_place in ("may_work_here", "is_own_machine", "is_alone"):
            patches.enter_context(mock.patch.object(Runtime, in_place, False))
        patches.enter_context(mock.patch("raycap.engine.map.map_shards", _map_shards))
        patches.enter_context(mock.patch("raycap.engine.train.train_on_workers", _train_on_workers))
        yield
