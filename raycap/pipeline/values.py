"""A stage's rows as a list, an array or a tensor. Nothing here imports torch unless a stage has."""

import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np


def is_tensor(values: Any) -> bool:
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind is not None and isinstance(values, kind)


def concatenated(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], list):
        return list(chain(*parts))
    if (tensor := next(filter(is_tensor, parts), None)) is None:
        return np.concatenate(parts)
    torch = sys.modules["torch"]
    return torch.cat([torch.as_tensor(each, device=tensor.device) for each in parts])


def leaving(values: Any) -> Any:
    """Starts a tensor's copy to the host, behind the kernels that are queued. `on_host` waits for it."""
    return _Arriving(values) if is_tensor(values) and values.is_cuda else values


def on_host(values: Any) -> Any:
    if isinstance(values, _Arriving):
        values.arrived.synchronize()
        values = values.pinned
    return values.cpu().numpy() if is_tensor(values) else values


class _Arriving:
    def __init__(self, tensor: Any) -> None:
        self.pinned = tensor.to("cpu", non_blocking=True)
        # A thread that waits for a blocking event sleeps, where it would otherwise spin on a core.
        self.arrived = sys.modules["torch"].cuda.Event(blocking=True)
        self.arrived.record()
