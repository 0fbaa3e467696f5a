"""Runs a function on a Ray Train worker group, and relays its progress."""

import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import Any
from uuid import uuid4

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raycap.engine.failures import explain
from raycap.engine.group import OwnGroup, process_group
from raycap.engine.resources import Placement
from raycap.engine.runtime import NO_API_SERVER
from raycap.errors import RaycapError

Post = Callable[[Any], None]

_POLL_SECONDS = 0.5
_STOP_SECONDS = 60


class _Mailbox:
    """Holds the workers' latest news, and the driver's wish that they stop."""

    def __init__(self) -> None:
        self.news: Any = None
        self.stopped = False

    def post(self, news: Any) -> bool:
        self.news = news
        return self.stopped

    def latest(self) -> Any:
        return self.news

    def stop(self) -> None:
        self.stopped = True


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        if os.environ.get(NO_API_SERVER):
            # The cleaner works through the API server. Without one, it only delays the end by 12 seconds.
            return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]
        return list(callbacks)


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
    `restarts` times, and must pick up from its own checkpoint. `scratch` is shared storage for Ray.
    """
    mailbox = ray.remote(num_cpus=0)(_Mailbox).remote()
    shared = ray.put(work)
    for attempts_left in range(restarts, -1, -1):
        fitting = _fit_in_background(_trainer(shared, mailbox, placement, scratch))
        try:
            while not wait([fitting], _POLL_SECONDS).done:
                watch(ray.get(mailbox.latest.remote()))
        except BaseException:
            if ray.is_initialized():
                mailbox.stop.remote()
                wait([fitting], _STOP_SECONDS)
            raise
        error = fitting.exception()
        if error is None:
            return
        traceback.print_exception(error)
        failure = explain(error, "Training")
        # A worker that raises before its first step would only raise again.
        died = any(
            hasattr(each, "health_check_failure") for each in getattr(error, "worker_failures", {}).values()
        )
        worth_repeating = died or ray.get(mailbox.latest.remote()) is not None
        if type(failure) is not RaycapError or not worth_repeating or not attempts_left:
            raise failure from error


def _trainer(work: Any, mailbox: Any, placement: Placement, scratch: str) -> Any:
    from fsspec.core import url_to_fs
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    fs, path = url_to_fs(scratch)
    return _Trainer(
        _worker,
        train_loop_config={"work": work, "mailbox": mailbox, "gpu": bool(placement.gpus)},
        backend_config=OwnGroup(),
        scaling_config=ScalingConfig(
            num_workers=placement.workers,
            use_gpu=bool(placement.gpus),
            resources_per_worker={"CPU": placement.cpus, "GPU": placement.gpus},
        ),
        run_config=RunConfig(
            name=uuid4().hex,
            storage_path=path,
            storage_filesystem=PyFileSystem(FSSpecHandler(fs)),
            failure_config=FailureConfig(max_failures=0),
        ),
    )


def _fit_in_background(trainer: Any) -> "Future[None]":
    fitting: Future[None] = Future()

    def fit() -> None:
        try:
            trainer.fit()
            fitting.set_result(None)
        except BaseException as error:
            fitting.set_exception(error)

    Thread(target=fit, daemon=True).start()
    return fitting


def _worker(config: dict[str, Any]) -> None:
    posted = 0.0

    def post(news: Any) -> None:
        nonlocal posted
        if rank == 0 and time.monotonic() - posted >= _POLL_SECONDS:
            posted = time.monotonic()
            if ray.get(config["mailbox"].post.remote(news)):
                raise InterruptedError("The driver stopped this training.")

    with process_group(config["gpu"]) as rank:
        ray.get(config["work"])(post)
