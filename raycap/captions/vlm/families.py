"""Gives each vision-language model the captioner of its family."""

from typing import Any

import torch
from torch import nn

from raycap.captions.settings import Viewing
from raycap.captions.vlm.blip import BlipCaptioner, BlipText
from raycap.captions.vlm.captioner import ChatCaptioner, VlmCaptioner
from raycap.captions.vlm.chat_text import ChatText
from raycap.captions.vlm.loading import load_whole
from raycap.pretrained import Source


def without_text(whole: Any, viewing: Viewing, tower: nn.Module | None = None) -> VlmCaptioner:
    return (BlipCaptioner if whole.config.model_type == "blip" else ChatCaptioner)(whole, viewing, tower)


def load_captioner(
    source: Source, viewing: Viewing, side: int, dtype: torch.dtype | None, tower: nn.Module | None = None
) -> VlmCaptioner:
    """For images of this `side`. With no `dtype`, the weights keep the checkpoint's own, and stay mapped."""
    whole, processor = load_whole(source, viewing)
    model = without_text(whole, viewing, tower)
    if isinstance(model, BlipCaptioner):
        model.text = BlipText(processor.tokenizer, whole.config.text_config)
    else:
        # What is left of the model then knows where an image's tokens lie, and holds no weights.
        for name in [name for name, _ in whole.base_model.named_children()]:
            delattr(whole.base_model, name)
        model.text = ChatText(whole, processor, side, getattr(whole.base_model, "get_rope_index", None))
    for parameter in model.parameters() if dtype else ():
        parameter.data = parameter.data.to(dtype)
    return model
