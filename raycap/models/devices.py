"""Where a model runs, and in which number format."""

from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from raycap.errors import InputError
from raycap.models.byte_linear import use_fp8
from raycap.models.cpu import has_bf16
from raycap.models.int8_linear import require_int8_kernels, use_int8
from raycap.models.packed_linear import keep_packed
from raycap.settings import ServingPrecision

M = TypeVar("M", bound=nn.Module)

_SMALL_BYTES = 2**16


@dataclass(frozen=True)
class Device:
    where: torch.device
    dtype: torch.dtype
    int8: bool = False
    """Whether a served model's linear layers compute in 8-bit integers. All else is then in fp32."""
    fp8: bool = False
    """Whether they compute in 8-bit floats. All else is then as under `auto`."""

    @classmethod
    def choose(cls, gpu: bool, precision: ServingPrecision = "auto") -> "Device":
        """`native` is bf16 where the hardware has it, and fp32 elsewhere. `auto` is that on GPUs alone."""
        if precision == "int8":
            if gpu:
                raise InputError(
                    "`precision: int8` is for CPUs. Use bf16, or give the step `resources: {gpus: 0}`."
                )
            require_int8_kernels()
        if gpu and not torch.cuda.is_available():
            raise InputError("This worker was given a GPU, but its PyTorch sees none. Set `device: cpu`.")
        if gpu:
            # cuDNN's attention builds a plan for each new shape, and nearly every batch of text has one.
            torch.backends.cuda.enable_cudnn_sdp(False)
            # Else convolutions in fp32 keep only ten bits, which moves a metric's fourth digit.
            torch.backends.cudnn.allow_tf32 = False
        in_hardware = torch.cuda.is_bf16_supported(including_emulation=False) if gpu else has_bf16()
        is_wanted = precision == "native" or (precision in ("auto", "fp8") and gpu)
        bf16 = precision == "bf16" or (is_wanted and in_hardware)
        where = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
        return cls(where, torch.bfloat16 if bf16 else torch.float32, precision == "int8", precision == "fp8")

    @property
    def precision(self) -> str:
        if self.int8 or self.fp8:
            return "int8" if self.int8 else "fp8"
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    def serve(self, model: M) -> M:
        """Ready a model for inference here."""
        if self.fp8:
            use_fp8(model, self.where, self.dtype)
        # Rotary frequencies stay in fp32, as they do in training: bf16 would shift every position.
        exact = {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
        model.to(self.where, self.dtype)
        for name, buffer in exact.items():
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, buffer.to(self.where))
        (use_int8 if self.int8 else keep_packed)(model)
        return model.eval().requires_grad_(False)

    def put(self, array: np.ndarray | Tensor) -> Tensor:
        """Copy an array here in its own type: pixels travel as uint8.

        To a GPU it goes from pinned memory on a stream of its own, beside the kernels that are queued.
        """
        if isinstance(array, Tensor):
            return array.to(self.where)
        if self.where.type != "cuda" or array.nbytes < _SMALL_BYTES:
            return torch.tensor(array, device=self.where)
        kind = torch.from_numpy(np.empty(0, array.dtype)).dtype
        pinned = torch.empty(array.shape, dtype=kind, pin_memory=True)
        pinned.numpy()[...] = array
        computing, copying = torch.cuda.current_stream(self.where), _copy_stream(self.where)
        with torch.cuda.stream(copying):
            tensor = pinned.to(self.where, non_blocking=True)
        computing.wait_stream(copying)
        tensor.record_stream(computing)
        return tensor


@cache
def _copy_stream(where: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(where)
