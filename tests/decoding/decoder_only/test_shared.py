"""Calls that join a search under way, against `generate` and against each call alone."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raycap.decoding import shared
from raycap.decoding.decoder_only import stepper as decoder_only
from raycap.decoding.engine import Engine
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.shared import SharedSearch
from raycap.turns import Turns
from tests.decoding.decoder_only.test_steppers import (
    engine_with,
    generated,
    graphed,
    ragged,
    random_decoder,
    rows_of,
)
from tests.decoding.test_search import decodings, tokens_of


def called(model, calls, decoding, slots=3, record=None, failing_at=None):
    """A call is its step of arrival, its inputs and its keys. Gives futures, and each step's rows."""
    turns, steps, step = Turns(slots), [], Engine.step
    joint = SharedSearch(decoding, turns)

    def call(number):
        with turns.taken():
            return joint(graphed(model, calls[number][1], record), calls[number][2])

    def start_next():
        futures.append(pool.submit(call, len(futures)))

    def watched(engine):
        if len(steps) == failing_at:
            steps.append(None)
            raise RuntimeError("The step failed.")
        step(engine)
        steps.append(engine.search.rows.tolist())
        while len(futures) < len(calls) and calls[len(futures)][0] <= len(steps):
            asking = len(turns._asking)
            start_next()
            while len(turns._asking) == asking:
                time.sleep(0.001)

    with ThreadPoolExecutor(len(calls)) as pool, patch.object(Engine, "step", watched):
        futures = []
        while len(futures) < len(calls):
            with turns.taken():
                start_next()
            for each in futures:
                each.exception(60)
    return futures, steps


@pytest.mark.filterwarnings("ignore:Passing `")
@settings(max_examples=10)
@given(decodings(), st.integers(0, 1000), st.integers(1, 4), st.integers(0, 1), st.booleans(), st.booleans())
def test_calls_that_come_at_any_step_get_the_tokens_of_generate(decoding, seed, slots, lag, graphs, is_tight):
    model, inputs = random_decoder("gemma3_text", seed).requires_grad_(False), ragged(7)
    parts, arrivals = [[0], [1, 2, 3], [4], [5, 6]], [0, *sorted(torch.randint(1, 9, (3,)).tolist())]
    calls = [(at, rows_of(inputs, rows), rows) for at, rows in zip(arrivals, parts, strict=True)]
    with (
        engine_with(8, lag),
        patch.object(shared, "MOST_ROWS", 3 if is_tight else 99),
        patch.object(decoder_only, "_SPARE_TOKENS", 0 if is_tight else 7),
    ):
        futures, _ = called(model, calls, decoding, slots, (lambda step: None) if graphs else None)
    assert tokens_of([row for each in futures for row in each.result()]) == generated(model, inputs, decoding)


def test_a_late_call_shares_the_steps_of_an_earlier_one_and_draws_what_it_would_alone():
    model, inputs = random_decoder("llama", 0), ragged(2)
    decoding = Decoding(sample=True, candidates=2, min_tokens=6, max_tokens=6)
    calls = [(0, rows_of(inputs, [0]), [11]), (2, rows_of(inputs, [1]), [22])]
    futures, steps = called(model, calls, decoding)
    assert len(steps) == 8 and steps[2:5] == [[0, 1]] * 3
    alone = [search(graphed(model, own, None), decoding, keys) for _, own, keys in calls]
    assert [tokens_of(each.result()) for each in futures] == [tokens_of(each) for each in alone]


def test_a_step_that_fails_tells_every_call_in_it_and_the_next_call_starts_anew():
    model, inputs, decoding = random_decoder("llama", 0), ragged(3), Decoding(min_tokens=6, max_tokens=6)
    calls = [(at, rows_of(inputs, [row]), [row]) for row, at in enumerate((0, 1, 99))]
    futures, _ = called(model, calls, decoding, failing_at=3)
    assert [str(each.exception()) for each in futures[:2]] == ["The step failed."] * 2
    assert tokens_of(futures[2].result()) == generated(model, rows_of(inputs, [2]), decoding)


@pytest.mark.parametrize("where", ["_read", "_compute"])
def test_slots_that_do_not_fit_the_gpu_are_halved_and_every_call_is_answered(where, monkeypatch, caplog):
    own = getattr(decoder_only.SlotStepper, where)

    def tight(self, *given):
        if self.slots.count > 2:
            raise torch.OutOfMemoryError
        return own(self, *given)

    monkeypatch.setattr(decoder_only.SlotStepper, where, tight)
    model, inputs, decoding = random_decoder("llama", 0), ragged(3), Decoding(min_tokens=6, max_tokens=6)
    calls = [(at, rows_of(inputs, [row]), [row]) for row, at in enumerate((0, 1, 99))]
    futures, _ = called(model.requires_grad_(False), calls, decoding, 8, lambda step: None)
    assert tokens_of([row for each in futures for row in each.result()]) == generated(model, inputs, decoding)
    assert caplog.text.count("Out of GPU memory") == 2

    (too_many,), _ = called(model, [(0, inputs, range(3))], decoding)
    assert isinstance(too_many.exception(), torch.OutOfMemoryError)
