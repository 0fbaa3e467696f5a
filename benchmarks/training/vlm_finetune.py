"""Three epochs of LoRA on SmolVLM-256M, storing the vision tokens included, against TRL's SFT trainer.

On a GPU, the model has MedGemma's shape, and the peers get Liger's kernels if those are installed.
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

from benchmarks.common.timing import TURNS, in_turns, timed
from benchmarks.common.xl import FULL, Scale
from benchmarks.training.course import TARGET_TOKENS, share_of_card
from benchmarks.training.vlm_sides import Sides, Theirs, sides_of, undistributed
from raycap.captions.objective import CaptionObjective
from raycap.captions.protocol import IGNORED
from raycap.captions.settings import DEFAULT_PROMPT
from raycap.models.devices import Device
from raycap.models.padding import pad
from raycap.training.settings import Training

RECIPE = Training(epochs=3, batch_size=4, learning_rate=1e-4, clip=1.0, patience=None)
_BATCH_ON_A_GPU = 16
Targets = list[list[int]]


def _recipe(sides: Sides) -> Training:
    return (
        RECIPE.model_copy(update={"batch_size": _BATCH_ON_A_GPU})
        if sides.data.device.where.type == "cuda"
        else RECIPE
    )


def ours(sides: Sides, targets: Targets) -> tuple[float, list[float]]:
    parts = sides.ours()
    objective = CaptionObjective(parts.captioner, DEFAULT_PROMPT)
    return timed(sides.data.by_raycap, parts, objective, targets, _recipe(sides))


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
            per_device_train_batch_size=_recipe(sides).batch_size,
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


def _plain(theirs: Theirs, targets: Targets, recipe: Training) -> list[float]:
    prompts, decoder = theirs.cached(), theirs.whole.get_decoder()

    def loss(rows: Sequence[int]) -> Tensor:
        # The padding comes last, so causal attention needs no mask.
        labels, real = (each.to(theirs.where) for each in pad([targets[row] for row in rows], IGNORED))
        read = torch.cat([prompts[rows], decoder.embed_tokens(labels[:, :-1].clamp(min=0))], 1)
        states = decoder(inputs_embeds=read, use_cache=False).last_hidden_state[:, -labels.shape[1] :]
        return functional.cross_entropy(theirs.whole.lm_head(states[real > 0]).float(), labels[real > 0])

    return theirs.plain_loop(loss, lambda row: loss([row]), recipe)


def by_cached_loop(sides: Sides, targets: Targets) -> tuple[float, list[float]]:
    return timed(_plain, sides.theirs(), targets, _recipe(sides))


def measure(
    device: Device | None = None, scale: Scale = FULL, images: int | None = None, repeats: int = TURNS
) -> dict[str, Any]:
    losses, images = {}, images or (512 if device else 4)
    with sides_of(device, images, scale) as sides:
        targets = sides.ours().captioner.text.targets(sides.data.captions, TARGET_TOKENS if device else 128)
        ways = {"raycap": ours, "peer": by_trl, "cached_loop": by_cached_loop}

        def rate(name: str) -> float:
            seconds, losses[name] = ways[name](sides, targets)
            return RECIPE.epochs * images / seconds

        result = in_turns({name: partial(rate, name) for name in ways}, repeats, "images_per_second")
        own = result["images_per_second"]["raycap"]
        result |= share_of_card(sides.data.device, partial(ours, sides, targets), RECIPE.epochs * images, own)
    # On a GPU each side draws its own first batch, and the plain loop reads Gemma's images causally.
    if not device and any(abs(each[0] / losses["raycap"][0] - 1) > 1e-3 for each in losses.values()):
        raise AssertionError(f"The first losses differ: {losses}.")
    ends = {name: [round(each[0], 4), round(each[-1], 4)] for name, each in losses.items()}
    return result | {"first_and_last_loss": ends} | sides.described()
