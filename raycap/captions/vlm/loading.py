"""Loads a vision-language model and its processor, and checks that raycap knows their layout."""

from importlib import import_module
from typing import Any

import torch
import transformers

from raycap.captions.settings import Viewing
from raycap.chat.templates import answer_without_thinking
from raycap.decoding.decoder_only.attention import LANGUAGE_MODELS, VISION_MODELS
from raycap.errors import InputError
from raycap.extras import needing
from raycap.models.configs import transformers_config
from raycap.models.loading import load_processor, require_template, whole_model
from raycap.pretrained import Source

TILED = ("idefics3", "smolvlm")
MODEL_TYPES = sorted({"blip", *VISION_MODELS})


def unsupported(config: Any, viewing: Viewing) -> str | None:
    """Why a model with this config cannot be a captioner, as the end of a sentence about it."""
    if (kind := config.model_type) == "instructblip":
        return "is InstructBLIP. Name it in a step with `use: instructblip`"
    if kind not in MODEL_TYPES:
        return f"is transformers' {kind}, and the types that raycap trains are {', '.join(MODEL_TYPES)}"
    if kind != "blip" and (language := config.text_config.model_type) not in LANGUAGE_MODELS:
        return f"has a {language} language model, which is not among {', '.join(sorted(LANGUAGE_MODELS))}"
    if viewing.split_images and kind not in ("idefics2", *TILED):
        return "does not cut images into tiles, so it takes no `split_images`"
    if viewing.own_shape and not kind.startswith("qwen"):
        return "takes no `own_shape`, which is for Qwen-VL"
    if viewing.tile:
        if kind not in TILED:
            return "takes no `tile`, which is for SmolVLM and Idefics3"
        unit, most = config.vision_config.patch_size * config.scale_factor, config.vision_config.image_size
        if viewing.tile % unit or viewing.tile > most:
            return f"needs a `tile` that is a multiple of {unit}, up to {most}"
    return None


def load_whole(source: Source, viewing: Viewing, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """With no `dtype`, the weights stay mapped from their files, and a part that is dropped is never read."""
    processor, kind = processor_for(source, viewing), transformers.AutoModelForImageTextToText
    return whole_model(kind, source, apart=True, dtype=dtype or "auto"), processor


def processor_for(source: Source, viewing: Viewing) -> Any:
    if reason := unsupported(config := transformers_config(source), viewing):
        raise InputError(f"{source.name} {reason}.")
    if config.model_type == "smolvlm":
        with needing("smolvlm2", "SmolVLM2's processor"):
            import_module("num2words")
    processor = load_processor(source)
    if config.model_type != "blip":
        require_template(processor, source.name)
        answer_without_thinking(processor)
    _set_view(processor, config, viewing)
    return processor


def _set_view(processor: Any, config: Any, viewing: Viewing) -> None:
    images = processor.image_processor
    if hasattr(images, "do_image_splitting"):
        images.do_image_splitting = viewing.split_images
    if config.model_type not in TILED:
        return
    if viewing.tile:
        images.max_image_size = {"longest_edge": viewing.tile}
        processor.image_seq_len = (
            viewing.tile // config.vision_config.patch_size // config.scale_factor
        ) ** 2
    if not viewing.split_images:
        # Else the image is first enlarged to the size of many tiles, only to be reduced to one.
        images.size["longest_edge"] = images.max_image_size["longest_edge"]


def name_of(part: Any, whole: Any) -> str:
    return str(next(name for name, each in whole.named_modules() if each is part))
