"""GRPO with LoRA on SmolVLM-256M, storing the vision tokens included, against TRL's GRPO trainer.

TRL runs the tower and the prompt for each sample: to draw it, under the starting model, and to learn. A
second peer, a plain loop, caches the tokens. Every sample has 24 tokens, so all sides do the same work. Each
side ends by captioning one more image, and by saving. Imports and loading the model are not timed.
On a GPU, the model has MedGemma's shape, and a batch has 8 images.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from benchmarks.common.timing import TURNS, in_turns, timed
from benchmarks.common.xl import FULL, Scale
from benchmarks.training.course import Course, share_of_card
from benchmarks.training.vlm_sides import Sides, Theirs, sides_of, undistributed
from raycap.captions.generate import generate_options, write_captions
from raycap.captions.grpo import GrpoObjective
from raycap.captions.rewarded import Target
from raycap.captions.settings import DEFAULT_PROMPT, Drawing, Grouping
from raycap.metrics.rouge import rouge1
from raycap.models.devices import Device
from raycap.training.settings import Training

TOKENS = 24
RECIPE = Training(epochs=1, batch_size=2, learning_rate=5e-6, clip=1.0, patience=None)
GROUPING = Grouping(samples=4, cut_penalty=0, explore=Drawing(min_tokens=TOKENS, max_tokens=TOKENS))
GREEDY = generate_options(GROUPING.greedy())


def _recipe(data: Course) -> Training:
    return RECIPE.model_copy(update={"batch_size": 8}) if data.device.where.type == "cuda" else RECIPE


def reward(captions: Sequence[str], gold: Sequence[str], ids: Sequence[str] = ()) -> np.ndarray:
    return rouge1(captions, gold)


def ours(sides: Sides) -> float:
    parts = sides.ours()
    targets = [
        Target(str(row), row, caption, [0], DEFAULT_PROMPT) for row, caption in enumerate(sides.data.captions)
    ]
    objective = GrpoObjective(parts.captioner, GROUPING, reward)
    return timed(sides.data.by_raycap, parts, objective, targets, _recipe(sides.data))[0]


@undistributed()
def by_trl(sides: Sides) -> float:
    theirs, count = sides.theirs(), sides.data.trained
    rows = [
        {"image": image, "prompt": [{"role": "user", "content": DEFAULT_PROMPT}], "gold": caption}
        for image, caption in zip(theirs.images, sides.data.captions[:count], strict=False)
    ]

    def rewards(completions: list[Any], gold: list[str], **unused: Any) -> list[float]:
        return list(reward([each[0]["content"] for each in completions], gold))

    settings = GRPOConfig(
        per_device_train_batch_size=_recipe(sides.data).batch_size * GROUPING.samples,
        num_generations=GROUPING.samples,
        max_completion_length=TOKENS,
        generation_kwargs={"min_new_tokens": TOKENS, "suppress_tokens": [theirs.whole.config.image_token_id]},
        beta=GROUPING.kl,
        epsilon=GROUPING.clip,
        num_iterations=GROUPING.updates,
        loss_type="grpo",
        **theirs.trl_options(RECIPE),
    )
    trainer = GRPOTrainer(
        theirs.model,
        rewards,
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=theirs.processor,
    )
    validate = partial(theirs.whole.generate, **theirs.inputs(count), **GREEDY, use_cache=True)
    return timed(lambda: (trainer.train(), validate()))[0]


def _plain(theirs: Theirs) -> None:
    prompts, count = theirs.cached(), GROUPING.samples
    with torch.device("meta"):  # Not every whole model generates from embedded prompts.
        language = AutoModelForCausalLM.from_config(theirs.whole.config.text_config)
    language.model, language.lm_head = theirs.whole.get_decoder(), theirs.whole.lm_head

    def written(rows: Sequence[int], options: dict[str, Any]) -> Tensor:
        mask = torch.ones(prompts[rows].shape[:2], dtype=torch.long, device=theirs.where)
        return language.generate(inputs_embeds=prompts[rows], attention_mask=mask, **options)

    def loss(rows: Sequence[int]) -> Tensor:
        samples, each = written(rows, generate_options(GROUPING.sampling(0))), np.repeat(rows, count)
        captions = theirs.processor.batch_decode(samples, skip_special_tokens=True)
        rewards = torch.tensor(reward(captions, [theirs.data.captions[row] for row in each])).view(-1, count)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        read = torch.cat([prompts[each], theirs.whole.get_input_embeddings()(samples[:, :-1])], 1)

        def log_probabilities() -> Tensor:
            logits = theirs.whole(inputs_embeds=read, use_cache=False, logits_to_keep=TOKENS).logits
            return logits.float().log_softmax(-1).gather(-1, samples[..., None])[..., 0]

        with torch.no_grad(), theirs.model.disable_adapter():
            starting = log_probabilities()
        now = log_probabilities()
        ratio, gap = (now - now.detach()).exp(), starting - now
        return (
            ratio * (GROUPING.kl * (gap.exp() - gap - 1) - advantages.float().to(theirs.where).view(-1, 1))
        ).mean()

    theirs.plain_loop(loss, lambda row: written([row], GREEDY), _recipe(theirs.data))


def by_cached_loop(sides: Sides) -> float:
    return timed(_plain, sides.theirs())[0]


def require_same_greedy_caption(sides: Sides) -> None:
    """The sides draw other samples, so a greedy caption is what can be compared."""
    parts, theirs = sides.ours(), sides.theirs()
    tokens = parts.tower(sides.data.device.put(sides.data.pixels[:1]))
    ((own,),) = write_captions(parts.captioner.eval(), tokens, [DEFAULT_PROMPT], GROUPING.greedy(), [0])
    ends = {"eos_token_id": parts.captioner.text.ends}
    if own.tokens != (
        other := theirs.whole.generate(**theirs.inputs(0), **GREEDY, **ends)[0, -TOKENS:].tolist()
    ):
        raise AssertionError(f"The greedy captions differ: {own.tokens} and {other}.")


def measure(
    device: Device | None = None, scale: Scale = FULL, images: int | None = None, repeats: int = TURNS
) -> dict[str, Any]:
    ways, count = (
        {"raycap": ours, "peer": by_trl, "cached_loop": by_cached_loop},
        images or (128 if device else 2),
    )
    with sides_of(device, count, scale) as sides:
        # In bf16, rounding sends a random model's search another way.
        if is_exact := sides.data.device.dtype == torch.float32:
            require_same_greedy_caption(sides)
        rates = {name: partial(lambda way: count / way(sides), way) for name, way in ways.items()}
        result = in_turns(rates, repeats, "images_per_second")
        result |= share_of_card(
            sides.data.device, partial(ours, sides), count, result["images_per_second"]["raycap"]
        )
    return (
        result
        | {"identical_greedy_caption": is_exact or None, "samples": GROUPING.samples}
        | sides.described()
    )
