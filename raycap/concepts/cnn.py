"""AUEB's CNN-FFNN tagger: a timm backbone, learnable GeM pooling and a sigmoid head."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.concepts.augment import augmented
from raycap.concepts.settings import Augment
from raycap.devices import Device
from raycap.errors import InputError
from raycap.pixels import Normalise, feature_map
from raycap.pretrained import Source, loading
from raycap.training.objective import Objective


class GeM(nn.Module):
    """Generalised-mean pooling with one exponent for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.exponent = nn.Parameter(torch.full((channels,), 3.0))

    def forward(self, features: Tensor) -> Tensor:
        """Pool (N, positions, channels). Working in logarithms keeps large exponents from overflowing."""
        exponent = self.exponent.float().clamp(min=0.1)
        powers = features.float().clamp(min=1e-6).log() * exponent
        return ((powers.logsumexp(1) - np.log(features.shape[1])) / exponent).exp().to(features.dtype)


class CnnTagger(nn.Module):
    """Maps uint8 images to one logit for each concept."""

    def __init__(self, backbone: Any, concepts: int, size: int | None = None) -> None:
        super().__init__()
        config = backbone.pretrained_cfg
        if config.get("fixed_input_size"):
            size = config["input_size"][-1]
        self.normalise = Normalise(config["mean"], config["std"], size)
        self.backbone = backbone
        self.pool = GeM(backbone.num_features)
        self.head = nn.Linear(backbone.num_features, concepts)

    def feature_map(self, pixels: Tensor) -> Tensor:
        return feature_map(self.backbone, self.normalise(pixels))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.pool(self.feature_map(pixels)))

    def start_from_frequencies(self, targets: Sequence[Sequence[int]]) -> None:
        """Begin at each concept's base rate, which the first epochs would otherwise be spent learning."""
        counts = np.bincount(
            [concept for target in targets for concept in target], minlength=len(self.head.bias)
        )
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.bias.copy_(torch.tensor((counts + 0.5) / (len(targets) + 1)).logit())


def load_backbone(source: Source | str) -> Any:
    """A pretrained timm model from its source, or one with random weights from an architecture's name."""
    if isinstance(source, str):
        if not timm.is_model(source):
            raise InputError(f"timm has no architecture named '{source}'.")
        return timm.create_model(source, num_classes=0)
    with loading(source.name):
        try:
            return timm.create_model(source.timm_name, pretrained=True, num_classes=0)
        except KeyError as error:
            raise InputError(f"{source.name} is not a timm model: its config.json lacks {error}.") from error


class TaggerObjective(Objective):
    """Binary cross-entropy, summed over concepts. A target is a list of concept indices."""

    fp32_weights = True

    def __init__(
        self, model: CnnTagger, freeze_norm: bool, head_rate: float = 1.0, augment: Augment | None = None
    ) -> None:
        super().__init__(model)
        self.freeze_norm, self.head_rate, self.augment = freeze_norm, head_rate, augment or Augment()
        used = {id(each) for each in self._used_parameters()}
        for parameter in model.backbone.parameters():
            parameter.requires_grad_(id(parameter) in used)

    def _used_parameters(self) -> list[Tensor]:
        """Some backbones keep layers after `forward_features`, which would never get a gradient."""
        parameters = list(self.model.backbone.parameters())
        output = self.model.eval().feature_map(torch.zeros((1, 64, 64, 3), dtype=torch.uint8))
        gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True)
        return [each for each, gradient in zip(parameters, gradients, strict=True) if gradient is not None]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_norm:
            self.model.backbone.eval()
        return self

    def collate(self, inputs: np.ndarray, targets: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        present = torch.zeros(len(targets), self.model.head.out_features)
        for row, target in enumerate(targets):
            present[row, list(target)] = 1
        return {"pixels": torch.tensor(inputs), "present": present}

    def forward(self, pixels: Tensor, present: Tensor) -> Tensor:
        pixels = augmented(pixels, self.augment) if self.training else pixels
        return functional.binary_cross_entropy_with_logits(
            self.model(pixels).float(), present, reduction="sum"
        )

    def rate_scale(self, name: str) -> float:
        return 1.0 if name.startswith("backbone.") else self.head_rate

    def checkpoint_activations(self) -> None:
        self.model.backbone.set_grad_checkpointing()


class CnnScorer:
    """Concept probabilities from a trained tagger, channels-last and optionally compiled."""

    def __init__(self, model: CnnTagger, device: Device, compiled_batch: int | None = None) -> None:
        self.device, self.compiled_batch = device, compiled_batch
        served: Any = device.serve(model)
        served.to(memory_format=torch.channels_last)
        # Freezing folds batch norm into the convolutions and packs their weights once.
        self.model = (
            torch.compile(served, dynamic=False, options={"freezing": True}) if compiled_batch else served
        )

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        batch = self.device.put(pixels)
        if self.compiled_batch:
            # A short batch is padded, since another shape would be compiled anew.
            batch = functional.pad(batch, (0, 0, 0, 0, 0, 0, 0, self.compiled_batch - len(batch)))
        return self.model(batch)[: len(pixels)].float().sigmoid().cpu().numpy()
