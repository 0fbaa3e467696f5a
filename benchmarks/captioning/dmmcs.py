"""Beam search with DMMCS against the same search without it, on the inputs of the `decode` benchmark.

Every caption is made to run to the same length, so that both sides take the same steps. The guide's tables
are made once, as on a worker. `ratio` is guided speed over plain speed.
"""

import os
import statistics
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.captioning.decode_on_gpu import INPUT_TOKENS
from benchmarks.common.timing import TURNS, in_turns, timed
from raycap.captions.dmmcs.guide import Dmmcs
from raycap.captions.dmmcs.statistics import learn
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.phantoms import LESIONS, MODALITIES, REGIONS, draw_phantom
from raycap.decoding.generators import decode
from raycap.decoding.settings import Decoding

AUEB = Decoding(beams=5, min_tokens=32, max_tokens=32)
MODEL = "google/flan-t5-small"
INPUTS = 32
WIDTH = 384


def examples() -> tuple[str, list[tuple[str, Any]], dict[str, str]]:
    if shared := os.environ.get("RAYCAP_SHARED"):
        corpus = open_corpus(f"{shared}/data/roco-sample")
        tags = corpus.labels("train", "concepts")
        pairs = [(caption, tags[key]) for key, caption in corpus.labels("train", "captions").items()]
        return "ROCO captions and concepts", pairs, corpus.names
    rng = np.random.default_rng(0)
    names = {each.cui: each.name for group in (MODALITIES, REGIONS, LESIONS) for each in group}
    drawn = [draw_phantom(rng) for _ in range(INPUTS)]
    return (
        "phantoms, because RAYCAP_SHARED is not set",
        [(each.caption, each.cuis) for each in drawn],
        names,
    )


@torch.inference_mode()
def measure(repeats: int = TURNS) -> dict[str, Any]:
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(MODEL).eval(),
        AutoTokenizer.from_pretrained(MODEL),
    )
    (source, pairs, names), rng = examples(), np.random.default_rng(0)
    # The cost depends on the vectors' width, which is the default encoder's, and not on their values.
    learnt = learn(pairs, names, lambda words: {word: rng.normal(size=WIDTH) for word in words})
    prompts, tags = (
        [f"Repeat this text: {text}" for text, _ in pairs[:INPUTS]],
        [own for _, own in pairs[:INPUTS]],
    )
    batch = tokenizer(prompts, padding=True, truncation=True, max_length=INPUT_TOKENS, return_tensors="pt")

    tabling, shared = timed(Dmmcs, learnt, tokenizer)

    def run(alpha: float | None) -> list[list[int]]:
        guide = None if alpha is None else shared.guide(tags, alpha)
        return [
            row[0].tokens
            for row in decode(model, batch, AUEB, range(INPUTS), [tokenizer.eos_token_id], guide)
        ]

    at_zero, outputs = run(0), {}

    def rate(name: str, alpha: float | None) -> float:
        seconds, outputs[name] = timed(run, alpha)
        return INPUTS / seconds

    sides = {"raycap": lambda: rate("guided", 0.1), "peer": lambda: rate("plain", None)}
    result = in_turns(sides, repeats, "captions_per_second")

    def same_as_plain(rows: list[list[int]]) -> str:
        return f"{sum(one == other for one, other in zip(rows, outputs['plain'], strict=True))} of {INPUTS}"

    return result | {
        "peer": "raycap's beam search without DMMCS",
        "same_as_plain": {"alpha 0": same_as_plain(at_zero), "alpha 0.1": same_as_plain(outputs["guided"])},
        "seconds_for_the_tables": round(tabling, 2),
        "tags_per_image": round(statistics.fmean(map(len, tags)), 1),
        "inputs": source,
        "model": MODEL,
        "threads": torch.get_num_threads(),
    }
