"""Ray's libraries block until they are done, so they run on a thread while the caller keeps watch."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

from raycap.engine import ray_internals

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> "Future[T]":
    """The thread does not keep the process from exiting."""
    ray_internals.never_start_unasked()  # The thread may outlive Ray.
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    return outcome
