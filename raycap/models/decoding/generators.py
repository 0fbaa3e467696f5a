"""raycap's search on any transformers generator."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raycap.models.decoding.beam import Guide, Rescorer
from raycap.models.decoding.cached import CachedStepper
from raycap.models.decoding.search import search
from raycap.models.decoding.settings import Decoding
from raycap.models.decoding.stepper import Hypothesis, Stepper
from raycap.models.decoding.t5 import T5Stepper
from raycap.models.decoding.t5_graphed import GraphedT5Stepper
from raycap.models.decoding.t5_layers import encode

GRAPHS = "RAYCAP_CUDA_GRAPHS"
"""The variable that turns CUDA graphs off, with 0."""


@torch.no_grad()
def stepper_for(model: Any, inputs: Mapping[str, Any], ends: Sequence[int]) -> Stepper:
    """`inputs` are those of the model's forward pass, padded on the left for a decoder-only model."""
    if model.config.model_type != "t5" or set(ends) != {model.config.eos_token_id}:
        return CachedStepper(model, inputs, ends)
    mask = inputs["attention_mask"]
    if "encoder_outputs" in inputs:
        encoded = inputs["encoder_outputs"][0]
    elif "input_ids" in inputs:
        encoded = encode(model, model.encoder.embed_tokens(inputs["input_ids"]), mask)
    else:
        encoded = encode(model, inputs["inputs_embeds"], mask)
    graphs = encoded.is_cuda and os.environ.get(GRAPHS) != "0"
    return (GraphedT5Stepper if graphs else T5Stepper)(model, encoded, mask)


def decode(
    model: Any,
    inputs: Mapping[str, Any],
    settings: Decoding,
    keys: Sequence[int],
    ends: Sequence[int],
    rescore: Rescorer | Guide | None = None,
) -> list[list[Hypothesis]]:
    """The repetition rules see what is written, and not the prompt, which a refiner has to quote from."""
    return search(stepper_for(model, inputs, ends), settings, keys, rescore)
