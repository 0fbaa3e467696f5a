"""Lets a GPU's worker use the cores that no worker holds, on its own node first."""

import time
from collections.abc import Callable
from typing import TypeVar

import ray

from raycap.engine.failures import explain
from raycap.errors import RaycapError

T = TypeVar("T")

_PATIENCE_SECONDS = 60
_TRIES = 4


@ray.remote(num_cpus=1, max_retries=_TRIES - 1)
def _call(work: Callable[[], T]) -> T | RaycapError:
    try:
        return work()
    except RaycapError as error:
        return error


@ray.remote(num_cpus=1)
def _import(things: object) -> None:
    """It lingers, so that each call gets a process of its own."""
    time.sleep(0.5)


class SpareCores:
    """Calls a function as a Ray task. The arrays that it returns are read in place, from shared memory."""

    def __init__(self) -> None:
        self.have_answered = self.are_taken = False

    def warm(self, count: int, things: object) -> None:
        """Start processes that import what `things` are made of, while the caller loads its models."""
        self._warming = [_import.remote(things) for _ in range(count)]

    def __call__(self, work: Callable[[], T]) -> T:
        if self.are_taken:
            return work()
        call = _call.remote(work)
        # Other jobs' workers may hold the cores that looked spare, and may be waiting for them too.
        if not self.have_answered and not ray.wait([call], timeout=_PATIENCE_SECONDS)[0]:
            self.are_taken = not self.have_answered and not ray.available_resources().get("CPU")
            if self.are_taken:
                ray.cancel(call)
                return work()
        try:
            outcome: T | RaycapError = ray.get(call)
        except ray.exceptions.RayError as error:
            raise explain(error, "A reader") from error
        self.have_answered = True
        if isinstance(outcome, RaycapError):
            raise outcome
        return outcome
