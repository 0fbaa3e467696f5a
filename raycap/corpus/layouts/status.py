"""Tells what is being done while a large corpus opens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event, Thread

Say = Callable[[str], None]

_FIRST_SECONDS = 0.7
_EVERY_SECONDS = 4.0


@dataclass
class Status:
    doing: str = ""


@contextmanager
def told(say: Say | None, doing: str) -> Iterator[Status]:
    """From a thread, since listing a bucket is one long call. What ends quickly says nothing."""
    status, done = Status(doing), Event()

    def tell() -> None:
        pause = _FIRST_SECONDS
        while say and not done.wait(pause):
            say(status.doing)
            pause = _EVERY_SECONDS

    (thread := Thread(target=tell, daemon=True)).start()
    try:
        yield status
    finally:
        done.set()
        thread.join()
