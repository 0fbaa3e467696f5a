"""Lets threads share a process's models. One works at a time, and a long search gives way between tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Condition


class Turns:
    def __init__(self, slots: int = 1) -> None:
        self.slots = slots
        """How many images of several calls may be decoded together."""
        self.may_overlap = False
        """Set by a stage that gives way, so that a caller knows that several calls at once are of use."""
        self._changed, self._asking = Condition(), set[object]()

    @contextmanager
    def taken(self) -> Iterator[None]:
        self._asking.add(ticket := object())
        with self._changed:
            self._asking.remove(ticket)
            try:
                yield
            finally:
                self._changed.notify_all()

    def wait_for(self, holds: Callable[[], object]) -> None:
        """Within a turn. Others have theirs until this holds."""
        if not holds():
            self._changed.notify_all()
            self._changed.wait_for(holds)

    def give_way(self, until: Callable[[], object]) -> None:
        """`wait_for`, which also lets in every thread that asks for a turn."""
        self.wait_for(lambda: not self._asking and until())
