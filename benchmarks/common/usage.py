"""What a piece of work took: by the clock, in CPU seconds, and beside how much other work."""

import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Event, Thread

import psutil

_LOOK_EVERY = 0.4


@dataclass
class Usage:
    wall: float = 0.0
    cpu: float = 0.0
    """User and system time, of this process and all below it."""
    others: float = 0.0
    """The CPU seconds of everything else on the machine."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.wall + other.wall, self.cpu + other.cpu, self.others + other.others)


@contextmanager
def counting() -> Iterator[Usage]:
    """The figures are filled in when the block ends."""
    usage, below = Usage(), _Descendants()
    began, own, children, machine = time.perf_counter(), time.process_time(), _children(), _machine()
    try:
        yield usage
    finally:
        usage.wall, own = time.perf_counter() - began, time.process_time() - own
        # Both fall short: one by processes that nobody waited for, and one by each process's last moments.
        usage.cpu = max(below.stop(), _children() - children) + max(0.0, own - below.own_seconds)
        usage.others = max(0.0, _machine() - machine - usage.cpu)


def _children() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _machine() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system)


class _Descendants:
    """Watches the processes below this one, because the system forgets the time of Ray's workers."""

    def __init__(self) -> None:
        self.seen: dict[psutil.Process, float] = {}
        self.own_seconds, self.stopped = 0.0, Event()
        self._look()
        self.before = sum(self.seen.values())
        self.thread = Thread(target=self._watch, daemon=True)
        self.thread.start()

    def stop(self) -> float:
        self.stopped.set()
        self.thread.join()
        self._look()
        return sum(self.seen.values()) - self.before

    def _watch(self) -> None:
        while not self.stopped.wait(_LOOK_EVERY):
            self._look()
            self.own_seconds = time.thread_time()

    def _look(self) -> None:
        for process in psutil.Process(os.getpid()).children(recursive=True):
            with suppress(psutil.Error):
                self.seen[process] = sum(process.cpu_times()[:2])
