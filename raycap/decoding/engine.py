"""The one loop of decoding. Rows leave it as they end, and waiting rows take their slots."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import NO_START, Hypothesis, Refilling, Stepper, sent, survivors


class Search(ABC):
    """Chooses the tokens of the rows that are being decoded, each of which may be at another step."""

    def __init__(self, decoder: Stepper, settings: Decoding, width: int) -> None:
        self.settings, self.start, self.end, self.device = (
            settings,
            decoder.start,
            decoder.end,
            decoder.device,
        )
        self.rows = torch.zeros(0, dtype=torch.long, device=self.device)
        """Each row's place in the batch."""
        self.lengths = self.rows.clone()
        """How many tokens each has, with the one that is being chosen."""
        self.history = self.rows.new_zeros(0, width, 1)
        """The start token and those after it. A row that came late has `NO_START` in front."""

    @abstractmethod
    def advance(self, logits: Tensor) -> tuple[Tensor | None, Tensor]:
        """Grow by a token. Returns the beam that each new one continues, and which rows have not ended.

        A row that has ended may be given more steps, which must not change its result.
        """

    @abstractmethod
    def results(self, rows: slice) -> list[list[Hypothesis]]: ...

    def add(self, added: range) -> None:
        rows = torch.arange(added.start, added.stop, device=self.device)
        new = self.history.new_full((len(rows), *self.history.shape[1:]), NO_START)
        new[..., -1] = self.start
        self.rows, self.history = torch.cat([self.rows, rows]), torch.cat([self.history, new])
        self.lengths = functional.pad(self.lengths, (0, len(rows)), value=1)

    def keep(self, rows: Tensor, longest: int) -> None:
        """None of these rows has written more than `longest` tokens."""
        self.rows, self.lengths = self.rows[rows], self.lengths[rows]
        self.history = self.history[rows, :, -1 - longest :]


class _Endings:
    """Tells the host which rows have ended. With a `lag`, it has queued the next step before it asks."""

    def __init__(self, total: int, lag: int) -> None:
        self.has_ended, self.lag = np.zeros(total, bool), lag
        self.on_the_way: deque[tuple[np.ndarray, Tensor, torch.cuda.Event | None]] = deque()

    def among(self, rows: np.ndarray, alive: Tensor) -> np.ndarray:
        copy = alive.to("cpu", non_blocking=True)
        self.on_the_way.append(
            (rows, copy, torch.cuda.current_stream().record_event() if alive.is_cuda else None)
        )
        while len(self.on_the_way) > self.lag:
            asked, copy, copied = self.on_the_way.popleft()
            if copied is not None:
                copied.synchronize()
            self.has_ended[asked] = ~copy.numpy()
        return self.has_ended[rows]


def lag_on(device: torch.device) -> int:
    """A GPU would idle while the host waited for each step's end, and then launched the next."""
    return int(device.type == "cuda")


class Engine:
    """A search under way. `search_of` takes the most rows that it may be given."""

    @torch.no_grad()
    def __init__(self, decoder: Stepper, width: int, limit: int, search_of: Callable[[int], Search]) -> None:
        self.decoder, self.limit, self.begun = decoder, limit, 0
        self.refilling = refilling = decoder if isinstance(decoder, Refilling) else None
        self.new = refilling.begin_some(width, limit) if refilling else decoder.begin(width, limit)
        total = self.new + (refilling.waiting + refilling.room if refilling else 0)
        self.search, self.endings = search_of(total), _Endings(total, lag_on(decoder.device))
        self.rows, self.written = np.zeros(0, np.int64), np.zeros(total, np.int64)

    @property
    def is_over(self) -> bool:
        return not (self.new or len(self.rows) or (self.refilling and self.refilling.waiting))

    def has_ended(self, rows: range) -> bool:
        return rows.stop <= self.begun and not ((self.rows >= rows.start) & (self.rows < rows.stop)).any()

    @torch.no_grad()
    def step(self) -> None:
        """Let in what waits, and grow every row by a token."""
        decoder, search, written = self.decoder, self.search, self.written
        if new := self.new or (self.refilling.admit() if self.refilling else 0):
            search.add(added := range(self.begun, self.begun + new))
            self.rows, self.begun, self.new = np.concatenate([self.rows, added]), added.stop, 0
        parents, alive = search.advance(decoder.step(search.history[..., -1]))
        if parents is not None:
            decoder.follow(parents)
        search.lengths += 1
        written[self.rows] += 1
        if (ended := self.endings.among(self.rows, alive) | (written[self.rows] == self.limit)).any():
            self.rows = self.rows[kept := survivors(~ended)]
            if not self.is_over:
                decoder.keep(kept)
                search.keep(sent(kept, decoder.device), written[self.rows].max(initial=0))

    def results(self, rows: slice) -> list[list[Hypothesis]]:
        return self.search.results(rows)

    def finish(self) -> list[list[Hypothesis]]:
        while not self.is_over:
            self.step()
        return self.results(slice(self.begun))
