"""Shares the server's memory among requests, by the bytes that each has really sent."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

STALLED_SECONDS = 2


class Full(Exception):
    """The server has no room for this request now."""


@dataclass(eq=False)
class Share:
    announced: int
    """0 if the request does not say its size."""
    held: int = 0
    heard: float = field(default_factory=time.monotonic)
    stop: Callable[[], None] | None = None
    """Ends its upload. None unless that is under way."""
    is_dropped: bool = False


class Memory:
    """When it is full, unfinished uploads that are stalled or larger give way. All run on one thread."""

    def __init__(self, most: int) -> None:
        self._free, self._shares = most, set[Share]()

    @contextmanager
    def share(self, announced: int) -> Iterator[Share]:
        self._shares.add(share := Share(announced))
        try:
            yield share
        finally:
            self._release(share)

    def take(self, share: Share, count: int) -> None:
        share.heard = time.monotonic()
        if share.is_dropped:
            raise Full
        while count > self._free:
            if not (rival := self._rival(share, max(share.announced, share.held + count))):
                raise Full
            rival.is_dropped = True
            self._release(rival)
            if rival.stop:
                rival.stop()
        share.held, self._free = share.held + count, self._free - count

    def _rival(self, share: Share, size: int) -> Share | None:
        """Uploads of one size leave each other alone, or none of them might ever finish."""
        since = share.heard - STALLED_SECONDS
        uploading = (each for each in self._shares if each.stop and each.held and each is not share)
        rivals = (each for each in uploading if each.heard < since or max(each.announced, each.held) > size)
        return max(rivals, key=lambda each: (each.heard < since, each.held), default=None)

    def _release(self, share: Share) -> None:
        self._shares.discard(share)
        self._free, share.held = self._free + share.held, 0
