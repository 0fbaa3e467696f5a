"""Runs a pipeline in the calling process, for as long as Ray would not be faster."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from raycap.engine import local
from raycap.pipeline.lots import Done
from raycap.pipeline.todo import Todo
from raycap.pipeline.worker import Order, Worker

# Threads that keep this share of their cores busy are not waiting for the interpreter lock.
_BUSY = 0.75


def work_here(worker: Worker, todo: Todo, on_done: Callable[[Done], None], may_stop: bool) -> int:
    """For a loaded worker. Returns how many shards it did: all, unless it `may_stop` for Ray to go on."""
    works, flying, workers = iter(todo), deque[Future[Done]](), worker.pipeline.placement.workers
    began, used, taken = time.monotonic(), time.process_time(), 0

    def is_held_back(done: int) -> bool:
        seconds = time.monotonic() - began
        if worker.pipeline.is_threaded:
            idles = time.process_time() - used < _BUSY * seconds * workers
            if not idles or done < 4 * workers:
                return False
        return min(workers, len(todo) - taken) > 1 and done > 0 and local.repays_ray(seconds, done, len(todo))

    def take() -> Order | None:
        nonlocal taken
        while flying and flying[0].done():
            on_done(flying.popleft().result())
        if (may_stop and is_held_back(taken - len(flying))) or (work := next(works, None)) is None:
            return None
        taken += 1
        flying.append(outcome := Future[Done]())
        return Order(work, outcome)

    try:
        worker.run(take)
        while flying:
            on_done(flying.popleft().result())
    finally:
        worker.close()
    return taken
