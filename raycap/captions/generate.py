"""Captions for a batch of images."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raycap.captions.instructblip.captioner import Captioner, Reading
from raycap.models.decoding.beam import Guide, Rescorer
from raycap.models.decoding.generators import stepper_for
from raycap.models.decoding.search import search
from raycap.models.decoding.settings import Decoding
from raycap.models.decoding.stepper import Stepper
from raycap.models.decoding.t5_layers import encode


class Caption(NamedTuple):
    text: str
    tokens: list[int]


def write_captions(
    model: Captioner,
    images: Tensor,
    prompts: Sequence[str],
    settings: Decoding,
    keys: Sequence[int],
    rescore: Rescorer | Guide | None = None,
) -> list[list[Caption]]:
    """`settings.candidates` captions for each image. `keys` seed each image's samples."""
    return captions_from(model, read_images(model, images, prompts), settings, keys, rescore)


def read_images(model: Captioner, images: Tensor, prompts: Sequence[str]) -> Reading:
    tokenized = {name: each.to(images.device) for name, each in model.text.prompts(prompts).items()}
    return reading_of(model, images, **tokenized)


@torch.no_grad()
def reading_of(model: Captioner, images: Tensor, **prompts: Tensor) -> Reading:
    """`Captioner.read`, by the quicker way that needs no gradient."""
    if model.language_model.config.model_type != "t5":
        return model.read(images, **prompts)
    prefix, mask = model.prefix(images, **prompts)
    return Reading(encode(model.language_model, prefix, mask), mask)


class Readings:
    """Reads batches, and keeps up to `room` bytes of them on the host for when they are decoded again."""

    def __init__(self, model: Captioner, room: int) -> None:
        self.model, self.room = model, room
        self.kept: dict[tuple[str, ...], Reading] = {}

    def of(self, ids: Sequence[str], images: Callable[[], Tensor], prompts: Sequence[str]) -> Reading:
        if (known := self.kept.get(key := (*ids, *prompts))) is not None:
            return Reading(*(part.to(self.model.query_tokens.device) for part in known))
        reading = read_images(self.model, images(), prompts)
        if reading.states.nbytes <= self.room:
            self.kept[key] = Reading(*(part.cpu() for part in reading))
            self.room -= reading.states.nbytes
        return reading


def captions_from(
    model: Captioner,
    reading: Reading,
    settings: Decoding,
    keys: Sequence[int],
    rescore: Rescorer | Guide | None = None,
) -> list[list[Caption]]:
    found = search(stepper_of(model, reading), settings, keys, rescore)
    return [[Caption(model.text.caption(tokens), tokens) for tokens, _ in row] for row in found]


def stepper_of(model: Captioner, reading: Reading) -> Stepper:
    states = (
        {"encoder_outputs": (reading.states,)} if model.has_encoder else {"inputs_embeds": reading.states}
    )
    return stepper_for(model.language_model, states | {"attention_mask": reading.mask}, [model.text.end])


def generate_options(settings: Decoding) -> dict[str, Any]:
    """The same settings under transformers' names."""
    options: dict[str, Any] = {
        "min_new_tokens": settings.min_tokens,
        "max_new_tokens": settings.max_tokens,
        "repetition_penalty": settings.repetition_penalty,
        "no_repeat_ngram_size": settings.no_repeat_ngram,
        "num_return_sequences": settings.candidates,
        "do_sample": settings.sample,
        "num_beams": 1 if settings.sample else settings.beams,
    }
    if settings.sample:
        options |= {"temperature": settings.temperature, "top_k": settings.top_k, "top_p": settings.top_p}
    elif settings.beams > 1:
        options["length_penalty"] = settings.length_penalty
    return options
