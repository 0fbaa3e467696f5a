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


_squeezed_in = _call.options(num_cpus=0, scheduling_strategy="SPREAD")


@ray.remote(num_cpus=1)
def _import(things: object) -> None:
    """It lingers, so that each call gets a process of its own."""
    time.sleep(0.5)


class SpareCores:
    """Calls a function as a Ray task. The arrays that it returns are read in place, from shared memory."""

    def __init__(self) -> None:
        self.answered, self.are_taken = time.monotonic(), False

    def warm(self, count: int, things: object) -> None:
        """Start processes that import what `things` are made of, while the caller loads its models."""
        self._warming = [_import.remote(things) for _ in range(count)]

    def __call__(self, work: Callable[[], T]) -> T:
        calls = [(_squeezed_in if self.are_taken else _call).remote(work)]
        while not (ready := ray.wait(calls, timeout=_PATIENCE_SECONDS)[0]):
            # Other work may have taken the cores that looked spare, and may be waiting for this GPU.
            if len(calls) == 1 and time.monotonic() - self.answered >= _PATIENCE_SECONDS:
                self.are_taken = True
                calls.append(_squeezed_in.remote(work))
        for call in {*calls} - {*ready}:
            ray.cancel(call)
        try:
            outcome: T | RaycapError = ray.get(ready[0])
        except ray.exceptions.RayError as error:
            raise explain(error, "A reader") from error
        self.answered = time.monotonic()
        if isinstance(outcome, RaycapError):
            raise outcome
        return outcome
