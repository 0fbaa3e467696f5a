"""A function of rows, served by actors of its own to any worker."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import ray

from raycap.engine.failures import explain
from raycap.engine.resources import Placement
from raycap.errors import RaycapError
from raycap.plugins.loading import with_code

_RESTARTS = 3


class _Server:
    def __init__(self, build: Callable[[], Callable[..., np.ndarray]]) -> None:
        self.build = build

    @cached_property
    def function(self) -> Callable[..., np.ndarray]:
        return self.build()

    def call(self, *columns: Sequence[Any]) -> np.ndarray | RaycapError:
        try:
            return self.function(*columns)
        except Exception as error:
            traceback.print_exc()
            return explain(error, "An actor")


@dataclass
class Pool:
    """Takes columns of equal length, and spreads their rows over the actors."""

    actors: list[Any]

    def __call__(self, *columns: Sequence[Any]) -> np.ndarray:
        size = -(-len(columns[0]) // len(self.actors))
        calls = [
            actor.call.remote(*(column[start : start + size] for column in columns))
            for actor, start in zip(self.actors, range(0, len(columns[0]), size), strict=False)
        ]
        parts = ray.get(calls)
        if failure := next((part for part in parts if isinstance(part, RaycapError)), None):
            raise failure
        return np.concatenate(parts)


@contextmanager
def actor_pool(build: Callable[[], Callable[..., np.ndarray]], placement: Placement) -> Iterator[Pool]:
    """`build` runs once in each actor, and again in one that has crashed."""
    server = ray.remote(
        num_cpus=placement.cpus, num_gpus=placement.gpus, max_restarts=_RESTARTS, max_task_retries=_RESTARTS
    )(_Server)
    shared = ray.put(with_code(build))
    pool = Pool([server.remote(shared) for _ in range(placement.workers)])
    try:
        yield pool
    finally:
        for actor in pool.actors if ray.is_initialized() else ():
            ray.kill(actor)
