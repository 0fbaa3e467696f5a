"""Greedy decoding at real captions' lengths, against the fastest way that transformers offers.

The models have the shapes of MedGemma-4B and Qwen3-VL-8B. Random weights never end a caption, so each side is
told where each one ends. A prompt is text of the length that an image and its instruction take, which spares
every side the tower, and lets transformers' continuous batching take part. `peer` is the fastest of
`generate`, `generate` with a static cache and compilation, and continuous batching, at its best batch size.
"""

import gc
from collections.abc import Callable
from functools import partial
from operator import eq
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from benchmarks.common import vlms
from benchmarks.common.inputs import SOURCE, captions
from benchmarks.common.timing import TURNS, in_turns, lowest_of, timed
from benchmarks.common.xl import FULL, Scale
from raycap.decoding.decoder_only.layers import fuse_decoder
from raycap.decoding.generators import stepper_for
from raycap.decoding.sampling import drawing
from raycap.decoding.settings import Decoding
from raycap.models.devices import Device
from raycap.models.fusing import may_fuse

LIMIT, TOKENS_IN_A_WORD = 128, 1.5
Written = list[list[int]]


def ours(model: Any, prompts: Tensor, lengths: Tensor) -> Written:
    embedded = {
        "inputs_embeds": model.get_input_embeddings()(prompts),
        "attention_mask": torch.ones_like(prompts),
    }
    stepper = stepper_for(model, embedded, [end := model.generation_config.eos_token_id])
    engine, step = (
        drawing(stepper, Decoding(beams=1, max_tokens=LIMIT + 1), range(len(prompts))),
        stepper.step,
    )

    def ending(tokens: Tensor) -> Tensor:
        logits, search = step(tokens), engine.search
        logits[:, 0, end] = torch.where(search.lengths > lengths[search.rows], 1e4, -1e4)
        return logits

    vars(stepper)["step"] = ending
    return [row[0].tokens[:-1] for row in engine.finish()]


def generated(model: Any, prompts: Tensor, lengths: Tensor, size: int, **options: Any) -> Written:
    written, start = [], prompts.shape[1]
    for batch, own in zip(prompts.split(size), lengths.split(size), strict=True):
        stop = hf.StoppingCriteriaList([lambda tokens, scores, own=own: tokens.shape[1] - start >= own])
        rows = model.generate(
            input_ids=batch,
            attention_mask=torch.ones_like(batch),
            do_sample=False,
            min_new_tokens=LIMIT,
            max_new_tokens=LIMIT,
            stopping_criteria=stop,
            **options,
        )
        written += [row[:length] for row, length in zip(rows[:, start:].tolist(), own.tolist(), strict=True)]
    return written


def continuously(model: Any, prompts: Tensor, lengths: Tensor) -> Written:
    config = hf.GenerationConfig(do_sample=False, max_new_tokens=LIMIT, eos_token_id=-1)
    with model.continuous_batching_context_manager(config, persistent_manager=True) as manager:
        for number, (prompt, length) in enumerate(zip(prompts.tolist(), lengths.tolist(), strict=True)):
            manager.add_request(prompt, str(number), max_new_tokens=length)
        done: dict[str, list[int]] = {}
        while len(done) < len(prompts):
            if (result := manager.get_result(timeout=600)) is None or result.error:
                raise RuntimeError(result.error if result else "it gave no answer")
            if result.is_finished():
                done[result.request_id] = result.generated_tokens
    return [done[str(number)] for number in range(len(prompts))]


def race(vlm: vlms.Vlm, device: Device, lengths: Tensor, repeats: int) -> dict[str, Any]:
    on_gpu, side = (
        device.where.type == "cuda",
        getattr(vlm.config, "mm_tokens_per_image", (vlm.side // 32) ** 2),
    )
    theirs, own = (device.serve(vlm.built(device)) for _ in range(2))
    if may_fuse(device.where):  # As a job of some thousand images does.
        fuse_decoder(own.get_decoder())
    prompts = torch.randint(256, (len(lengths), side + 20), device=device.where)
    ways: dict[str, Callable[..., Written]] = {"continuous": continuously} if on_gpu else {}
    for size in (128, 256) if on_gpu else (len(lengths),):
        at = f" at {size}" * on_gpu
        ways[f"generate{at}"] = partial(generated, size=size)
        ways[f"static{at}"] = partial(generated, size=size, cache_implementation="static")
    written: dict[str, Written] = {}

    def rate(name: str) -> float:
        seconds, written[name] = timed(
            ways.get(name, ours), theirs if name in ways else own, prompts, lengths
        )
        return len(lengths) / seconds

    rates, failed = {}, {}
    for name in ways:
        try:
            rates[name] = round(max(rate(name), rate(name)), 1)  # The first call compiles.
        except Exception as error:  # Not every way of transformers' serves every model.
            failed[name] = f"{type(error).__name__}: {error}"
        gc.collect()
    rate("raycap"), rate("raycap")
    best = max(rates, key=rates.__getitem__)
    result = in_turns(
        {"raycap": partial(rate, "raycap"), "peer": partial(rate, best)}, repeats, "captions_per_second"
    )
    same = {name: f"{sum(map(eq, written['raycap'], written[name]))} of {len(lengths)}" for name in rates}
    return result | {"peer": best, "peers": rates, "peers_that_failed": failed, "identical_captions": same}


@torch.no_grad()
def measure(
    device: Device | None = None, scale: Scale | None = None, images: int | None = None, repeats: int = TURNS
) -> dict[str, Any]:
    texts, scale = captions(images or (1024 if device else 32)), scale or (FULL if device else Scale(8, 8))
    counts = np.minimum([round(TOKENS_IN_A_WORD * len(each.split())) + 1 for each in texts], LIMIT)
    on = device or Device.choose(gpu=False)
    lengths = torch.tensor(counts, device=on.where)
    rows = {
        (vlm := shape(scale, texts)).name: race(vlm, on, lengths, repeats)
        for shape in (vlms.medgemma, vlms.qwen)
    }
    return lowest_of(rows) | {"mean_tokens": round(float(counts.mean()), 1), "inputs": SOURCE}
