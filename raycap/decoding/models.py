"""raycap's search on any transformers generator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raycap.decoding.beam import Guide, Rescorer
from raycap.decoding.cached import CachedStepper
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import Hypothesis, Stepper
from raycap.decoding.t5 import T5Stepper


@torch.no_grad()
def stepper_for(model: Any, inputs: Mapping[str, Any], ends: Sequence[int]) -> Stepper:
    """`inputs` are those of the model's forward pass, padded on the left for a decoder-only model."""
    if model.config.model_type != "t5" or set(ends) != {model.config.eos_token_id}:
        return CachedStepper(model, inputs, ends)
    encoded = inputs.get("encoder_outputs") or model.encoder(**inputs)
    return T5Stepper(model, encoded[0], inputs["attention_mask"])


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
