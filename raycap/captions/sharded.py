"""Writes a transformers model in fp32 a few layers at a time, so that it is never in memory whole.

A word table is never split, so it must fit in fp32. A model that trained on 4-bit weights is held whole in 4
bits.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

SHARD_BYTES = 2**29

_Aliases = list[str]
"""The names of one tensor. Tied weights have several."""


def save_in_shards(whole: Any, changed: Mapping[str, Callable[[], Tensor]], folder: Path) -> None:
    """`changed` makes, by name, the weights that take the place of the model's own."""
    own = whole.state_dict(keep_vars=True)

    def weights(shard: list[_Aliases]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for names in shard:
            tensor = next((changed[name]() for name in names if name in changed), own[names[0]]).detach()
            found |= dict.fromkeys(names, tensor.float() if tensor.is_floating_point() else tensor)
        return found

    shards, files = list(_shards(own)), dict[str, str]()
    folder.mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(shards, 1):
        name = (
            f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SAFE_WEIGHTS_NAME
        )
        with TemporaryDirectory(dir=folder) as scratch:
            # transformers knows which of the tied names to keep, and what its checkpoints call each weight.
            whole.save_pretrained(scratch, state_dict=weights(shard))
            for file in Path(scratch).iterdir():
                file.replace(folder / (name if file.name == SAFE_WEIGHTS_NAME else file.name))
        with safe_open(folder / name, "pt") as written:
            files |= dict.fromkeys(written.keys(), name)
    if len(shards) > 1:
        size = sum(_bytes(own[names[0]]) for shard in shards for names in shard)
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))
    config = whole.config
    for each in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        each.dtype = torch.float32
    config.save_pretrained(folder)


def _bytes(tensor: Tensor) -> int:
    return 4 * tensor.numel() if tensor.is_floating_point() else tensor.nbytes


def _shards(tensors: Mapping[str, Tensor]) -> Iterator[list[_Aliases]]:
    """A layer stays in one shard, because a checkpoint may hold several of its weights as one."""
    aliases, layers = defaultdict(list), defaultdict(list)
    for name, tensor in tensors.items():
        aliases[id(tensor)].append(name)
    for names in aliases.values():
        layers[re.sub(r"(\.\d+)\..*", r"\1", names[0])].append(names)
    shard: list[_Aliases] = []
    size = 0
    for layer in layers.values():
        more = sum(_bytes(tensors[names[0]]) for names in layer)
        if shard and size + more > SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard, size = shard + layer, size + more
    yield shard
