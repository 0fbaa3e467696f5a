"""Speeds up the layers of a frozen vision transformer, which unlike text always have the same shapes."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from raycap.models import fusing

# Work of this many seconds repays the plans that cuDNN builds, one for each size of batch.
_SECONDS_FOR_CUDNN = 3
_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def quicken(model: nn.Module, images: float = 0) -> "Layers | None":
    """For a model that is about to be given this many images, if that is known. A CNN stays as it is."""
    if not (stack := _stack_of(model)):
        return None
    layers = Layers(stack[0], len(stack), images)
    for layer in stack:
        vars(layer)["forward"] = partial(layers, layer)
    return layers


def _stack_of(model: nn.Module) -> list[nn.Module]:
    """The largest list of layers with attention, but for those that read text."""
    stacks = [
        each
        for name, each in model.named_modules()
        if isinstance(each, nn.ModuleList | nn.Sequential)
        and not any(word in name for word in ("text", "lang"))
        and len({type(layer) for layer in each}) == 1
        and any(child.endswith(("attn", "attention")) for child, _ in next(each.children()).named_children())
    ]
    return list(max(stacks, key=lambda each: sum(p.numel() for p in each.parameters()), default=()))


def has_cudnn_attention(states: Tensor) -> bool:
    """Before Hopper, it is no faster than flash attention."""
    return states.is_cuda and states.dtype != torch.float32 and torch.cuda.get_device_capability()[0] >= 9


class Layers:
    """Runs a tower's layers. It times them, and takes up each fast path once the work ahead repays it."""

    def __init__(self, first: nn.Module, count: int, images: float) -> None:
        self.first, self.count, self.images = first, count, images
        self.batches = self.seen = 0
        self.seconds_an_image = 0.0
        self.takes_cudnn: bool | None = None
        """None until it has been tried."""
        self.fused: fusing.Fused | None = None

    def __call__(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not args or args[0].ndim != 3 or args[0].requires_grad:
            return fusing.own_forward(layer, *args, **kwargs)
        # A patch embedding leaves the tokens transposed, and each residual sum would hand that on.
        args = (args[0].contiguous(), *args[1:])
        if layer is self.first and fusing.may_fuse(args[0].device) and not _is_recording():
            self._decide(partial(fusing.own_forward, layer, *args, **kwargs), args[0])
        with self._attention():
            return (self.fused or fusing.own_forward)(layer, *args, **kwargs)

    def _attention(self) -> AbstractContextManager[Any]:
        return sdpa_kernel(_KERNELS, set_priority=True) if self.takes_cudnn else nullcontext()

    def _decide(self, plain: partial[Any], states: Tensor) -> None:
        self.batches, self.seen = self.batches + 1, self.seen + len(states)
        if self.batches == 2:  # The first pays for the libraries' start.
            self.seconds_an_image = _seconds_of(plain, states) * self.count / len(states)
        ahead = self.seconds_an_image * (self.images - self.seen)
        is_long = max(ahead, self.seconds_an_image * self.seen) > _SECONDS_FOR_CUDNN
        if self.takes_cudnn is None and is_long and has_cudnn_attention(states):
            self._try_cudnn(plain)
        if self.fused is None and fusing.repays("tower", ahead):
            self.fused = fusing.Fused(fusing.own_forward, type(self.first).__name__)

    def _try_cudnn(self, plain: partial[Any]) -> None:
        expected = fusing.tensors_in(plain())
        try:
            with sdpa_kernel(_KERNELS, set_priority=True):
                fusing.require_close(fusing.tensors_in(plain()), expected)
            self.takes_cudnn = True
        except torch.OutOfMemoryError:
            raise
        except (ArithmeticError, RuntimeError) as error:
            self.takes_cudnn = False
            logging.getLogger(__name__).warning(f"Running the tower without cuDNN's attention: {error}")


def _is_recording() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _seconds_of(work: partial[Any], on: Tensor) -> float:
    def now() -> float:
        if on.is_cuda:
            # Not the whole GPU, on which another stream decodes the next images.
            torch.cuda.current_stream(on.device).synchronize()
        return time.perf_counter()

    started = now()
    work()
    return now() - started
