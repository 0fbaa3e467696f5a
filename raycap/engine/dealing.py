"""Deals shards out in parcels that each take a worker about the same time, however fast it is.

Ray Data costs the driver a few milliseconds for each parcel, and a third of a second passes between one's
end and the next one's start. So a parcel is seconds of work, and each worker holds several.
"""

import math
import time

HELD = 3
"""The parcels that each worker holds: one that it stores, one that it computes and one that it reads."""
_LEAST_SECONDS, _MOST_SECONDS = 0.5, 10.0
# Parcels grow with the time so far, so that progress and a crash's loss stay a small share of the whole.
_SHARE_OF_ELAPSED = 0.1
_GROWTH = 4


class Dealer:
    def __init__(self, shards: int, workers: int, first: int) -> None:
        """`first` is the size of a parcel before any has been timed."""
        self.shards, self.slots, self.first = shards, HELD * workers, first
        self.dealt = self.out = self._timed = self._largest = 0
        self._seconds, self._began = 0.0, time.monotonic()

    def next(self) -> range | None:
        """The next parcel's shards, if a worker has room for one."""
        if self.out >= self.slots or not (left := self.shards - self.dealt):
            return None
        size = min(self.first, math.ceil(self.shards / self.slots))
        if self._seconds:
            pace, elapsed = self._timed / self._seconds, time.monotonic() - self._began
            timely = min(pace * min(_MOST_SECONDS, _SHARE_OF_ELAPSED * elapsed), left / (2 * self.slots))
            # Toward the end parcels shrink, so that the workers finish together.
            size = math.ceil(min(max(timely, pace * _LEAST_SECONDS), _GROWTH * self._largest))
        start, self.dealt, self.out = self.dealt, self.dealt + min(size, left), self.out + 1
        return range(start, self.dealt)

    def seconds_for(self, shards: int) -> float:
        """How long one worker should take. It is 0 before any parcel has been timed."""
        return shards * self._seconds / self._timed if self._timed else 0.0

    def finished(self, shards: int, seconds: float | None) -> None:
        """`seconds` is None for a parcel that included loading the models."""
        self.out -= 1
        if seconds is not None:
            self._timed, self._seconds = self._timed + shards, self._seconds + seconds
            self._largest = max(self._largest, shards)
