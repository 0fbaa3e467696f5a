"""raycap's BERTScore against the bert-score package, which gets all pairs in one call.

The models are the open profile's, and two layers of the official one's shape with random weights. Both sides
preprocess and tokenise inside the timing, and load the model and count IDF outside it. No text comes twice.

In a batch, bert-score gives padding a cosine of 0, which wins where a token's real cosines are all negative.
So the scores are checked against its scores of one pair at a time.
"""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from bert_score import BERTScorer
from transformers import AutoTokenizer, DebertaConfig, DebertaModel

from benchmarks.common.inputs import SOURCE, captions
from benchmarks.common.timing import TURNS, in_turns, lowest_of, timed
from raycap.metrics.model_based.bertscore import BertScore
from raycap.metrics.rouge import preprocess
from raycap.metrics.settings import MetricModels
from raycap.models.devices import Device
from raycap.pretrained import resolve

MODEL = MetricModels().bertscore_open
PAIRS = 300
TOLERANCE = 1e-5


def _save_deberta(folder: str) -> None:
    (tokenizer := AutoTokenizer.from_pretrained(MODEL)).save_pretrained(folder)
    config = DebertaConfig(
        vocab_size=len(tokenizer),
        hidden_size=1024,
        intermediate_size=4096,
        num_attention_heads=16,
        num_hidden_layers=2,
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_biased_input=False,
    )
    torch.manual_seed(0)
    DebertaModel(config).save_pretrained(folder)


def _row(model: str, texts: list[str], repeats: int) -> dict[str, Any]:
    candidates, references = texts[::2], texts[1::2]
    ours = BertScore(resolve(model), None, Device.choose(gpu=False))
    layer, cleaned = ours.model.config.num_hidden_layers, [preprocess(text) for text in references]
    peer = BERTScorer(model, layer, nthreads=0, idf=True, idf_sents=cleaned, device="cpu")

    def theirs(*sides: list[str], batch_size: int = 64) -> np.ndarray:
        texts = ([preprocess(text) for text in side] for side in sides)
        precision, recall, harmonic = peer.score(*texts, batch_size=batch_size)
        return np.stack([harmonic, precision, recall])

    works: dict[str, Any] = {"raycap": ours.score, "peer": theirs}
    outputs = {}

    def rate(side: str) -> float:
        ours.weigh_by(references)  # It empties the cache too.
        seconds, outputs[side] = timed(works[side], candidates, references)
        return len(candidates) / seconds

    for work in works.values():
        work(candidates[:2], references[:2])
    result = in_turns({side: partial(rate, side) for side in works}, repeats, "pairs_per_second")
    singly = theirs(candidates, references, batch_size=1)
    if (difference := float(np.abs(outputs["raycap"] - singly).max())) > TOLERANCE:
        raise AssertionError(f"The scores differ by {difference:.1e}.")
    padded = outputs["peer"][0] - outputs["raycap"][0]
    return result | {
        "largest_difference": difference,
        "peers_batched_f": {
            "largest_difference": float(padded.max()),
            "mean_difference": float(padded.mean()),
        },
    }


def measure(repeats: int = TURNS) -> dict[str, Any]:
    texts = captions(2 * PAIRS)
    with TemporaryDirectory() as folder:
        _save_deberta(folder)
        models = {MODEL: MODEL, "two layers of DeBERTa-xlarge, with random weights": folder}
        rows = {name: _row(model, texts, repeats) for name, model in models.items()}
    return lowest_of(rows) | {
        "peer": "bert-score, with all pairs in one call",
        "pairs": PAIRS,
        "inputs": SOURCE,
        "threads": torch.get_num_threads(),
    }
