"""The benchmarks' sides agree, on the code that `--device cuda` runs, at a tiny size. No time is judged."""

import numpy as np
import pytest
import torch

from benchmarks.captioning import decode_on_gpu
from benchmarks.commands import archive
from benchmarks.common.inputs import Inputs
from benchmarks.common.timing import in_turns, python, timed
from benchmarks.common.xl import Scale
from benchmarks.peers.captioning import Guidance
from benchmarks.tagging import tag_on_a_gpu
from benchmarks.training import checkpoint, finetune, scst
from raycap.captions.dmmcs.guide import Dmmcs
from raycap.captions.dmmcs.statistics import learn
from raycap.captions.generate import generate_options
from raycap.decoding import generators
from raycap.decoding.settings import Decoding
from raycap.models.devices import Device

CPU = Device.choose(gpu=False)
TINY = Scale(16, 12)


def test_sides_alternate_and_a_ratio_whose_spread_holds_one_is_a_tie():
    rates, called = {"raycap": [6, 6, 6], "peer": [2, 3, 7], "slow": [1, 2, 3], "fast": [12, 8, 24]}, []

    def side(name):
        return lambda: called.append(name) or rates[name].pop()

    result = in_turns({name: side(name) for name in rates}, 3, "rate")
    assert called == [*rates, *reversed(rates), *rates]
    assert (result["ratio"], result["spread"], result["verdict"]) == (2, [0.86, 3], "tie")
    assert result["against"] == {
        "slow": {"ratio": 3, "spread": [2, 6], "verdict": "faster"},
        "fast": {"ratio": 0.5, "spread": [0.25, 0.75], "verdict": "slower"},
    }


def test_cpu_seconds_count_a_process_that_nobody_waits_for_and_no_sleep():
    busy = "import time\\nwhile time.process_time() < 0.6: pass\\ntime.sleep(1)"
    # As Ray's node does with its workers. The system then adds their time to no parent's.
    parent = (
        "import signal, subprocess, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN);"
        f"subprocess.run([sys.executable, '-c', '{busy}'])"
    )
    sides = {
        "raycap": lambda: 1 / python("-c", "import time; time.sleep(0.6)")[0],
        "peer": lambda: 1 / timed(python, "-c", parent)[0],
    }
    result = in_turns(sides, 1, "rate")
    (asleep,), (working,) = result["cpu_seconds"].values()
    assert asleep < 0.5 <= working < 1.2
    assert result["by_cpu_seconds"]["verdict"] == "faster"


def test_decode():
    assert decode_on_gpu.race(CPU, 1, TINY, inputs=4)["identical_outputs"] == "4 of 4"


def test_finetune(direct):
    losses = finetune.measure(CPU, TINY, images=2, repeats=1)["first_and_last_loss"]
    assert losses["raycap"] == pytest.approx(losses["peer"], abs=0.01)
    assert losses["raycap"][1] < losses["raycap"][0]


def test_scst(direct):
    assert scst.measure(CPU, TINY, images=2, repeats=1)["identical_greedy_captions"] == "3 of 3"


@pytest.mark.slow
def test_tag(tmp_path):
    rows = tag_on_a_gpu.compare(tmp_path, repeats=1, images=144, device="cpu", batch=16)["rows"]
    assert [list(rows[kind]["steady_images_per_second"]) for kind in ("jpeg", "png")] == [
        ["raycap", "peer", "dataloader"],
        ["raycap", "peer"],
    ]
    assert rows["jpeg"]["f1_against_raycaps_concepts"]["peer"] > 0.9
    assert rows["jpeg"]["f1_against_raycaps_concepts"]["dataloader"] > 0.99
    assert rows["png"]["f1_against_raycaps_concepts"]["peer"] > 0.99


@torch.no_grad()
def test_dmmcs_as_a_logits_processor_of_generate_writes_the_guided_search(tmp_path):
    inputs, rng = Inputs(tmp_path), np.random.default_rng(0)
    pairs = [(each.caption, each.concepts) for each in inputs.first(40)]
    model, tokenizer, _ = decode_on_gpu._random(CPU, TINY, [caption for caption, _ in pairs])
    shared = Dmmcs(
        learn(pairs, inputs.names, lambda words: {word: rng.normal(size=8) for word in words}), tokenizer
    )
    captions, tags = map(list, zip(*pairs[:4], strict=True))
    batch, settings = (
        tokenizer(captions, padding=True, return_tensors="pt"),
        Decoding(min_tokens=12, max_tokens=12),
    )
    guided, plain = (
        [row[0].tokens for row in generators.decode(model, batch, settings, range(4), [1], guide)]
        for guide in (shared.guide(tags, 0.4), None)
    )
    written = model.generate(
        **batch, **generate_options(settings), logits_processor=[Guidance(shared, tags, 0.4, 3)]
    )
    assert written[:, 1:].tolist() == guided != plain


@pytest.mark.slow
def test_checkpoint():
    assert checkpoint.measure(width=64, layers=3)["relative_difference_of_resumed_losses"] < 1e-6


@pytest.mark.slow
def test_archive():
    (row,) = archive.measure(sizes=(21_000,))["images"].values()
    assert min(row["recall"].values()) >= 0.95
    assert row["duplicates"]["found"] >= 0.95 * row["duplicates"]["planted"]
