"""Runs a function on a Ray Train worker group, and relays its progress."""

import logging
import os
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any
from uuid import uuid4

import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import FailureConfig, RunConfig, ScalingConfig

from raycap.engine import ray_internals
from raycap.engine.background import in_background
from raycap.engine.cluster.lost_nodes import Shortage, await_room, beside_caller
from raycap.engine.crash_notes import IN_TRIAL, free_reservation, note_reservation
from raycap.engine.failures import explain, would_recur
from raycap.engine.process_group import OwnGroup, process_group
from raycap.engine.resources import Placement
from raycap.errors import RaycapError
from raycap.files import locate
from raycap.plugins.loading import with_code

Post = Callable[[Any], None]

_POLL_SECONDS = 0.5
_STOP_SECONDS = 90

_log = logging.getLogger(__name__)


class _Mailbox:
    """Holds the workers' latest news, and the driver's wish that they stop."""

    def __init__(self) -> None:
        self.news: Any = None
        self.stopped = False

    def post(self, news: Any) -> bool:
        self.news = self.news if news is None else news
        return self.stopped

    def latest(self) -> Any:
        return self.news

    def stop(self, wish: bool) -> None:
        self.stopped = wish


def train_on_workers(
    work: Callable[[Post], None],
    placement: Placement,
    scratch: str,
    restarts: int,
    watch: Callable[[Any], None],
) -> None:
    """Run `work` on every worker, inside one torch process group.

    `watch` is called here, twice a second, with what the first worker last posted, or None. If it
    raises, the workers stop and free their resources. After a crash `work` starts again, up to
    `restarts` times, and must pick up from its own checkpoint: with fewer workers, if lost nodes are not
    replaced in time. `scratch` is shared storage for Ray.
    """
    mailbox, owner, crashes = beside_caller(_Mailbox).remote(), os.environ.get(IN_TRIAL) or uuid4().hex, 0
    config = {
        "work": ray.put(with_code(work)),
        "mailbox": mailbox,
        "gpu": bool(placement.gpus),
        "owner": owner,
    }
    while True:
        placed = await_room(placement, lambda: watch(None))
        fitting = in_background(_trainer(config, placed, scratch).fit)
        try:
            stranded = _attend(fitting, mailbox, Shortage(placed), watch)
        finally:
            if ray.is_initialized():
                free_reservation(owner)
        if (error := fitting.exception()) is None:
            return
        if stranded or ray_internals.workers_did_not_start_in_time(error):
            continue
        traceback.print_exception(error)
        failure, crashes = explain(error, "Training"), crashes + 1
        # A worker that raises before its first step would only raise again.
        died = ray_internals.a_worker_died(error)
        worth_repeating = died or (ray.get(mailbox.latest.remote()) is not None and not would_recur(error))
        if type(failure) is not RaycapError or not worth_repeating or crashes > restarts:
            raise failure from error
        cause = "A training worker died." if died else failure
        _log.warning(f"{cause}\nRestart {crashes} of {restarts}, from the last checkpoint.")


def _attend(fitting: "Future[Any]", mailbox: Any, shortage: Shortage, watch: Callable[[Any], None]) -> bool:
    """Returns once the attempt is over, and whether it was stopped for lack of nodes.

    A lost worker ends an attempt by itself. A lost helper does not: the workers wait for its answer.
    """
    stranded = False
    try:
        while not wait([fitting], _POLL_SECONDS).done:
            watch(ray.get(mailbox.latest.remote()))
            if not stranded and (stranded := shortage.has_lasted()):
                mailbox.stop.remote(True)
    except BaseException:
        if ray.is_initialized():
            mailbox.stop.remote(True)
            wait([fitting], _STOP_SECONDS)
        raise
    ray.get(mailbox.stop.remote(False))
    return stranded


class _Scratch(FSSpecHandler):
    def create_dir(self, path: str, recursive: bool) -> None:
        # An object store needs no folders. Its client would try to create a bucket that it may not look at.
        if not self.fs.async_impl:
            super().create_dir(path, recursive)


def _trainer(config: dict[str, Any], placement: Placement, scratch: str) -> Any:
    fs, path = locate(scratch)
    return ray_internals.trainer_without_cleaner()(
        _worker,
        train_loop_config=config,
        backend_config=OwnGroup(),
        scaling_config=ScalingConfig(
            num_workers=placement.workers,
            use_gpu=bool(placement.gpus),
            resources_per_worker={"CPU": placement.cpus, "GPU": placement.gpus},
        ),
        run_config=RunConfig(
            name=uuid4().hex,
            storage_path=path,
            storage_filesystem=PyFileSystem(_Scratch(fs)),
            # Ray would ask for the same workers again and again, whatever nodes are left.
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),
        ),
    )


def _worker(config: dict[str, Any]) -> None:
    """The work has a thread of its own, so that it can be stopped while it waits for a lost peer."""
    news: deque[Any] = deque([None], maxlen=1)

    def work() -> None:
        with process_group(config["gpu"]):
            ray.get(config["work"])(news.append)

    if ray.train.get_context().get_world_rank() > 0:
        work()
        return
    note_reservation(config["owner"])
    working = in_background(work)
    while not wait([working], _POLL_SECONDS).done:
        if ray.get(config["mailbox"].post.remote(news[0])):
            raise InterruptedError("The driver stopped this training.")
    if working.exception():
        ray.get(config["mailbox"].post.remote(news[0]))
    working.result()
