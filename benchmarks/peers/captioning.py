"""The peers of `caption` and `alpha-sweep`: one process that calls transformers' batched `generate`."""

import csv
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import InstructBlipForConditionalGeneration, InstructBlipProcessor, LogitsProcessor
from transformers.modeling_outputs import BaseModelOutput

from raycap.captions.dmmcs.guide import PENALTY_SCALE, Dmmcs
from raycap.captions.dmmcs.statistics import Statistics

SIZE = 224
TOWER_BATCH = 4
BATCH = 32


class Guidance(LogitsProcessor):
    """DMMCS on whole batches. `generate` adds up each step's scores, so it is given the change in rank."""

    def __init__(self, shared: Dmmcs, tags: list[list[str]], alpha: float, beams: int) -> None:
        rows = shared.rows_of(tags)
        self.cosines, self.medians = shared.words @ shared.tags[rows].mT, shared.medians[rows]
        self.counts = (rows > 0).sum(1).clamp(min=1)
        self.speller, self.alpha, self.beams = shared.speller, alpha, beams
        # Of the last step's candidates: their places, open letters, highest cosines and penalties so far.
        self.places: dict[tuple[int, ...], int] = {}
        self.letters, self.highest, self.paid = (
            rows.new_zeros(1),
            torch.zeros(1, rows.shape[1]),
            torch.zeros(1),
        )

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        best, width = scores.topk(2 * self.beams), 2 * self.beams
        prefixes = [(beam // self.beams, *tokens) for beam, tokens in enumerate(input_ids.tolist())]
        grown = [
            (*prefix, token)
            for prefix, own in zip(prefixes, best.indices.tolist(), strict=True)
            for token in own
        ]
        parents = np.repeat([self.places.get(prefix, 0) for prefix in prefixes], width).tolist()
        self.letters, words = self.speller.add(self.letters[parents], best.indices.flatten())
        images = torch.arange(len(grown)) // (width * self.beams)
        cosines = self.cosines[images[:, None], words]
        highest = self.highest[parents].maximum(cosines[:, :-1].amax(1))
        so_far: Tensor = highest.maximum(cosines[:, -1])
        penalty = (so_far - self.medians[images]).square().sum(1) / self.counts[images]
        paid = self.alpha * PENALTY_SCALE * input_ids.shape[1] * penalty
        change = (1 - self.alpha) * best.values - (paid - self.paid[parents]).view_as(best.values)
        self.places = {each: at for at, each in enumerate(grown)}
        self.highest, self.paid = highest, paid
        return scores.fill_(-torch.inf).scatter_(1, best.indices, change)


class Script:
    """Reads the images once, in small batches, which suit the tower. It keeps the encoder's output."""

    def __init__(self, model: str, files: list[Path], prompt: str) -> None:
        self.network = InstructBlipForConditionalGeneration.from_pretrained(model).eval()
        self.processor = InstructBlipProcessor.from_pretrained(model)
        with ThreadPoolExecutor() as pool:
            images = list(pool.map(_resized, files))
        parts = (images[start : start + TOWER_BATCH] for start in range(0, len(images), TOWER_BATCH))
        self.batches = torch.cat([self._encoded(part, prompt) for part in parts]).split(BATCH)

    def _encoded(self, images: list[Image.Image], prompt: str) -> Tensor:
        network, given = self.network, self.processor(images, [prompt] * len(images), return_tensors="pt")
        queries, tokens = network.query_tokens.expand(len(images), -1, -1), given["input_ids"]
        answers = network.qformer(
            input_ids=given["qformer_input_ids"],
            query_embeds=queries,
            encoder_hidden_states=network.vision_model(given["pixel_values"]).last_hidden_state,
        ).last_hidden_state[:, : queries.shape[1]]
        words = network.get_input_embeddings()(tokens[:, queries.shape[1] :])
        embedded = torch.cat([network.language_projection(answers), words], 1)
        return network.language_model.get_encoder()(inputs_embeds=embedded).last_hidden_state

    def written(self, encoded: Tensor, **options: Any) -> list[str]:
        tokens = self.network.language_model.generate(encoder_outputs=BaseModelOutput(encoded), **options)
        texts = self.processor.batch_decode(tokens, skip_special_tokens=True)
        return [" ".join(text.split()) for text in texts]


def _resized(file: Path) -> Image.Image:
    with Image.open(file) as image:
        return image.resize((SIZE, SIZE), Image.Resampling.BICUBIC).convert("RGB")


def _column(file: Path) -> dict[str, str]:
    with file.open(encoding="utf-8", newline="") as rows:
        return dict(list(csv.reader(rows))[1:])


def caption(model: str, images: str, prompt: str, options: dict[str, Any]) -> dict[str, str]:
    script = Script(model, files := sorted(Path(images).iterdir()), prompt)
    texts = [text for batch in script.batches for text in script.written(batch, **options)]
    return {file.stem: text for file, text in zip(files, texts, strict=True)}


def sweep(
    model: str, data: str, prompt: str, options: dict[str, Any], statistics: str, alphas: list[float]
) -> list[float]:
    """Each alpha's ROUGE-1 on the validation split."""
    from raycap.metrics.rouge import rouge1

    gold, concepts = (_column(Path(data, f"valid_{task}.csv")) for task in ("captions", "concepts"))
    script = Script(model, [Path(data, "valid", f"{key}.jpg") for key in gold], prompt)
    shared = Dmmcs(Statistics.from_bytes(Path(statistics).read_bytes()), script.processor.tokenizer)
    tags, scores = [concepts[key].split(";") for key in gold], []
    for alpha in alphas:
        texts: list[str] = []
        for batch in script.batches:
            own = tags[len(texts) : len(texts) + len(batch)]
            guidance = Guidance(shared, own, alpha, options["num_beams"])
            texts += script.written(batch, logits_processor=[guidance], **options)
        scores.append(float(rouge1(texts, list(gold.values())).mean()))
    return scores


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    with torch.inference_mode():
        print(json.dumps(sweep(**order) if "alphas" in order else caption(**order)))
