"""`decode --device cuda`: raycap's beam search against transformers' batched `generate`.

The model is Flan-T5-XL with random weights, which seldom end a caption before its 80th token. Each side runs
the encoder too, and has its best batch size.
"""

import statistics
from functools import partial
from operator import eq
from typing import Any

import torch

from benchmarks.common.inputs import SOURCE, captions
from benchmarks.common.timing import in_turns, timed
from benchmarks.common.xl import FULL, Scale, flan_t5, t5_config
from raycap.captions.generate import generate_options
from raycap.captions.instructblip.tiny import learnt_tokenizer
from raycap.decoding.generators import decode
from raycap.decoding.settings import Decoding
from raycap.models.devices import Device
from raycap.models.padding import pad

DS4DH = Decoding(beams=3, min_tokens=5, max_tokens=80, repetition_penalty=1.5, no_repeat_ngram=3)
INPUTS = 256
INPUT_TOKENS = 48
"""InstructBLIP's 32 queries and an instruction."""
BATCH_SIZES = (128, 256)


def ours(model: Any, batch: Any) -> list[list[int]]:
    found = decode(model, batch, DS4DH, range(len(batch["input_ids"])), [model.config.eos_token_id])
    return [row[0].tokens for row in found]


def theirs(model: Any, batch: Any) -> list[list[int]]:
    end, rows = model.config.eos_token_id, model.generate(**batch, **generate_options(DS4DH))[:, 1:].tolist()
    return [row[: row.index(end) + 1] if end in row else row for row in rows]


def _loss(model: Any, batch: Any, written: list[list[int]]) -> float:
    """By transformers' own forward pass."""
    return round(float(model(**batch, labels=pad(written, -100)[0].to(model.device)).loss), 4)


def _random(device: Device, scale: Scale, texts: list[str]) -> tuple[Any, Any, str]:
    tokenizer = learnt_tokenizer(texts, "$A </s>")
    torch.manual_seed(0)
    with device.where:
        model = flan_t5(t5_config(scale, len(tokenizer)))
    return device.serve(model), tokenizer, f"the language model of {scale}"


@torch.inference_mode()
def race(device: Device, repeats: int, scale: Scale = FULL, inputs: int = INPUTS) -> dict[str, Any]:
    on_gpu, prompts = device.where.type == "cuda", [f"Repeat this text: {text}" for text in captions(inputs)]
    sizes = BATCH_SIZES if on_gpu else [inputs]
    model, tokenizer, name = _random(device, scale, prompts)
    options = {"padding": True, "truncation": True, "max_length": INPUT_TOKENS, "return_tensors": "pt"}
    outputs: dict[str, list[list[int]]] = {}

    def rate(side: str, size: int, every: int = 1) -> float:
        decoder, own = ours if side == "raycap" else theirs, prompts[::every]

        def batch(at: int) -> list[list[int]]:
            return decoder(model, tokenizer(own[at : at + size], **options).to(model.device))

        seconds, outputs[side] = timed(lambda: [row for at in range(0, len(own), size) for row in batch(at)])
        return len(own) / seconds

    by_size, sides = {}, {}
    for side in ("raycap", "peer"):
        rate(side, 2, inputs // 2)
        for size in sizes if on_gpu and side == "raycap" else ():
            rate(side, size), rate(side, size)  # It records its graphs, once for all later batches.
        by_size[side] = {size: round(rate(side, size), 2) for size in sizes}
        sides[side] = partial(rate, side, max(by_size[side], key=by_size[side].__getitem__))
    result = in_turns(
        sides | {"one_at_a_time": partial(rate, "one", 1, inputs // 2)},
        repeats,
        "captions_per_second",
    )
    same = sum(map(eq, outputs["raycap"], outputs["peer"]))
    if model.dtype == torch.float32 and same < 0.95 * inputs:
        raise AssertionError(f"Only {same} of {inputs} outputs are the same.")
    # In bf16, rounding sends a search among near-equal tokens another way. It must end as well.
    given = tokenizer(prompts, **options).to(model.device)
    losses = {side: _loss(model, given, outputs[side]) for side in ("raycap", "peer")}
    if abs(losses["raycap"] / losses["peer"] - 1) > 0.02:
        raise AssertionError(f"The outputs are not as likely as each other: their losses are {losses}.")
    return result | {
        "by_batch_size": by_size,
        "identical_outputs": f"{same} of {inputs}",
        "loss_of_outputs": losses,
        "mean_output_tokens": {
            side: round(statistics.fmean(map(len, each)), 1) for side, each in outputs.items()
        },
        "inputs": SOURCE,
        "model": name,
        "threads": torch.get_num_threads(),
    }
