"""Where a worker's time goes. Code marks its phases, which costs nothing unless a `Stopwatch` runs."""

import os
import resource
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

Phase = Literal["read", "decode", "compute", "write"]
PHASES: tuple[Phase, ...] = ("read", "decode", "compute", "write")

_running = threading.local()


class Lap(NamedTuple):
    """One worker's time on one shard, or on one step of training."""

    worker: str
    images: int
    seconds: dict[str, float]
    """By phase."""
    ended: float
    """On that worker's own clock."""
    memory: int
    gpu_memory: int
    """The process's peaks so far, in bytes."""
    batch_size: int | None = None


class Stopwatch:
    """Each moment on its thread counts toward the innermost phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.now: Phase = "compute"
        self.since = time.perf_counter()

    @contextmanager
    def running(self) -> Iterator[None]:
        _running.watch, self.since = self, time.perf_counter()
        try:
            yield
        finally:
            self.switch(self.now)
            _running.watch = None

    def switch(self, to: Phase) -> Phase:
        """Returns the phase that it leaves."""
        left, moment = self.now, time.perf_counter()
        self.seconds[left] += moment - self.since
        self.now, self.since = to, moment
        return left

    def lap(self, images: int, batch_size: int | None = None) -> Lap:
        """The time counted since the last lap."""
        if getattr(_running, "watch", None) is self:
            self.switch(self.now)
        seconds, self.seconds = dict(self.seconds), defaultdict(float)
        return lap_of(images, seconds, batch_size)


def lap_of(images: int, seconds: dict[str, float], batch_size: int | None) -> Lap:
    """One that ends now, in this process."""
    return Lap(
        f"{socket.gethostname()}/{os.getpid()}", images, seconds, time.perf_counter(), *_peaks(), batch_size
    )


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    if (watch := getattr(_running, "watch", None)) is None:
        yield
        return
    outer = watch.switch(name)
    try:
        yield
    finally:
        watch.switch(outer)


def _peaks() -> tuple[int, int]:
    torch = sys.modules.get("torch")
    on_gpu = torch.cuda.max_memory_allocated() if torch and torch.cuda.is_initialized() else 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, on_gpu
