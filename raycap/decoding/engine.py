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
    def results(self) -> list[list[Hypothesis]]: ...

    def add(self, rows: Tensor) -> None:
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


@torch.no_grad()
def run(
    decoder: Stepper, width: int, limit: int, search_of: Callable[[int], Search]
) -> list[list[Hypothesis]]:
    """`search_of` takes the number of rows."""
    refilling = decoder if isinstance(decoder, Refilling) else None
    new = refilling.begin_some(width, limit) if refilling else decoder.begin(width, limit)
    total, begun = new + (refilling.waiting if refilling else 0), 0
    search, endings = search_of(total), _Endings(total, lag_on(decoder.device))
    rows, written = np.zeros(0, np.int64), np.zeros(total, np.int64)
    while True:
        if new:
            search.add(torch.arange(begun, begun + new, device=decoder.device))
            rows, begun = np.concatenate([rows, np.arange(begun, begun + new)]), begun + new
        parents, alive = search.advance(decoder.step(search.history[..., -1]))
        if parents is not None:
            decoder.follow(parents)
        search.lengths += 1
        written[rows] += 1
        if (ended := endings.among(rows, alive) | (written[rows] == limit)).any():
            kept = survivors(~ended)
            if not len(rows := rows[kept]) and begun == total:
                return search.results()
            decoder.keep(kept)
            search.keep(sent(kept, decoder.device), written[rows].max(initial=0))
        new = refilling.admit() if refilling else 0
