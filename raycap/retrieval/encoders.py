"""One vector for each image, from any timm, transformers or open_clip vision encoder."""

import json
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.errors import InputError
from raycap.matching.clip import open_clip_model
from raycap.models.image_sizes import input_size
from raycap.models.loading import BESIDE_VISION, image_processor_of, load_model, timm_model
from raycap.models.pixels import Normalise, as_tokens
from raycap.pretrained import OPEN_CLIP_CONFIG, Source, config_path, loading

Pooling = Literal["model", "mean", "both"]


def _pooled(pooling: Pooling, own: Tensor, mean: Tensor) -> Tensor:
    if pooling == "both":
        return torch.cat([functional.normalize(own), functional.normalize(mean)], 1)
    return own if pooling == "model" else mean


class TimmEncoder(nn.Module):
    def __init__(self, source: Source, pooling: Pooling) -> None:
        super().__init__()
        self.pooling = pooling
        self.model = timm_model(source)
        config = self.model.pretrained_cfg
        self.normalise = Normalise(config["mean"], config["std"], config["input_size"][-1])

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.model.forward_features(self.normalise(pixels))
        return _pooled(
            self.pooling, self.model.forward_head(features), as_tokens(self.model, features).mean(1)
        )


class TransformersEncoder(nn.Module):
    """A vision model, or the image side of a CLIP-style one."""

    def __init__(self, source: Source, pooling: Pooling) -> None:
        from transformers import AutoModel

        super().__init__()
        model, missing = load_model(AutoModel, source, BESIDE_VISION, dtype=torch.float32)
        self.paired = hasattr(model, "get_text_features") and pooling == "model"
        self.model = model if self.paired else getattr(model, "vision_model", model)
        if not self.paired and self.model.main_input_name != "pixel_values":
            raise InputError(f"{source.name} is not a vision encoder.")
        # A classifier's checkpoint, such as ViT's, has no pooler: loading would make up a random one.
        self.has_pooler = not any("pooler" in name for name in missing)
        self.pooling = pooling
        processor = image_processor_of(source)
        self.normalise = Normalise(processor.image_mean, processor.image_std, input_size(processor))

    def forward(self, pixels: Tensor) -> Tensor:
        images = self.normalise(pixels)
        if self.paired:
            return self.model.get_image_features(pixel_values=images).pooler_output
        output = self.model(pixel_values=images)
        pooled, states = getattr(output, "pooler_output", None), output.last_hidden_state
        mean = states.mean((2, 3) if states.ndim == 4 else 1)
        if self.has_pooler and pooled is not None:
            return _pooled(self.pooling, pooled.flatten(1), mean)
        return _pooled(self.pooling, mean if states.ndim == 4 else states[:, 0], mean)


class OpenClipEncoder(nn.Module):
    """The image side of an open_clip model, such as BiomedCLIP."""

    def __init__(self, source: Source, pooling: Pooling) -> None:
        super().__init__()
        if pooling != "model":
            raise InputError("An open_clip encoder pools in its own way. Leave `pooling` out.")
        self.model = open_clip_model(source)[0].visual
        config = self.model.preprocess_cfg
        self.normalise = Normalise(config["mean"], config["std"], int(np.max(config["size"])))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(self.normalise(pixels))


def load_encoder(source: Source, pooling: Pooling = "model") -> nn.Module:
    """A module from uint8 images to vectors. `model` pools as the model does, `mean` over its tokens."""
    with loading(source.name):
        config = config_path(source)
        if config.name == OPEN_CLIP_CONFIG:
            return OpenClipEncoder(source, pooling)
        is_timm = "architecture" in json.loads(config.read_bytes())
        return (TimmEncoder if is_timm else TransformersEncoder)(source, pooling)
