"""Captions for a batch of images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from raycap.captions.captioner import Captioner
from raycap.decoding.beam import Rescorer
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.t5 import T5Stepper


class Caption(NamedTuple):
    text: str
    tokens: list[int]


@torch.no_grad()
def write_captions(
    model: Captioner,
    images: Tensor,
    prompts: Sequence[str],
    settings: Decoding,
    keys: Sequence[int],
    rescore: Rescorer | None = None,
) -> list[list[Caption]]:
    """`settings.candidates` captions for each image. `keys` seed each image's samples."""
    encoded = {name: each.to(images.device) for name, each in model.text.prompts(prompts).items()}
    prefix, mask = model.prefix(images, **encoded)
    language = model.language_model
    if language.config.model_type == "t5":
        states = language.encoder(inputs_embeds=prefix, attention_mask=mask).last_hidden_state
        found = search(T5Stepper(language, states, mask), settings, keys, rescore)
        rows = [[hypothesis.tokens for hypothesis in row] for row in found]
    elif rescore is not None:
        raise ValueError("Rescoring needs a T5 language model.")
    elif settings.sample:
        # `generate` draws from one stream for the whole batch, so each image is sampled alone.
        rows = []
        for row, key in enumerate(keys):
            torch.manual_seed((key + settings.seed) % 2**63)
            rows += _generate(model, prefix[row : row + 1], mask[row : row + 1], settings)
    else:
        rows = _generate(model, prefix, mask, settings)
    return [[Caption(model.text.caption(tokens), tokens) for tokens in row] for row in rows]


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


def _generate(model: Captioner, prefix: Tensor, mask: Tensor, settings: Decoding) -> list[list[list[int]]]:
    end = model.text.end
    config = GenerationConfig(**generate_options(settings), eos_token_id=end, pad_token_id=end)
    output = model.language_model.generate(
        inputs_embeds=prefix, attention_mask=mask, generation_config=config
    )
    written = output[:, 1:] if model.has_encoder else output
    return [
        [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in row]
        for row in written.view(len(prefix), settings.candidates, -1).tolist()
    ]
