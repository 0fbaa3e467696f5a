"""What one training step asks of a GPU, for four full-size models. It counts on a CPU, and times nothing.

`plain` has the passes that the bundled jobs once fixed, and no fast path. `fast` is what an 80 GB card gets.
A fused layer counts as the kernels that Inductor plans for a CPU, and a CUDA graph as one launch.
"""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks.common import vlms
from benchmarks.common.counting import Pretending
from benchmarks.common.inputs import SOURCE, captions
from benchmarks.common.taggers import CONCEPTS, SIZE, tagger
from benchmarks.common.xl import FULL, Scale, instructblip
from benchmarks.training.course import TARGET_TOKENS, alone
from raycap.captions.grpo import GrpoObjective
from raycap.captions.objective import CaptionObjective
from raycap.captions.rewarded import Target
from raycap.captions.settings import DEFAULT_PROMPT, Drawing, Grouping, Lora, Viewing
from raycap.captions.vlm.chat_text import ChatText
from raycap.captions.vlm.families import without_text
from raycap.concepts.taggers.cnn import TaggerObjective
from raycap.metrics.rouge import rouge1
from raycap.models.devices import Device
from raycap.store.folder import Folder
from raycap.training.loop import Loop
from raycap.training.objective import Examples, Objective
from raycap.training.settings import Training

BF16 = Device(torch.device("cpu"), torch.bfloat16)
_STEPS = 64


class Row(NamedTuple):
    objective: Objective
    targets: Sequence[Any]
    """Those of one batch."""
    inputs: np.ndarray
    """One image's."""
    plain: dict[str, Any]
    passes: int = 1
    """On an 80 GB card."""


def tagging(scale: Scale) -> Row:
    objective = TaggerObjective(tagger().requires_grad_(True), False)
    return Row(objective, [[row % CONCEPTS] for row in range(64)], np.ones((SIZE, SIZE, 3), np.uint8), {})


def xl(scale: Scale) -> Row:
    parts = instructblip(scale, texts := captions(64), BF16, Lora())
    tokens, targets = (
        np.ones((257, 1408 // scale.width), np.float16),
        parts.captioner.text.targets(texts, TARGET_TOKENS),
    )
    return Row(CaptionObjective(parts.captioner, DEFAULT_PROMPT), targets, tokens, {"accumulation": 4})


def _gemma(scale: Scale, texts: list[str]) -> tuple[Any, np.ndarray]:
    whole = (vlm := vlms.medgemma(scale, texts)).built(BF16)
    model = without_text(whole, Viewing())
    model.text = ChatText(whole, vlm.processor, vlm.side, None)
    model.apply_recipe("lora", Lora())
    return model, np.ones((vlm.config.mm_tokens_per_image, vlm.config.text_config.hidden_size), np.float16)


def gemma(scale: Scale) -> Row:
    model, tokens = _gemma(scale, texts := captions(64))
    plain = {"accumulation": 8, "activation_checkpointing": True}
    return Row(
        CaptionObjective(model, DEFAULT_PROMPT), model.text.targets(texts, TARGET_TOKENS), tokens, plain, 4
    )


def grpo(scale: Scale) -> Row:
    model, tokens = _gemma(scale, texts := captions(32))
    grouping = Grouping(
        samples=4, updates=3, explore=Drawing(min_tokens=TARGET_TOKENS, max_tokens=TARGET_TOKENS)
    )
    objective = GrpoObjective(model, grouping, lambda written, gold, ids: rouge1(written, gold))
    targets = [Target(str(row), row, text, [0], DEFAULT_PROMPT) for row, text in enumerate(texts)]
    return Row(objective, targets, tokens, {"accumulation": 4, "activation_checkpointing": True}, 4)


ROWS = {"EfficientNet-B0": tagging, "XL, LoRA": xl, "MedGemma, LoRA": gemma, "MedGemma, GRPO": grpo}


class _Counted(Exception):
    pass


def _fast_paths(mode: Pretending) -> ExitStack:
    stack = ExitStack()
    for name in (
        "models.fusing.may_fuse",
        "models.fusing.repays",
        "decoding.cuda_graphs.may_record",
        "decoding.generators.may_record",
        "decoding.decoder_only.unmasked.is_faster",
    ):
        stack.enter_context(mock.patch(f"raycap.{name}", lambda *_: True))
    for name in ("cuda_graphs", "generators"):
        stack.enter_context(mock.patch(f"raycap.decoding.{name}.cuda_graph", mode.recorded))
    stack.enter_context(mock.patch("raycap.models.fusing.BACKEND", mode.compiled))
    stack.enter_context(mock.patch("raycap.training.speedups._TIMED_STEPS", 1))
    return stack


def one_step(build: Callable[[Scale], Row], scale: Scale, is_fast: bool) -> dict[str, float]:
    """Every step has the same examples. The first ones set up, fuse and record, and the last is counted."""
    mode, seen, last = Pretending(), list[Counter[str]](), 4 if is_fast else 2

    def note(history: Any) -> None:
        seen.append(mode.counts.copy())
        if len(seen) == last:
            raise _Counted

    with TemporaryDirectory() as folder, mode.as_on_a_gpu(), _fast_paths(mode) if is_fast else ExitStack():
        row = build(scale)
        vars(row.objective)["arrange"] = lambda order, targets: sorted(order)
        targets = list(islice(cycle(row.targets), _STEPS * len(row.targets)))
        examples = Examples(targets, lambda rows: np.stack([row.inputs] * len(rows)))
        own = {"accumulation": row.passes if row.plain else None} if is_fast else row.plain
        settings = Training(epochs=1, batch_size=len(row.targets), keep="last", **own)
        card: Any = mock.Mock(where=BF16.where, room=lambda: 2**40, peak=lambda: 0)
        loop = Loop(row.objective, examples, examples, settings, BF16, Folder(folder), *[card] * is_fast)
        with suppress(_Counted):
            loop.run(note)
        loop.sharded.engine.destroy()
    gc.collect()
    step = seen[-1] - seen[-2]
    return {name: step[name] for name in ("launches", "operations", "waits")} | {
        "gb": round(step["bytes"] / 1e9, 1)
    }


def measure(scale: Scale = FULL, rows: Sequence[str] = tuple(ROWS)) -> dict[str, Any]:
    with alone(BF16):
        found = {
            name: {way: one_step(ROWS[name], scale, way == "fast") for way in ("plain", "fast")}
            for name in rows
        }
    return {"steps": found, "caption_tokens": TARGET_TOKENS, "inputs": SOURCE}
