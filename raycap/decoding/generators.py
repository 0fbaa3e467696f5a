"""raycap's search on any transformers generator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from raycap.decoding.beam import Guide
from raycap.decoding.cached import CachedStepper
from raycap.decoding.cuda_graphs import cuda_graph, may_record
from raycap.decoding.decoder_only.attention import shares_prompts
from raycap.decoding.decoder_only.passes import Prompts
from raycap.decoding.decoder_only.prefill import Embedded, Reader, ThroughModel
from raycap.decoding.decoder_only.stepper import SlotStepper
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import Hypothesis, Stepper
from raycap.decoding.t5 import T5Stepper
from raycap.decoding.t5_graphed import GraphedT5Stepper
from raycap.decoding.t5_layers import encode


@torch.no_grad()
def stepper_for(model: Any, inputs: Mapping[str, Any], ends: Sequence[int]) -> Stepper:
    """`inputs` are those of the model's forward pass, padded on the left for a decoder-only model."""
    if shares_prompts(model.config):
        decoder, head, given = model.get_decoder(), model.get_output_embeddings(), dict(inputs)
        if given.keys() == {"input_ids", "attention_mask"} and decoder is model.base_model:
            given["inputs_embeds"] = decoder.get_input_embeddings()(given.pop("input_ids"))
        if given.keys() == {"inputs_embeds", "attention_mask"}:
            prompts = Prompts(given["inputs_embeds"], given["attention_mask"])
            return shared_prompt_stepper(decoder, head, prompts, ends)
        return _decoder_stepper(decoder, head, ThroughModel(model, inputs), ends)
    if model.config.model_type != "t5" or set(ends) != {model.config.eos_token_id}:
        return CachedStepper(model, inputs, ends)
    mask = inputs["attention_mask"]
    if "encoder_outputs" in inputs:
        encoded = inputs["encoder_outputs"][0]
    elif "input_ids" in inputs:
        encoded = encode(model, model.encoder.embed_tokens(inputs["input_ids"]), mask)
    else:
        encoded = encode(model, inputs["inputs_embeds"], mask)
    return (GraphedT5Stepper if may_record(encoded.device) else T5Stepper)(model, encoded, mask)


def shared_prompt_stepper(decoder: Any, head: nn.Module, prompts: Prompts, ends: Sequence[int]) -> Stepper:
    return _decoder_stepper(decoder, head, Embedded(decoder, prompts), ends)


def _decoder_stepper(decoder: Any, head: nn.Module, reader: Reader, ends: Sequence[int]) -> Stepper:
    graphs = may_record(decoder.get_input_embeddings().weight.device)
    return SlotStepper(decoder, head, reader, ends, cuda_graph if graphs else None)


def decode(
    model: Any,
    inputs: Mapping[str, Any],
    settings: Decoding,
    keys: Sequence[int],
    ends: Sequence[int],
    guide: Guide | None = None,
) -> list[list[Hypothesis]]:
    """The repetition rules see what is written, and not the prompt, which a refiner has to quote from."""
    return search(stepper_for(model, inputs, ends), settings, keys, guide)
