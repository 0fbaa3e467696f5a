"""Two epochs of Mixer, against a plain PyTorch loop. Each side runs the tower once, and pays no start-up.

For each batch that loop runs the Q-Former once, calls `generate` twice, and makes two forward passes. Random
weights seldom end a caption, so both sides write 32 tokens.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.common.inputs import SOURCE
from benchmarks.common.timing import TURNS, in_turns, timed
from benchmarks.common.xl import FULL, ON_CPUS, Parts, Scale
from benchmarks.training.course import PEER, Course, best_passes, course
from raycap.captions.generate import generate_options, write_captions
from raycap.captions.mixer import MixerObjective
from raycap.captions.protocol import IGNORED
from raycap.captions.rewarded import Target
from raycap.captions.settings import DEFAULT_PROMPT, Exploring, Mixing
from raycap.metrics.rouge import rouge1
from raycap.models.devices import Device
from raycap.models.padding import pad
from raycap.training.settings import Training

RECIPE = Training(epochs=2, batch_size=16, learning_rate=2e-6, clip=1.0, patience=None)
MIXING = Mixing(alpha=0.15, rising=False, explore=Exploring(temperature=0.6, min_tokens=32, max_tokens=32))


def reward(captions: Sequence[str], gold: Sequence[str], ids: Sequence[str] = ()) -> np.ndarray:
    return rouge1(captions, gold)


def ours(data: Course, settings: Training) -> float:
    parts = data.model()
    targets = [
        Target(str(row), row, caption, tokens, DEFAULT_PROMPT)
        for row, (caption, tokens) in enumerate(zip(data.captions, data.targets(parts), strict=True))
    ]
    objective = MixerObjective(parts.captioner, MIXING, reward)
    return timed(data.by_raycap, parts, objective, targets, settings)[0]


def _written(parts: Parts, embedded: Tensor, sample: bool) -> Tensor:
    options = generate_options(MIXING.sampling(0) if sample else MIXING.greedy())
    return parts.whole.language_model.generate(inputs_embeds=embedded.detach(), **options)[:, 1:].contiguous()


def theirs(data: Course, settings: Training) -> float:
    parts, where = data.model(), data.device.where
    targets = data.targets(parts)

    def rewards(written: Tensor, rows: Sequence[int]) -> np.ndarray:
        captions = [parts.captioner.text.caption(tokens) for tokens in written.tolist()]
        return reward(captions, [data.captions[row] for row in rows])

    def validate(embedded: Tensor, rows: Sequence[int]) -> np.ndarray:
        return rewards(_written(parts, embedded, False), rows)

    def loss(embedded: Tensor, rows: Sequence[int]) -> Tensor:
        forward = partial(parts.whole.language_model, inputs_embeds=embedded, use_cache=False)
        greedy, sample = (_written(parts, embedded, sample) for sample in (False, True))
        advantage = torch.tensor(
            rewards(sample, rows) - rewards(greedy, rows), dtype=torch.float32, device=where
        )
        labels, real = pad([targets[row] for row in rows], IGNORED)
        gold = forward(labels=labels.to(where)).loss * int(real.sum())
        logits = forward(labels=sample).logits.float()
        drawn = functional.cross_entropy(logits.flatten(0, 1), sample.flatten(), reduction="none")
        return (1 - MIXING.alpha) * gold + MIXING.alpha * (advantage * drawn.view_as(sample).sum(1)).sum()

    return timed(data.by_peer, parts, loss, validate, settings)[0]


@torch.no_grad()
def same_greedy_captions(data: Course) -> str:
    """The sides draw other samples, so their greedy captions are what can be compared."""
    parts, pixels = data.model(), data.device.put(data.pixels[:8])
    prompts, keys = [DEFAULT_PROMPT] * len(pixels), range(len(pixels))
    own = write_captions(parts.captioner.eval(), parts.tower(pixels), prompts, MIXING.greedy(), keys)
    other = _written(parts, parts.embedded(parts.tower(pixels)), False).tolist()
    same = sum(row[0].tokens == tokens for row, tokens in zip(own, other, strict=True))
    # In bf16, rounding sends captions another way sooner or later, but seldom at their first token.
    begun = sum(row[0].tokens[0] == tokens[0] for row, tokens in zip(own, other, strict=True))
    if same < len(own) if data.device.dtype == torch.float32 else begun < len(own) / 2:
        raise AssertionError(f"Only {same} of {len(own)} greedy captions are the same.")
    return f"{same} of {len(own)}"


def measure(
    device: Device | None = None, scale: Scale | None = None, images: int | None = None, repeats: int = TURNS
) -> dict[str, Any]:
    scale, images = scale or (FULL if device else ON_CPUS), images or (64 if device else 16)
    recipe = RECIPE.model_copy(update={"batch_size": 32}) if device else RECIPE
    with course(scale, device or Device.choose(gpu=False), images, max(1, images // 8)) as data:

        def rate(side: Any, settings: Training) -> float:
            return float(settings.epochs * images / side(data, settings))

        sides = {"raycap": partial(rate, ours), "peer": partial(rate, theirs)}
        best = {name: best_passes(side, recipe, (1,)) for name, side in sides.items()}
        result = in_turns(
            {name: partial(sides[name], best[name]) for name in sides}, repeats, "images_per_second"
        )
        return result | {
            "peer": PEER,
            "identical_greedy_captions": same_greedy_captions(data),
            "images": images,
            "inputs": SOURCE,
            "model": str(scale),
        }
