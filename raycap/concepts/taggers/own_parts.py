"""Fits a loss or a backbone of the user's own into a tagger."""

from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from raycap.errors import InputError
from raycap.plugins.loading import blamed_on, load

_TRIAL_SIDE = 64


class OwnLoss:
    """Gives the sum over a batch, as the training loop needs, of whichever form the user's loss has."""

    def __init__(self, reference: str) -> None:
        self.name, found = reference, load(reference)
        with blamed_on(reference, InputError):
            self.function = found() if isinstance(found, type) else found
        if isinstance(self.function, nn.Module) and any(True for _ in self.function.parameters()):
            raise InputError(f"{reference} has parameters, and raycap does not train those of a loss.")

    def __call__(self, logits: Tensor, present: Tensor, counted: Tensor | None) -> Tensor:
        if isinstance(self.function, nn.Module):
            self.function.to(logits.device)
        with blamed_on(self.name, InputError):
            losses = self.function(logits, present)
        shapes = [logits.shape] if counted is not None else [logits.shape, logits.shape[:1], ()]
        if not isinstance(losses, Tensor) or losses.shape not in shapes:
            wanted = " or ".join(str(tuple(shape)) for shape in shapes)
            found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise InputError(f"{self.name} must return a tensor of the shape {wanted}, not {found}.")
        if losses.ndim == 0:
            return losses * len(logits)
        return (losses if counted is None else losses * counted).sum()


class _AsTimm(nn.Module):
    """Offers what a tagger uses of a timm model."""

    def __init__(self, name: str, network: nn.Module) -> None:
        super().__init__()
        self.name, self.network = name, network
        side = getattr(network, "input_size", None)
        self.pretrained_cfg = {
            "mean": getattr(network, "mean", IMAGENET_DEFAULT_MEAN),
            "std": getattr(network, "std", IMAGENET_DEFAULT_STD),
            "fixed_input_size": side is not None,
            "input_size": (3, side, side),
        }
        with torch.no_grad():
            features = self.eval().forward_features(
                torch.zeros(1, 3, side or _TRIAL_SIDE, side or _TRIAL_SIDE)
            )
        self.num_features = features.shape[1 if features.ndim == 4 else 2]

    def forward_features(self, images: Tensor) -> Tensor:
        with blamed_on(self.name, InputError):
            features = self.network(images)
        if not isinstance(features, Tensor) or not 2 <= features.ndim <= 4:
            raise InputError(
                f"{self.name} must give a tensor of (images, channels, height, width), "
                "(images, positions, channels) or (images, channels)."
            )
        return features[:, None] if features.ndim == 2 else features

    def set_grad_checkpointing(self) -> None:
        raise InputError(f"{self.name} is not a timm model, so it has no train.activation_checkpointing.")


def own_backbone(reference: str) -> Any:
    """All its weights are trained and stored, since one that was left out might be drawn anew on loading."""
    with blamed_on(reference, InputError):
        network = load(reference)()
    if not isinstance(network, nn.Module):
        raise InputError(f"{reference} must give a torch module, not a {type(network).__name__}.")
    network.requires_grad_(True)
    return network if hasattr(network, "pretrained_cfg") else _AsTimm(reference, network)
