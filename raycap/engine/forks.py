"""Shares pure NumPy work among forked copies of this process, which start at once and share its arrays.

Only the forking thread lives on in a copy. So the work may use no store, no torch and no Ray.
"""

import gc
import os
import signal
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection, Pipe, wait
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_on_forks(
    work: Callable[[T], R], items: Iterable[T], count: int
) -> Generator[tuple[T, R], None, None]:
    """Each item with its result, as they finish. Close the iterator to end the copies early.

    This process does again what a copy failed at, so errors are raised here, and a kill loses nothing.
    """
    left, children, busy = iter(items), dict[Connection, int](), dict[Any, T]()

    def hand(pipe: Connection, item: T) -> None:
        busy[pipe] = item
        with suppress(ConnectionError):
            pipe.send(item)

    try:
        with suppress(OSError):  # A limit on processes leaves fewer copies.
            for _ in range(count):
                children |= _fork(work)
        for pipe, item in zip(children, left, strict=False):
            hand(pipe, item)
        while busy:
            ready: Any = wait(list(busy))[0]
            item = busy.pop(ready)
            try:
                result = ready.recv()
            except (EOFError, OSError):
                result = work(item)
            else:
                for following in islice(left, 1):
                    hand(ready, following)
            yield item, result
        yield from ((item, work(item)) for item in left)
    finally:
        for pipe, pid in children.items():
            pipe.close()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _fork(work: Callable[[Any], Any]) -> dict[Connection, int]:
    (ours, theirs), parent = Pipe(), os.getpid()
    if pid := os.fork():
        theirs.close()
        return {ours: pid}
    try:
        # Else the collector would run the finalizers of this process's garbage, such as temporary folders'.
        gc.freeze()
        Thread(target=_end_with, args=(parent,), daemon=True).start()
        while True:
            theirs.send(work(theirs.recv()))
    finally:
        os._exit(0)


def _end_with(parent: int) -> None:
    """A killed parent cannot end its copies, and one item may take minutes."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)
