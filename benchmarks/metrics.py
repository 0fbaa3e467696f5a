"""raycap's BERTScore against the bert-score package, called pair by pair as the challenge's evaluator does.

The model is the open profile's. Both sides preprocess and tokenise inside the timing, and load the model and
count IDF outside it. With real captions no text comes twice, and each repeat starts with an empty cache.
"""

import os
import statistics
from functools import partial
from typing import Any

import numpy as np
import torch
from bert_score import BERTScorer

from benchmarks.timing import timed
from raycap.corpus.phantoms import draw_phantom
from raycap.corpus.tables.labels import read_captions
from raycap.metrics.model_based.bertscore import BertScore
from raycap.metrics.rouge import preprocess
from raycap.metrics.settings import MetricModels
from raycap.models.devices import Device
from raycap.models.pretrained import resolve

MODEL = MetricModels().bertscore_open
PAIRS = 500
REPEATS = 3
TOLERANCE = 1e-5


def captions(count: int) -> tuple[str, list[str]]:
    if shared := os.environ.get("RAYCAP_SHARED"):
        table = read_captions(f"{shared}/data/roco-sample/train_captions.csv")
        distinct = {cleaned: text for text in table.values() if (cleaned := preprocess(text).strip())}
        return "ROCO captions", list(distinct.values())[:count]
    rng = np.random.default_rng(0)
    drawn = [" ".join(draw_phantom(rng).caption for _ in range(rng.integers(2, 5))) for _ in range(count)]
    return "synthetic captions, because RAYCAP_SHARED is not set", drawn


def theirs(scorer: Any, candidates: list[str], references: list[str], size: int) -> np.ndarray:
    parts = []
    for at in range(0, len(candidates), size):
        own, true = ([preprocess(text) for text in side[at : at + size]] for side in (candidates, references))
        precision, recall, harmonic = scorer.score(own, true)
        parts.append(np.stack([harmonic, precision, recall]))
    return np.concatenate(parts, axis=1)


def measure(pairs: int = PAIRS, repeats: int = REPEATS) -> dict[str, Any]:
    source, texts = captions(2 * pairs)
    candidates, references = texts[:pairs], texts[pairs:]
    ours = BertScore(resolve(MODEL), None, Device.choose(gpu=False))
    layer, cleaned = ours.model.config.num_hidden_layers, [preprocess(text) for text in references]
    peer = BERTScorer(MODEL, layer, nthreads=0, idf=True, idf_sents=cleaned, device="cpu")
    sides: dict[str, Any] = {
        "raycap": ours.score,
        "peer": partial(theirs, peer, size=1),
        "peer_in_one_call": partial(theirs, peer, size=pairs),
    }
    rates: dict[str, list[float]] = {name: [] for name in sides}
    outputs = {}
    for side in sides.values():
        side(candidates[:2], references[:2])
    for _ in range(repeats):
        ours.weigh_by(references)
        for name, side in sides.items():
            seconds, outputs[name] = timed(side, candidates, references)
            rates[name].append(pairs / seconds)
    if (difference := float(np.abs(outputs["raycap"] - outputs["peer"]).max())) > TOLERANCE:
        raise AssertionError(f"The scores differ by {difference:.1e}.")
    rate = {name: statistics.median(each) for name, each in rates.items()}
    return {
        "ratio": round(rate["raycap"] / rate["peer"], 2),
        "ratio_to_peer_in_one_call": round(rate["raycap"] / rate["peer_in_one_call"], 2),
        "pairs_per_second": {name: round(each, 1) for name, each in rate.items()},
        "largest_difference": difference,
        "pairs": pairs,
        "inputs": source,
        "model": MODEL,
        "threads": torch.get_num_threads(),
    }
