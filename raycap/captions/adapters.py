"""LoRA's adapters on a captioner's language model: added, finished, merged, and beside 4-bit weights."""

from typing import Any

from torch import nn

from raycap.captions.nf4_linear import Nf4Linear
from raycap.captions.protocol import Captioner
from raycap.captions.settings import Lora
from raycap.models.adapted_linear import Adapted, adapter_of
from raycap.models.devices import Device


def add_lora(language: Any, lora: Lora) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules="all-linear"
    )
    inject_adapter_in_model(config, language)


def finish_lora(model: Captioner) -> None:
    """Make the adapters a fixed part of their layers, and leave the weights as they are."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            model.set_submodule(name, Adapted(layer.get_base_layer(), *adapter_of(layer)))
    vars(model.language_model).pop("peft_config", None)


def merge_lora(model: Captioner) -> None:
    """Add all adapters into their layers' weights, so that inference in fp32 pays nothing for them.

    A layer in 4 bits becomes a plain one that computes the same.
    """
    finish_lora(model)
    _merge(model, frozen_too=True)


def merge_into_trained(model: Captioner) -> None:
    """A layer that is to be trained takes its earlier adapters in, since its fp32 weights keep the sum."""
    _merge(model, frozen_too=False)


def _merge(model: Captioner, frozen_too: bool) -> None:
    for name, layer in list(model.named_modules()):
        is_rounded = isinstance(layer, Nf4Linear) and frozen_too
        if is_rounded or (isinstance(layer, Adapted) and (frozen_too or layer.weight.requires_grad)):
            model.set_submodule(name, layer.merged())


def fit_frozen_layers(model: Captioner, device: Device, nf4: bool) -> None:
    """Bring finished adapters into the device's format, and with `nf4` the layers' weights into 4 bits."""
    language = model.language_model
    for name, layer in list(language.named_modules()):
        if isinstance(layer, Adapted):
            layer.down, layer.up = layer.down.to(device.dtype), layer.up.to(device.dtype)
        is_base = isinstance(layer, nn.Linear) and ".lora_" not in name
        if nf4 and is_base and layer is not language.get_output_embeddings():
            language.set_submodule(name, Nf4Linear(layer, device))
