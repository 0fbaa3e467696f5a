"""raycap's beam search against transformers' batched `generate`, each at its best batch size.

Flan-T5-small restates real captions, so that outputs end at the lengths that captions do. Its input is
cut to 48 tokens, which is InstructBLIP's 32 queries and an instruction. Both sides run the encoder.
"""

import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.timing import timed
from raycap.captions.generate import generate_options
from raycap.corpus.phantoms import draw_phantom
from raycap.corpus.tables import read_captions
from raycap.decoding.models import decode
from raycap.decoding.settings import Decoding

MODEL = "google/flan-t5-small"
DS4DH = Decoding(beams=3, min_tokens=5, max_tokens=80, repetition_penalty=1.5, no_repeat_ngram=3)
INPUTS = 128
INPUT_TOKENS = 48
BATCH_SIZES = (16, 32, 64, 128)
REPEATS = 3

Decoder = Callable[[Any], list[list[int]]]


def captions() -> tuple[str, list[str]]:
    if shared := os.environ.get("RAYCAP_SHARED"):
        return "ROCO captions", list(read_captions(f"{shared}/data/roco-sample/valid_captions.csv").values())[
            :INPUTS
        ]
    rng = np.random.default_rng(0)
    drawn = [" ".join(draw_phantom(rng).caption for _ in range(rng.integers(1, 4))) for _ in range(INPUTS)]
    return "synthetic captions, because RAYCAP_SHARED is not set", drawn


def ours(model: Any, batch: Any) -> list[list[int]]:
    found = decode(model, batch, DS4DH, range(len(batch["input_ids"])), [model.config.eos_token_id])
    return [row[0].tokens for row in found]


def theirs(model: Any, batch: Any) -> list[list[int]]:
    end, rows = model.config.eos_token_id, model.generate(**batch, **generate_options(DS4DH))[:, 1:].tolist()
    return [row[: row.index(end) + 1] if end in row else row for row in rows]


@torch.inference_mode()
def measure() -> dict[str, Any]:
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(MODEL).eval(),
        AutoTokenizer.from_pretrained(MODEL),
    )
    source, texts = captions()
    prompts = [f"Repeat this text: {text}" for text in texts]
    options = {"padding": True, "truncation": True, "max_length": INPUT_TOKENS, "return_tensors": "pt"}

    def run(decoder: Decoder, size: int, count: int = INPUTS) -> list[list[int]]:
        return [
            row
            for at in range(0, count, size)
            for row in decoder(tokenizer(prompts[at : at + size], **options))
        ]

    sides: dict[str, Decoder] = {"raycap": partial(ours, model), "peer": partial(theirs, model)}
    by_size, best, outputs = {}, {}, {}
    for name, decoder in sides.items():
        run(decoder, 2, 2)
        by_size[name] = {size: round(INPUTS / timed(run, decoder, size)[0], 2) for size in BATCH_SIZES}
        best[name] = max(BATCH_SIZES, key=by_size[name].__getitem__)
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(REPEATS):
        for name, decoder in sides.items():
            seconds, outputs[name] = timed(run, decoder, best[name])
            rates[name].append(INPUTS / seconds)
    rate = {name: statistics.median(each) for name, each in rates.items()}
    return {
        "ratio": round(rate["raycap"] / rate["peer"], 2),
        "captions_per_second": {name: round(each, 2) for name, each in rate.items()},
        "best_batch_size": best,
        "by_batch_size": by_size,
        "identical_outputs": f"{sum(a == b for a, b in zip(*outputs.values(), strict=True))} of {INPUTS}",
        "mean_output_tokens": round(statistics.fmean(map(len, outputs["peer"])), 1),
        "inputs": source,
        "model": MODEL,
        "threads": torch.get_num_threads(),
    }
