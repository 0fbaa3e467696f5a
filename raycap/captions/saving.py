"""Writes a captioner in the forms that transformers and PEFT load without raycap."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from raycap.captions.adapters import finish_lora
from raycap.captions.nf4_linear import Nf4Linear
from raycap.captions.protocol import Captioner
from raycap.captions.sharded import save_in_shards
from raycap.errors import InputError, RaycapError
from raycap.models.adapted_linear import Adapted
from raycap.pretrained import Source


def save_merged(model: Captioner, source: Source, folder: Path) -> None:
    """In fp32, because bf16 would round away most of what the adapters add."""
    finish_lora(model)
    whole, processor = model.published(source)
    own: dict[str, Callable[[], Tensor]] = {name: each.detach for name, each in model.named_parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, Adapted | Nf4Linear):
            own[f"{name}.weight"] = partial(_merged_weight, layer)
    weights = {
        model.published_name(name): each for name, each in own.items() if not name.startswith("tower.")
    }
    if unknown := weights.keys() - whole.state_dict().keys():
        raise RaycapError(f"{source.name} has no weight {min(unknown)}, so this model did not start from it.")
    whole.generation_config.eos_token_id = model.text.ends
    save_in_shards(whole, weights, folder)
    processor.save_pretrained(folder)


def _merged_weight(layer: Adapted | Nf4Linear) -> Tensor:
    return layer.merged().weight


def save_adapter(model: Captioner, source: Source, folder: Path) -> None:
    """The adapters of several trainings in a row are one adapter, with the sum of their ranks."""
    from peft import LoraConfig

    if source.base:
        raise InputError(f"This captioner began from the adapter {source.name}. Save it merged.")
    finish_lora(model)
    layers = {
        model.published_name(name): each for name, each in model.named_modules() if isinstance(each, Adapted)
    }
    if not layers:
        raise InputError("This captioner has no adapters. Save it merged.")
    rank, weights = len(next(iter(layers.values())).down), {}
    for name, layer in layers.items():
        weights[f"base_model.model.{name}.lora_A.weight"] = layer.down.float().contiguous()
        weights[f"base_model.model.{name}.lora_B.weight"] = layer.up.float().contiguous()
    # As a pattern, because PEFT shortens a long list to its last names, which the tower has too.
    targets = "|".join(map(re.escape, layers))
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, revision=source.revision)
    config.base_model_name_or_path = source.name
    config.save_pretrained(str(folder))
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    whole, processor = model.published(source)
    whole.generation_config.eos_token_id = model.text.ends
    whole.generation_config.save_pretrained(folder)
    processor.save_pretrained(folder)
