"""Steps a decoder over a number of slots, and gives the slot of a row that has ended to one that waits."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raycap.decoding.checked_attention import CheckedAttention
from raycap.decoding.cuda_graphs import Step, kept_buffers, recorded, rounded_up
from raycap.decoding.decoder_only.attention import bias_of, own_attention
from raycap.decoding.decoder_only.prefill import Reader
from raycap.decoding.decoder_only.slots import Slots
from raycap.decoding.rules import merge_ends
from raycap.decoding.stepper import NO_START, Refilling, sent
from raycap.models.packed_linear import Products

# With this many, a GPU spends longer on a step's products than on reading the weights, so more gain little.
MOST_SEQUENCES, MOST_SLOTS = 384, 256
# With fewer, a step takes as long as reading the weights does.
FEWEST_SEQUENCES = 16
# A pass over prompts has many launches, so it waits until this many slots are free, or this share.
_REFILLED_ROWS, _REFILLED_SHARE = 16, 1 / 8
_TOKENS_IN_A_PASS = 2**15
# A later request's prompt may be this much longer than the first one's.
_SPARE_TOKENS = 64

ATTENTION = CheckedAttention()


class SlotStepper(Refilling):
    """A `Stepper`. A chat model may have several end tokens. They act as one, the first.

    With `record`, a step is the replay of a graph over the first so many slots, live or not. A frozen model
    then keeps its slots and graphs for its next search, and so runs one search at a time.
    """

    start = NO_START

    def __init__(
        self,
        decoder: Any,
        head: nn.Module,
        reader: Reader,
        ends: Sequence[int],
        record: Callable[[Step], Step | None] | None = None,
    ) -> None:
        self.decoder, self.head, self.reader, self.record = decoder, head, reader, record
        self.ends, self.end = [*dict.fromkeys(ends)], ends[0]
        self.device = decoder.get_input_embeddings().weight.device
        self.length, self.least, self.owner = reader.length, 0, 0

    def keep_open(self, slots: int, rows: int, owner: int) -> None:
        """Before it begins: make room for up to `rows` more to `join`. Only this owner gets its buffers."""
        self.least, self.room, self.owner, self.length = slots, rows, owner, self.length + _SPARE_TOKENS

    def join(self, other: "SlotStepper") -> bool:
        """Have the rows of another stepper of this model wait behind its own, if they fit."""
        reader = other.reader
        if fits := reader.rows <= self.room and reader.length <= self.slots.prompt:
            self.queue.append((reader, 0))
            self.waiting, self.room = self.waiting + reader.rows, self.room - reader.rows
        return fits

    def begin(self, beams: int, steps: int) -> int:
        return self._begin(beams, steps, self.reader.rows)

    def begin_some(self, beams: int, steps: int) -> int:
        most = max(1, min(MOST_SLOTS, MOST_SEQUENCES // beams)) if self.reader.is_divisible else math.inf
        return self._begin(beams, steps, int(min(max(self.reader.rows, self.least), most)))

    @torch.no_grad()
    def _begin(self, beams: int, steps: int, count: int) -> int:
        # The last token that is written is never read.
        self.beams, self.last_step, self.count = beams, max(0, steps - 2), count
        self.slots, self.waiting = self._slots((self.last_step + 1) * beams), self.reader.rows
        self.slots.searches += 1
        self.products = Products([*self.decoder.modules(), self.head], count * beams)
        self.places, self.written = np.zeros(0, np.int64), np.zeros(0, np.int64)
        """Each live row's slot, and how many tokens it has been given logits for."""
        self.size, self.queue = 0, deque([(self.reader, 0)])
        """The prompts that have yet to be read: whose they are, and from which of its rows on."""
        return self.admit()

    def _slots(self, room: int) -> Slots:
        table, count, prompt = self.decoder.get_input_embeddings().weight, self.count, self.length
        if self.record is None:
            return Slots(None, count, prompt, self.beams, room, table)
        prompt, room, weights = rounded_up(prompt), rounded_up(room), list(self.decoder.parameters())
        # A graph follows weights that change in place, but not weights that move, or layers that are fused.
        addresses = tuple(each.data_ptr() for each in (*weights, *self.decoder.buffers()))
        is_fused = "forward" in vars(self.decoder.layers[0])
        kind = self.owner, self.beams, self.last_step
        key: Hashable = kind, torch.is_inference_mode_enabled(), is_fused, addresses
        if (held := kept_buffers.pop(self.decoder, None)) is not None and held.key == key:
            count, prompt = max(count, held.count), max(prompt, held.prompt)
        if held is None or (held.key, held.count, held.prompt) != (key, count, prompt):
            held = Slots(key, count, prompt, self.beams, room, table)
        # Between the searches of a training, the memory is needed for its passes.
        if not any(each.requires_grad for each in weights):
            kept_buffers[self.decoder] = held
        return held

    def _fitting(self, rows: int) -> int:
        """How many slots a step computes for these rows. Graphs come in 1, 2, 3, 4, 6, 8, 12 and so on."""
        if self.record is None:
            return rows
        # Smaller graphs repay their recording only if they serve again, or after a long search.
        if self.slots.searches == 1 and self.reader.rows <= self.count:
            return self.slots.count
        least = max(rows, math.ceil(FEWEST_SEQUENCES / self.beams))
        power = 1 << (least - 1).bit_length()
        return min(self.slots.count, 3 * power // 4 if 3 * power // 4 >= least else power)

    @torch.no_grad()
    def admit(self) -> int:
        count = min(self.waiting, self.count - len(self.places))
        if not count or count < min(self.waiting, _REFILLED_ROWS, _REFILLED_SHARE * self.count):
            return 0
        free, states = np.setdiff1d(np.arange(self.count), self.places)[:count], list[Tensor]()
        while (done := sum(map(len, states))) < count:
            states.append(self._read(free[done:]))
        self.fresh: Tensor | None = torch.cat(states)
        """What the prompts of the rows that have just begun ended in."""
        self.waiting -= count
        self.written = np.pad(self.written, (0, count))
        self._place(np.concatenate([self.places, free]))
        self.size = max(self.size, self._fitting(int(self.places.max()) + 1))
        return count

    def _read(self, free: np.ndarray) -> Tensor:
        """One pass over the next prompts, into the first of these slots."""
        reader, first = self.queue.popleft()
        at_once = max(1, _TOKENS_IN_A_PASS // reader.length) if reader.is_divisible else reader.rows
        slots = sent(free[: min(at_once, reader.rows - first)], self.device)
        if (stop := first + len(slots)) < reader.rows:
            self.queue.appendleft((reader, stop))
        self.slots.open(slots, read := reader.read(first, stop, partial(self.slots.store, slots)))
        return read.states

    def _place(self, places: np.ndarray) -> None:
        self.places, self.live = places, sent(places, self.device)

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        slots, fresh, self.fresh = self.slots, self.fresh, None
        if self.written.any():
            slots.tokens[self.live] = tokens.clamp(min=0)
            self._compute()
        states = slots.states[self.live]
        if fresh is not None:
            states[-len(fresh) :] = fresh[:, None]
        slots.steps += 1
        self.written += 1
        return merge_ends(self.products(self.head, states), self.ends)

    def _compute(self) -> None:
        slots = self.slots
        if self.record is None:
            self._step(self.size, slots.ancestry.span(int(self.written.max()) - 1))
            return
        step = partial(self._step, self.size, slots.length)
        if self.size not in slots.replays:
            slots.replays[self.size] = recorded(self.record, step, slots.states[: self.size])
        (slots.replays[self.size] or step)()

    def _step(self, rows: int, span: int) -> None:
        """It takes its positions from tensors, and running it twice changes nothing.

        A slot that is free, or whose row has just begun, computes what nothing reads.
        """
        slots, biases = self.slots, {}
        steps, tokens = slots.steps[:rows].clamp(0, self.last_step), slots.tokens[:rows]
        entries = slots.ancestry.enter(steps, rows)[:, None, :, None]

        def attend(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, **options: Any
        ) -> Tensor:
            heads, shared = queries.shape[1], keys.shape[1]
            keys, values = (
                slots.cache[layer, half][:rows].scatter_(2, entries.expand_as(new), new)[:, :, :span]
                for half, new in enumerate((keys, values))
            )
            if window not in biases:
                visible = slots.ancestry.visible(span, window, rows).repeat(1, 1, heads // shared, 1)
                biases[window] = bias_of(visible, queries.dtype)
            # Heads that share their keys are more queries of one head, so the cache is not copied for each.
            queries = queries.reshape(rows, shared, -1, queries.shape[-1])
            mixed = ATTENTION(queries, keys, values, biases[window], options["scale"])
            return mixed.reshape(rows, heads, self.beams, -1).transpose(1, 2)

        positions = (slots.positions[:rows] + steps).expand_as(tokens)
        with own_attention(self.decoder), self.products.in_place():
            output = self.decoder(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)
        slots.states[:rows] = output.last_hidden_state

    def follow(self, parents: Tensor) -> None:
        self.slots.ancestry.follow(parents, self.live)

    def keep(self, rows: np.ndarray) -> None:
        places, self.written = self.places[rows], self.written[rows]
        if not self.waiting and (size := self._fitting(len(places))) < self.size:
            outside, self.size = places >= size, size
            free = np.setdiff1d(np.arange(size), places)[: outside.sum()]
            self.slots.move(sent(places[outside], self.device), sent(free, self.device))
            places[outside] = free
        self._place(places)
