"""Joins an adapter that PEFT has saved to its base model, and leaves no trace of PEFT in the model."""

from typing import Any

import torch
from torch import nn

from raycap.errors import InputError
from raycap.models.adapted_linear import Adapted, adapter_of
from raycap.pretrained import Source, folder_of, has_file, loading

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MAGNITUDES = "lora_magnitude_vector"


def add_adapter(model: Any, source: Source) -> dict[str, Any]:
    """Returns transformers' report on the adapter's weights."""
    from peft import PeftConfig, load_peft_weights

    with loading(source.name):
        if not any(has_file(source, name) for name in _WEIGHTS):
            raise FileNotFoundError("it holds no weights")
        config = PeftConfig.from_pretrained(folder := str(folder_of(source)))
        stored = load_peft_weights(folder, "cpu")
        # PEFT saves DoRA's magnitudes under a name that transformers does not look for.
        weights = {name + ".weight" * name.endswith(_MAGNITUDES): each for name, each in stored.items()}
        own_names = getattr(model, "_weight_conversions", None)
        try:
            report = model.load_adapter(
                peft_config=config, adapter_state_dict=weights, ignore_mismatched_sizes=True
            )
        except ValueError as error:
            raise _unusable(source, error) from error
    # Else transformers would save all of the model's weights under the adapter's prefix.
    model._weight_conversions = own_names
    return dict(report.to_dict())


def finish_adapter(model: Any, source: Source, apart: bool, dtype: Any) -> None:
    """A layer that takes the adapter in becomes fp32, unless the model was loaded in a given `dtype`."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    names, language = model.active_adapters(), set(model.get_decoder().modules()) if apart else set()
    head = model.get_output_embeddings()

    def finish(module: nn.Module) -> None:
        for name, layer in list(module.named_children()):
            if isinstance(layer, AuxiliaryTrainingWrapper):
                setattr(module, name, layer.unload_and_optionally_merge_module(True, False, None))
            elif not isinstance(layer, BaseTunerLayer):
                finish(layer)
            elif layer in language and _is_plain_lora(layer):
                setattr(module, name, Adapted(layer.get_base_layer(), *adapter_of(layer)))
            else:
                setattr(module, name, _merged(layer, dtype))

    was_tied = head is not None and head.weight is model.get_input_embeddings().weight
    try:
        finish(model)
    except NotImplementedError as error:
        raise _unusable(source, error) from error
    model.delete_adapter(names)
    if was_tied and model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.requires_grad_(True)  # As a model without an adapter comes.


def _is_plain_lora(layer: Any) -> bool:
    from peft.tuners.lora import Linear

    is_linear = type(layer) is Linear and type(layer.get_base_layer()) is nn.Linear
    return is_linear and not layer.lora_variant and not any(layer.lora_bias.values())


def _merged(layer: Any, dtype: Any) -> nn.Module:
    base = layer.get_base_layer()
    # A copy, because an output layer may share its weight with the word table.
    base.weight = nn.Parameter(base.weight.detach().to(torch.float32, copy=True))
    layer.float().merge()
    return base.to(dtype) if isinstance(dtype, torch.dtype) else base


def _unusable(source: Source, error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0].rstrip(".") or "its kind cannot be merged"
    return InputError(
        f"The adapter {source.name} cannot be joined to its base, {source.whole.name}: {cause}."
    )
