"""AUEB's CNN-FFNN tagger: a timm backbone, learnable GeM pooling and a sigmoid head."""

import json
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn

from raycap.concepts.settings import Augment
from raycap.concepts.taggers.augment import augmented
from raycap.concepts.taggers.multilabel import Loss, MultiLabelObjective
from raycap.concepts.taggers.own_parts import OwnLoss
from raycap.concepts.taggers.transformers_backbone import TransformersBackbone
from raycap.errors import InputError
from raycap.models.loading import timm_model
from raycap.models.pixels import Normalise, feature_map
from raycap.models.views import pooled
from raycap.pretrained import Source, config_path, loading


class GeM(nn.Module):
    """Generalised-mean pooling with one exponent for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.exponent = nn.Parameter(torch.full((channels,), 3.0))

    def forward(self, features: Tensor) -> Tensor:
        """Pool (N, positions, channels). Working in logarithms keeps large exponents from overflowing."""
        exponent = self.exponent.float().clamp(min=0.1)
        powers = features.float().clamp(min=1e-6).log() * exponent
        peak = powers.detach().amax(1)
        return ((peak + (powers - peak[:, None]).exp().mean(1).log()) / exponent).exp().to(features.dtype)


def normalise_for(backbone: Any, size: int | None = None) -> Normalise:
    config = backbone.pretrained_cfg
    side = config["input_size"][-1] if config.get("fixed_input_size") else size
    return Normalise(config["mean"], config["std"], side)


def freeze_unused(backbone: Any, normalise: Normalise) -> None:
    """Some backbones keep layers after `forward_features`, which would never get a gradient."""
    parameters = list(backbone.parameters())
    output = feature_map(backbone.eval(), normalise(torch.zeros((1, 64, 64, 3), dtype=torch.uint8)))
    gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)


class CnnTagger(nn.Module):
    """Maps uint8 images to one logit for each concept."""

    def __init__(self, backbone: Any, concepts: int, size: int | None = None) -> None:
        super().__init__()
        self.normalise = normalise_for(backbone, size)
        self.backbone = backbone
        self.pool = GeM(backbone.num_features)
        self.head = nn.Linear(backbone.num_features, concepts)

    def feature_map(self, pixels: Tensor) -> Tensor:
        return feature_map(self.backbone, self.normalise(pixels))

    def forward(self, pixels: Tensor) -> Tensor:
        """A study has a concept as surely as the image that shows it best."""
        return pooled(lambda images: self.head(self.pool(self.feature_map(images))), pixels, "max")

    def embedding(self, pixels: Tensor) -> Tensor:
        return pooled(lambda images: self.pool(self.feature_map(images)), pixels, "max")


def load_backbone(source: Source | str) -> Any:
    """A pretrained model from its source, or a timm one with random weights from an architecture's name."""
    if isinstance(source, str):
        if not timm.is_model(source):
            raise InputError(f"timm has no architecture named '{source}'.")
        return timm.create_model(source, num_classes=0)
    with loading(source.name):
        if (
            "model_type" in (config := json.loads(config_path(source).read_bytes()))
            and "architecture" not in config
        ):
            return TransformersBackbone(source)
        try:
            return timm_model(source)
        except KeyError as error:
            raise InputError(f"{source.name} is not a timm model: its config.json lacks {error}.") from error


class TaggerObjective(MultiLabelObjective):
    def __init__(
        self,
        model: CnnTagger,
        freeze_norm: bool,
        head_rate: float = 1.0,
        augment: Augment | None = None,
        loss: Loss | None = None,
    ) -> None:
        super().__init__(model, loss)
        self.freeze_norm, self.head_rate, self.augment = freeze_norm, head_rate, augment or Augment()
        freeze_unused(model.backbone, model.normalise)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_norm:
            self.model.backbone.eval()
        return self

    def forward(self, inputs: Tensor, present: Tensor, counted: Tensor | None = None) -> Tensor:
        return super().forward(augmented(inputs, self.augment) if self.training else inputs, present, counted)

    def is_static(self, batch: dict[str, Any]) -> bool:
        """A study's images vary in number, and the user's own code may do anything."""
        is_timm = type(self.model.backbone).__module__.startswith("timm.")
        return is_timm and batch["inputs"].ndim == 4 and not isinstance(self.loss, OwnLoss)

    def rate_scale(self, name: str) -> float:
        return 1.0 if name.startswith("backbone.") else self.head_rate

    def checkpoint_activations(self) -> None:
        self.model.backbone.set_grad_checkpointing()
