"""Reads what a model is from its config, and builds it with no weights."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from raycap.errors import InputError
from raycap.pretrained import OPEN_CLIP_CONFIG, Source, checkpoints_of, config_path, loading


def config_file(source: Source) -> tuple[str, dict[str, Any]] | None:
    """The library that the model is for, and its config. None where it has none, as some checkpoints do."""
    try:
        with loading(source.name):
            path = config_path(source)
    except InputError:
        return None
    with loading(source.name):
        if not isinstance(config := json.loads(path.read_bytes()), dict):
            raise ValueError(f"its {path.name} is not a model's config")
    if path.name == OPEN_CLIP_CONFIG:
        return "open_clip", config
    return "timm" if "architecture" in config else "transformers", config


def transformers_config(source: Source) -> Any:
    from transformers import AutoConfig

    with loading((whole := source.whole).name):
        return AutoConfig.from_pretrained(whole.name, revision=whole.revision, trust_remote_code=False)


def generator_class(config: Any) -> Any:
    """The class that writes text with this config, or None."""
    import transformers as library

    for mapping, auto in (
        (library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, library.AutoModelForImageTextToText),
        (library.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, library.AutoModelForSeq2SeqLM),
        (library.MODEL_FOR_CAUSAL_LM_MAPPING, library.AutoModelForCausalLM),
    ):
        if type(config) in mapping:
            return auto
    return None


def hollow(source: Source, generates: bool = False) -> Any:
    """The model on the meta device, or None if its config does not say enough."""
    import torch
    from transformers import AutoModel

    library, config = config_file(source) or (None, {})
    if library == "timm":
        return hollow_timm(config["architecture"], **config.get("model_args", {}))
    if library != "transformers":
        return None
    with suppress(InputError, ValueError), torch.device("meta"):
        config = transformers_config(source)
        return untied(((generates and generator_class(config)) or AutoModel).from_config(config))
    return None


def hollow_timm(architecture: str, **options: Any) -> Any:
    import timm
    import torch

    with torch.device("meta"):
        return timm.create_model(architecture, **options | {"num_classes": 0})


def untied(model: Any) -> Any:
    """A T5 that is built from its config ties its output layer, where Flan-T5's weights have their own."""
    import torch

    if getattr(model.config, "scale_decoder_outputs", None) is False and hasattr(model, "lm_head"):
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    return model


def count(module: Any, trained_only: bool = False) -> int:
    return sum(each.numel() for each in module.parameters() if each.requires_grad or not trained_only)


def parameters_of(source: Source) -> int:
    """Without a config, its largest checkpoint is taken to be fp32. One still to fetch counts as 0."""
    if (model := hollow(source)) is not None:
        return count(model)
    return max((Path(each).stat().st_size for each in checkpoints_of(source)), default=0) // 4
