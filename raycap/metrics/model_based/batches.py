"""Runs a text model over inputs of many lengths with almost no padding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.models.devices import Device

LONGEST = 512
_TOKENS_ON_CPU = 4096
_TOKENS_ON_GPU = 16384

Tokens = dict[str, list[int]]
"""One input's `input_ids`, and its `token_type_ids` if the model reads them."""


def by_length(lengths: Sequence[int], device: Device) -> Iterator[list[int]]:
    """Batches of indices, longest first, each within the device's budget of padded tokens."""
    budget = _TOKENS_ON_CPU if device.where.type == "cpu" else _TOKENS_ON_GPU
    order, start = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), 0
    while start < len(order):
        size = max(1, budget // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size


def padded(inputs: Sequence[Tokens], pad: int, device: Device) -> dict[str, Tensor]:
    """A model's arguments."""
    lengths = np.array([len(each["input_ids"]) for each in inputs])
    mask = np.arange(lengths.max()) < lengths[:, None]
    arguments = {"attention_mask": mask.astype(np.int64)}
    for name in inputs[0]:
        arguments[name] = np.full(mask.shape, pad if name == "input_ids" else 0, np.int64)
        arguments[name][mask] = [token for each in inputs for token in each[name]]
    return {name: device.put(values) for name, values in arguments.items()}


@torch.no_grad()
def score_each(
    model: Callable[..., Tensor], inputs: Sequence[Tokens], pad: int, device: Device
) -> np.ndarray:
    """One number for each input, in their order."""
    scores = np.empty(len(inputs))
    for rows in by_length([len(each["input_ids"]) for each in inputs], device):
        scores[rows] = model(**padded([inputs[row] for row in rows], pad, device)).float().cpu().numpy()
    return scores


def longest_input(tokenizer: Any, config: Any) -> int:
    """A tokenizer with no limit of its own reports about 1e30."""
    return int(min(LONGEST, tokenizer.model_max_length, getattr(config, "max_position_embeddings", LONGEST)))
