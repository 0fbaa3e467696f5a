"""Which weights of a captioner are trained. The vision tower never is."""

from typing import Any

from torch import nn

from raycap.captions.instructblip.captioner import Captioner
from raycap.captions.instructblip.frozen_layers import Adapted, Nf4Linear
from raycap.captions.settings import Lora, Recipe
from raycap.models.devices import Device

# Both teams freeze the first tensors of the language decoder and of the Q-Former's encoder. These are
# their counts over Flan-T5-XL's totals, so that a model of another depth freezes the same share.
_FROZEN_SHARES = {"aueb": (335 / 339, 191 / 324), "ds4dh": (301 / 339, 151 / 324)}


def apply_recipe(model: Captioner, recipe: Recipe, lora: Lora) -> None:
    language = model.language_model
    model.requires_grad_(True)
    if model.tower is not None:
        model.tower.requires_grad_(False)
    if recipe in _FROZEN_SHARES:
        decoder_share, qformer_share = _FROZEN_SHARES[recipe]
        _freeze_first(language.get_decoder(), decoder_share)
        _freeze_first(model.qformer.encoder, qformer_share)
        if model.has_encoder:
            language.get_encoder().requires_grad_(False)
        language.get_input_embeddings().requires_grad_(False)
        return
    # Nearly all rows of a word table see no gradient, yet they would fill the optimizer.
    model.qformer.get_input_embeddings().requires_grad_(False)
    if recipe == "full":
        for table in (language.get_input_embeddings(), language.get_output_embeddings()):
            table.requires_grad_(False)
        for name, parameter in language.named_parameters():
            if "embed_tokens" in name:
                parameter.requires_grad_(False)
        return
    language.requires_grad_(False)
    if recipe == "lora":
        _add_lora(language, lora)


def _freeze_first(module: nn.Module, share: float) -> None:
    parameters = list(module.parameters())
    for parameter in parameters[: round(share * len(parameters))]:
        parameter.requires_grad_(False)


def _add_lora(language: Any, lora: Lora) -> None:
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
            down, up = (each["default"].weight.detach() for each in (layer.lora_A, layer.lora_B))
            model.set_submodule(name, Adapted(layer.get_base_layer(), down, up * layer.scaling["default"]))
    vars(model.language_model).pop("peft_config", None)


def merge_lora(model: Captioner) -> None:
    """Add all adapters into their layers' weights, so that inference in fp32 pays nothing for them."""
    finish_lora(model)
    _merge(model, frozen_too=True)


def merge_into_trained(model: Captioner) -> None:
    """A layer that is to be trained takes its earlier adapters in, since its fp32 weights keep the sum."""
    _merge(model, frozen_too=False)


def _merge(model: Captioner, frozen_too: bool) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Adapted) and (frozen_too or layer.weight.requires_grad):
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
