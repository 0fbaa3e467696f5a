"""Batch norm over all workers' images, so that many workers train the model that one would.

torch's SyncBatchNorm runs only on GPUs, replaces the modules, and would count a pass that only pads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


class _SumOverWorkers(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        distributed.all_reduce(total := own.clone())
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        distributed.all_reduce(total := gradients[0].clone(memory_format=torch.contiguous_format))
        return total


class SharedNorm(TorchFunctionMode):
    """Stands in for `batch_norm` inside a model's batch-norm layers, whatever else those do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.counts = True
        """Whether this worker's current pass holds images of its own."""
        self.alone = distributed.get_world_size() == 1
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                layer.forward = partial(self._forward, layer, layer.forward)  # type: ignore[method-assign]

    def _forward(self, layer: nn.Module, plain: Callable[..., Tensor], inputs: Tensor) -> Tensor:
        if not layer.training or (self.alone and inputs.numel() > inputs.shape[1]):
            return plain(inputs)
        with self:
            return plain(inputs)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        chosen = self._normalised if function is functional.batch_norm else function
        return chosen(*arguments, **options or {})

    def _normalised(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        exact, channels = inputs.float(), inputs.shape[1]
        variance, mean = (
            each.double() for each in torch.var_mean(exact, [0, *range(2, inputs.ndim)], correction=0)
        )
        own = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        count, total, squares = _SumOverWorkers.apply(own * (self.counts * inputs.numel() // channels))
        # A pass can be empty on every worker.
        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean**2).clamp(min=0)
        if running_mean is not None and running_var is not None:
            # One value has no variance. It is normalised as in evaluation, and changes no statistic.
            enough = count > 1
            with torch.no_grad():
                unbiased = variance * count / (count - 1).clamp(min=1)
                for running, seen in ((running_mean, mean), (running_var, unbiased)):
                    running.copy_(torch.where(enough, running + momentum * (seen - running), running))
            mean, variance = mean.where(enough, running_mean), variance.where(enough, running_var)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (channels, *[1] * (inputs.ndim - 2))
        return torch.addcmul(shift.float().view(shape), exact, scale.float().view(shape)).to(inputs.dtype)
