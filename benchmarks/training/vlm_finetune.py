"""Three epochs of LoRA on SmolVLM-256M, storing the vision tokens included, against TRL's SFT trainer.

TRL runs the frozen tower in every step. A second peer, a plain loop, caches its tokens as raycap does.
Every side validates and saves after each epoch. Imports and loading the model are not timed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional
from trl import SFTConfig, SFTTrainer

from benchmarks.common.timing import in_turns, timed
from benchmarks.training.vlm_sides import MODEL, Sides, Theirs, sides_of, undistributed
from raycap.captions.objective import CaptionObjective
from raycap.captions.protocol import IGNORED
from raycap.captions.settings import DEFAULT_PROMPT
from raycap.models.padding import pad
from raycap.training.settings import Training

RECIPE = Training(epochs=3, batch_size=4, learning_rate=1e-4, clip=1.0, patience=None)
Targets = list[list[int]]


def ours(sides: Sides, targets: Targets) -> tuple[float, list[float]]:
    parts = sides.ours()
    objective = CaptionObjective(parts.captioner, DEFAULT_PROMPT)
    return timed(sides.data.by_raycap, parts, objective, targets, RECIPE)


@undistributed()
def by_trl(sides: Sides, targets: Targets) -> tuple[float, list[float]]:
    theirs, count = sides.theirs(), sides.data.trained
    rows = [
        {"image": image, "prompt": theirs.prompt, "completion": theirs.processor.decode(tokens)}
        for image, tokens in zip(theirs.images, targets, strict=True)
    ]
    trainer = SFTTrainer(
        theirs.model,
        SFTConfig(
            per_device_train_batch_size=RECIPE.batch_size,
            eval_strategy="epoch",
            max_length=None,
            **theirs.trl_options(RECIPE),
        ),
        train_dataset=Dataset.from_list(rows[:count]),
        eval_dataset=Dataset.from_list(rows[count:]),
        processing_class=theirs.processor,
    )
    seconds, _ = timed(trainer.train)
    return seconds, [each["loss"] for each in trainer.state.log_history if "loss" in each]


def _plain(theirs: Theirs, targets: Targets) -> list[float]:
    prompts, decoder = theirs.cached(), theirs.whole.get_decoder()

    def loss(rows: Sequence[int]) -> Tensor:
        # The padding comes last, so causal attention needs no mask.
        labels, real = pad([targets[row] for row in rows], IGNORED)
        read = torch.cat([prompts[rows], decoder.embed_tokens(labels[:, :-1].clamp(min=0))], 1)
        states = decoder(inputs_embeds=read, use_cache=False).last_hidden_state[:, -labels.shape[1] :]
        return functional.cross_entropy(theirs.whole.lm_head(states[real > 0]), labels[real > 0])

    return theirs.plain_loop(loss, lambda row: loss([row]), RECIPE)


def by_cached_loop(sides: Sides, targets: Targets) -> tuple[float, list[float]]:
    return timed(_plain, sides.theirs(), targets)


def measure(model: str = MODEL, side: int = 512, images: int = 4, repeats: int = 5) -> dict[str, Any]:
    losses = {}
    with sides_of(model, images, side) as sides:
        targets = sides.ours().captioner.text.targets(sides.data.captions, 128)
        ways = {"raycap": ours, "peer": by_trl, "cached_loop": by_cached_loop}

        def rate(name: str) -> float:
            seconds, losses[name] = ways[name](sides, targets)
            return RECIPE.epochs * images / seconds

        result = in_turns({name: partial(rate, name) for name in ways}, repeats, "images_per_second")
    if any(abs(each[0] / losses["raycap"][0] - 1) > 1e-3 for each in losses.values()):
        raise AssertionError(f"The first losses differ: {losses}.")
    ends = {name: [round(each[0], 4), round(each[-1], 4)] for name, each in losses.items()}
    return result | {"first_and_last_loss": ends} | sides.described()
