"""Where a model runs, and in which number format."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from raycap.errors import InputError
from raycap.settings import Precision

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Device:
    where: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, gpu: bool, precision: Precision = "auto") -> "Device":
        """`auto` is bf16 on a GPU that has it in hardware, and fp32 elsewhere."""
        if gpu and not torch.cuda.is_available():
            raise InputError("This worker was given a GPU, but its PyTorch sees none. Set `device: cpu`.")
        native = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        bf16 = precision == "bf16" or (precision == "auto" and native)
        where = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
        return cls(where, torch.bfloat16 if bf16 else torch.float32)

    def serve(self, model: M) -> M:
        """Ready a model for inference here."""
        # Rotary frequencies stay in fp32, as they do in training: bf16 would shift every position.
        exact = {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
        model.to(self.where, self.dtype)
        for name, buffer in exact.items():
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, buffer.to(self.where))
        return model.eval().requires_grad_(False)

    def put(self, array: np.ndarray) -> Tensor:
        """Copy an array here in its own type: pixels travel as uint8."""
        return torch.tensor(array, device=self.where)
