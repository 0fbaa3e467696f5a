"""Reads a published checkpoint without running any code from it."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from raycap.errors import InputError, sample


def read_weights(path: Path) -> dict[str, Tensor]:
    """The content tells the format: MedImageInsight's `.pt` is a safetensors file."""
    with path.open("rb") as file:
        start = file.read(9)
    try:
        if start[8:] == b"{":
            with safe_open(path, "pt") as stored:
                return {name: stored.get_tensor(name) for name in stored.offset_keys()}
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, IndexError, KeyError) as error:
        advice = " It is a Git LFS pointer: run `git lfs pull`." if start.startswith(b"version h") else ""
        raise InputError(f"{path} is damaged, or holds more than weights.{advice}") from error
    if not isinstance(weights, dict):
        raise InputError(f"{path} holds no named weights.")
    return weights


def under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}


def fill(module: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Every weight of the module must be there, so that none stays random."""
    shapes = {name: each.shape for name, each in module.state_dict().items()}
    if wrong := [name for name in shapes if name not in weights or weights[name].shape != shapes[name]]:
        raise InputError(f"{origin} lacks these weights, or has them in another shape: {sample(wrong, 3)}.")
    module.load_state_dict({name: weights[name].float() for name in shapes}, assign=True)
