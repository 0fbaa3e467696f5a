"""Reads the metrics' checkpoints, and refuses one that would leave any weight random."""

import pickle
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raycap.errors import InputError
from raycap.matching.weights import read_weights
from raycap.pretrained import Source, file_of, loading


def first_file(source: Source, *names: str) -> Path:
    """The first of these files that a model has."""
    from huggingface_hub.errors import EntryNotFoundError

    if source.is_file:
        raise InputError(f"{source.name} is a file. Name the model's folder.")
    for name in names[:-1]:
        with loading(source.name), suppress(InputError, EntryNotFoundError):
            return file_of(source, name)
    with loading(source.name):
        return file_of(source, names[-1])


def read_lightning(path: Path) -> dict[str, Tensor]:
    """Lightning stores its settings in classes of its own. They are read as plain mappings, and ignored."""
    foreign = []
    with suppress(ValueError, RuntimeError, pickle.UnpicklingError):  # `read_weights` says what is wrong.
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(OrderedDict, name) for name in foreign]):
        content: dict[str, Any] = read_weights(path)
    return dict(content.get("state_dict", content))
