"""raycap's beam search against CTranslate2's: fp32 against fp32, and int8 against int8.

Flan-T5 restates real captions, so that outputs end at the lengths that captions do. Both sides run the
encoder, take all inputs as one batch, and have their models loaded. The settings are DS4DH's, as far as both
sides mean the same by them: there is no repetition penalty, and the search stops early.

Some outputs differ even in fp32, because CTranslate2 rules out repeated n-grams and early endings before the
softmax, and raycap after it, as transformers does.
"""

import statistics
from functools import partial
from operator import eq
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.captioning import decode_on_gpu
from benchmarks.common.inputs import SOURCE, captions
from benchmarks.common.timing import TURNS, in_turns, lowest_of, timed
from raycap.decoding.generators import decode
from raycap.decoding.settings import Decoding
from raycap.metrics.rouge import rouge1
from raycap.models.devices import Device

INPUTS = {"google/flan-t5-small": 64, "google/flan-t5-base": 24}
SETTINGS = Decoding(beams=3, min_tokens=5, max_tokens=80, no_repeat_ngram=3, early_stopping=True)


def _rows(name: str, texts: list[str], repeats: int, folder: Path) -> dict[str, Any]:
    from benchmarks.peers.ctranslate import Translator, convert

    convert(name, folder)
    tokenizer, rows = AutoTokenizer.from_pretrained(name), {}
    options = {"truncation": True, "max_length": decode_on_gpu.INPUT_TOKENS}
    prompts = [f"Repeat this text: {text}" for text in texts]
    outputs: dict[tuple[str, str], list[list[int]]] = {}

    def ours(model: Any, given: list[str]) -> list[list[int]]:
        batch = tokenizer(given, padding=True, return_tensors="pt", **options)
        found = decode(model, batch, SETTINGS, range(len(given)), [tokenizer.eos_token_id])
        return [row[0].tokens for row in found]

    def theirs(translator: Translator, given: list[str]) -> list[list[int]]:
        return translator(tokenizer(given, **options)["input_ids"], SETTINGS)

    def rate(key: tuple[str, str], work: Any) -> float:
        seconds, outputs[key] = timed(work, prompts)
        return len(prompts) / seconds

    for precision in ("fp32", "int8"):
        model = Device.choose(False, precision).serve(AutoModelForSeq2SeqLM.from_pretrained(name))
        peer = Translator(folder, tokenizer, precision, torch.get_num_threads())
        works = {"raycap": partial(ours, model), "peer": partial(theirs, peer)}
        for work in works.values():
            work(prompts[:3])
        sides = {side: partial(rate, (side, precision), work) for side, work in works.items()}
        rows[f"{name} in {precision}"] = in_turns(sides, repeats, "captions_per_second") | {
            "captions": len(texts),
            "outputs": {
                side: _described(outputs[side, precision], outputs["raycap", "fp32"], tokenizer, texts)
                for side in sides
            },
        }
    return rows


def _described(written: list[list[int]], exact: list[list[int]], tokenizer: Any, texts: list[str]) -> Any:
    return {
        "same_as_raycap_in_fp32": sum(map(eq, written, exact)),
        "mean_tokens": round(statistics.fmean(map(len, written)), 1),
        "rouge1_against_the_input": round(
            float(rouge1(tokenizer.batch_decode(written, skip_special_tokens=True), texts).mean()), 4
        ),
    }


@torch.inference_mode()
def measure(device: Device | None = None, repeats: int = TURNS) -> dict[str, Any]:
    if device:
        return decode_on_gpu.race(device, repeats)
    rows: dict[str, Any] = {}
    for name, count in INPUTS.items():
        with TemporaryDirectory() as folder:
            rows |= _rows(name, captions(count), repeats, Path(folder, "converted"))
    return lowest_of(rows) | {"peer": "CTranslate2", "inputs": SOURCE, "threads": torch.get_num_threads()}
