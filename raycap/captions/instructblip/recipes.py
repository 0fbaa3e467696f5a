"""Which weights of InstructBLIP are trained. The vision tower never is."""

from typing import Any

from torch import nn

from raycap.captions.adapters import add_lora
from raycap.captions.settings import Lora, Recipe

# Both teams freeze the first tensors of the language decoder and of the Q-Former's encoder. These are
# their counts over Flan-T5-XL's totals, so that a model of another depth freezes the same share.
_FROZEN_SHARES = {"aueb": (335 / 339, 191 / 324), "ds4dh": (301 / 339, 151 / 324)}


def apply_recipe(model: Any, recipe: Recipe, lora: Lora) -> None:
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
        add_lora(language, lora)


def _freeze_first(module: nn.Module, share: float) -> None:
    parameters = list(module.parameters())
    for parameter in parameters[: round(share * len(parameters))]:
        parameter.requires_grad_(False)
