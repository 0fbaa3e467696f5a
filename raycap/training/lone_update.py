"""A lone worker's optimizer step, made on DeepSpeed's own flat weights in a few launches.

DeepSpeed spends four launches and 0.1 ms of Python on each weight tensor, and waits for the gradient's norm.
For EfficientNet-B0 that is longer than a GPU takes for the whole pass, and one worker has nothing to share.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from raycap.training.pieces import Fragment


class LoneUpdate:
    """`masters` are the `weights` in fp32. Raises ValueError unless Adam's tensors hold them whole."""

    def __init__(
        self,
        adam: torch.optim.Optimizer,
        weights: Mapping[str, Tensor],
        masters: Mapping[str, Fragment],
        clip: float,
    ) -> None:
        self.adam, self.clip, self.weights = adam, clip, list(weights.values())
        self.flats = [flat for group in adam.param_groups for flat in group["params"]]
        self.skips = all(each.dtype == torch.float32 for each in self.weights)
        """Whether a gradient that is not finite changes nothing, as under DeepSpeed."""
        self.newest = [torch.zeros_like(flat) for flat in self.flats]
        self.masters, self.parts = [], []
        for name, weight in weights.items():
            if name not in masters or masters[name].values.numel() != weight.numel():
                raise ValueError(f"this worker holds only a part of {name}")
            self.masters.append(masters[name].values.view(weight.shape))
            self.parts.append(self._place_of(masters[name].values).view(weight.shape))

    def _place_of(self, master: Tensor) -> Tensor:
        """Where its gradient lies in the flat ones."""
        for flat, gradient in zip(self.flats, self.newest, strict=True):
            start = (master.data_ptr() - flat.data_ptr()) // flat.element_size()
            if 0 <= start <= len(flat) - len(master):
                return gradient[start : start + len(master)]
        raise ValueError("the optimizer does not work on flat weights")

    @torch.no_grad()
    def backward(self, loss: Tensor) -> None:
        """Unlike `loss.backward`, this sets off none of DeepSpeed's hooks."""
        torch._foreach_copy_(self.parts, torch.autograd.grad(loss, self.weights, materialize_grads=True))
        for flat, newest in zip(self.flats, self.newest, strict=True):
            flat.grad = newest.clone() if flat.grad is None else flat.grad.add_(newest)

    @torch.no_grad()
    def step(self) -> None:
        norm = torch.nn.utils.clip_grad_norm_(self.flats, self.clip or torch.inf)
        # As a gradient scaler tells a fused optimizer, so that the host need not wait for the norm.
        vars(self.adam)["found_inf"] = (~norm.isfinite()).float() if self.skips else None
        self.adam.step()
        del vars(self.adam)["found_inf"]
        self.adam.zero_grad()
        torch._foreach_copy_(self.weights, self.masters)
