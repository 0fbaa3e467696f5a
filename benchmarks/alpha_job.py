"""The peer of `alpha-sweep`: one decoding job from JPEG files, with transformers' batched `generate`."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import InstructBlipForConditionalGeneration, InstructBlipProcessor, LogitsProcessor

from benchmarks.peers.onnx_taggers import resized
from benchmarks.timing import timed
from raycap.captions.dmmcs.guide import PENALTY_SCALE, Dmmcs
from raycap.captions.dmmcs.statistics import Statistics
from raycap.captions.dmmcs.words import NO_WORD
from raycap.captions.generate import generate_options
from raycap.captions.settings import DEFAULT_PROMPT
from raycap.corpus.layouts.discover import open_corpus
from raycap.metrics.rouge import rouge1
from raycap.models.decoding.settings import Decoding


class Guidance(LogitsProcessor):
    """DMMCS on whole batches. `generate` adds up each step's scores, so it is given the change in rank."""

    def __init__(self, shared: Dmmcs, tags: list[list[str]], alpha: float, beams: int) -> None:
        known = [[shared.tag_rows[tag] + 1 for tag in set(own) if tag in shared.tag_rows] for own in tags]
        most = max(1, *map(len, known))
        rows = torch.tensor([own + [0] * (most - len(own)) for own in known])
        self.cosines, self.medians = shared.words @ shared.tags[rows].mT, shared.medians[rows]
        self.counts = (rows > 0).sum(1).clamp(min=1)
        self.speller, self.alpha, self.beams = shared.speller, alpha, beams
        # Of the last step's candidates: their places, open letters, highest cosines and penalties so far.
        self.places: dict[tuple[int, ...], int] = {}
        self.letters, self.highest, self.paid = [""], torch.zeros(1, most), torch.zeros(1)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        best, width = scores.topk(2 * self.beams), 2 * self.beams
        prefixes = [(beam // self.beams, *tokens) for beam, tokens in enumerate(input_ids.tolist())]
        grown = [
            (*prefix, token)
            for prefix, own in zip(prefixes, best.indices.tolist(), strict=True)
            for token in own
        ]
        parents = np.repeat([self.places.get(prefix, 0) for prefix in prefixes], width).tolist()
        moves = [
            self.speller.add(self.letters[at], each[-1]) for at, each in zip(parents, grown, strict=True)
        ]
        images, highest = torch.arange(len(grown)) // (width * self.beams), self.highest[parents]
        for place in range(max(len(move[2]) for move in moves)):
            closed = [move[2][place] if place < len(move[2]) else NO_WORD for move in moves]
            highest = highest.maximum(self.cosines[images, closed])
        so_far: Tensor = highest.maximum(self.cosines[images, [move[1] for move in moves]])
        penalty = (so_far - self.medians[images]).square().sum(1) / self.counts[images]
        paid = self.alpha * PENALTY_SCALE * input_ids.shape[1] * penalty
        change = (1 - self.alpha) * best.values - (paid - self.paid[parents]).view_as(best.values)
        self.places, self.letters = {each: at for at, each in enumerate(grown)}, [move[0] for move in moves]
        self.highest, self.paid = highest, paid
        return scores.fill_(-torch.inf).scatter_(1, best.indices, change)


@torch.inference_mode()
def main(data: str, model: str, statistics: str, decoding: dict[str, Any], alpha: float, batch: int) -> Any:
    """The validation split's captions, and their ROUGE-1."""
    network = InstructBlipForConditionalGeneration.from_pretrained(model).eval()
    processor, settings = InstructBlipProcessor.from_pretrained(model), Decoding(**decoding)
    shared = Dmmcs(Statistics.from_bytes(Path(statistics).read_bytes()), processor.tokenizer)
    corpus, written = open_corpus(data), []
    split, tags, gold = (
        corpus.split("valid"),
        corpus.labels("valid", "concepts"),
        corpus.labels("valid", "captions"),
    )
    for ids in (split.ids[start : start + batch] for start in range(0, len(split.ids), batch)):
        images = [resized(split.files[key].path) for key in ids]
        inputs = processor(images, [DEFAULT_PROMPT] * len(ids), return_tensors="pt")
        guidance = [Guidance(shared, [tags[key] for key in ids], alpha, settings.beams)]
        tokens = network.generate(**inputs, **generate_options(settings), logits_processor=guidance)
        written += [
            " ".join(each.split()) for each in processor.batch_decode(tokens, skip_special_tokens=True)
        ]
    return {"captions": written, "rouge1": rouge1(written, [gold[key] for key in split.ids]).mean()}


if __name__ == "__main__":
    seconds, found = timed(main, **json.loads(sys.argv[1]))
    print(json.dumps(found | {"seconds": seconds}))
