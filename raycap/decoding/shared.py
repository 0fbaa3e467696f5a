"""One search for a server's requests. A request's rows join it while those of others are being decoded."""

import gc
import logging
from collections.abc import Sequence
from copy import copy

import torch

from raycap.decoding.cuda_graphs import release_buffers
from raycap.decoding.decoder_only.stepper import SlotStepper
from raycap.decoding.search import engine_for, search
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import Hypothesis, Stepper
from raycap.turns import Turns

# A search keeps every row's tokens until it ends, so after this many it runs out and a new one begins.
MOST_ROWS = 1024


class _Session:
    def __init__(self, decoder: SlotStepper, settings: Decoding, keys: Sequence[int]) -> None:
        self.decoder, self.keys = decoder, list(keys)
        self.engine = engine_for(decoder, settings, self.keys)
        self.callers = [range(len(keys))]
        """The rows of each call that has not returned. The oldest call steps the search for all."""
        self.is_open = True
        self.failure: BaseException | None = None

    def joined(self, other: SlotStepper, keys: Sequence[int]) -> range | None:
        """Once it has turned a call away it takes no more, so that the call's wait has an end."""
        self.is_open = self.is_open and not self.engine.is_over and self.decoder.join(other)
        if not self.is_open:
            return None
        self.callers.append(rows := range(len(self.keys), len(self.keys) + len(keys)))
        self.keys += keys
        return rows


class SharedSearch:
    """All calls come from within a turn, with steppers of the same model."""

    def __init__(self, settings: Decoding, turns: Turns) -> None:
        self.settings, self.turns, turns.may_overlap = settings, turns, True
        self.session: _Session | None = None
        self.slots = turns.slots

    def __call__(self, decoder: Stepper, keys: Sequence[int]) -> list[list[Hypothesis]]:
        """If the slots for other calls do not fit the GPU, it begins again with half as many."""
        if not (isinstance(decoder, SlotStepper) and decoder.reader.is_divisible):
            return search(decoder, self.settings, keys)
        while True:
            slots = self.slots
            try:
                return self._searched(copy(decoder), keys)
            except torch.OutOfMemoryError:
                if slots <= len(keys):
                    raise
            if self.slots == slots:
                self.slots //= 2
                logging.getLogger(__name__).warning(f"Out of GPU memory. Decoding {self.slots} at a time.")
            release_buffers()
            gc.collect()

    def _searched(self, decoder: SlotStepper, keys: Sequence[int]) -> list[list[Hypothesis]]:
        session, rows = self._entered(decoder, keys)
        try:
            self._decode(session, rows)
            return session.engine.results(slice(rows.start, rows.stop))
        except BaseException as error:
            session.failure, session.is_open = error, False
            raise
        finally:
            session.callers.remove(rows)
            self.session = session if session.callers else None

    def _entered(self, decoder: SlotStepper, keys: Sequence[int]) -> tuple[_Session, range]:
        while session := self.session:
            if rows := session.joined(decoder, keys):
                return session, rows
            self.turns.wait_for(lambda: self.session is not session)
        decoder.keep_open(self.slots, MOST_ROWS, owner=id(self))
        self.session = _Session(decoder, self.settings, keys)
        return self.session, self.session.callers[0]

    def _decode(self, session: _Session, rows: range) -> None:
        engine, callers = session.engine, session.callers
        self.turns.wait_for(lambda: callers[0] is rows or engine.has_ended(rows) or session.failure)
        while not engine.has_ended(rows):
            if session.failure:
                raise session.failure
            engine.step()
            self.turns.give_way(until=lambda: not any(map(engine.has_ended, callers[1:])))
