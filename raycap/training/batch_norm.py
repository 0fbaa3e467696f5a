"""Batch norm over all workers' images, so that many workers train the model that one would.

torch's SyncBatchNorm runs only on GPUs, replaces the modules, and would count a pass that only pads.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from raycap.models.devices import Device
from raycap.models.fusing import require_close

Summed = Callable[[Tensor], Tensor]


def _summed(own: Tensor) -> Tensor:
    distributed.all_reduce(total := own.clone(memory_format=torch.contiguous_format))
    return total


class _SumOverWorkers(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        return _summed(own)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _summed(gradients[0])


def _shared(
    own: tuple[Tensor, Tensor], values: int, running: tuple[Any, Any], momentum: float, summed: Summed
) -> tuple[Tensor, Tensor, Tensor]:
    """All workers' mean, variance and count, from the mean and variance of this one's `values`."""
    mean, variance = (each.double() for each in own)
    count, total, squares = summed(torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * values)
    # A pass can be empty on every worker.
    mean = total / count.clamp(min=1)
    variance = (squares / count.clamp(min=1) - mean**2).clamp(min=0)
    if running[0] is None:
        return mean, variance, count
    # One value has no variance. It is normalised as in evaluation, and changes no statistic.
    enough = count > 1
    with torch.no_grad():
        unbiased = variance * count / (count - 1).clamp(min=1)
        for kept, seen in zip(running, (mean, unbiased), strict=True):
            kept.copy_(torch.where(enough, kept + momentum * (seen - kept), kept))
    return mean.where(enough, running[0]), variance.where(enough, running[1]), count * enough


def plain_batch_norm(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    counts: bool,
) -> Tensor:
    exact, channels = inputs.float(), inputs.shape[1]
    own = torch.var_mean(exact, [0, *range(2, inputs.ndim)], correction=0)[::-1]
    values = counts * inputs.numel() // channels
    mean, variance, _ = _shared(own, values, (running_mean, running_var), momentum, _SumOverWorkers.apply)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (channels, *[1] * (inputs.ndim - 2))
    return torch.addcmul(shift.float().view(shape), exact, scale.float().view(shape)).to(inputs.dtype)


class _ThroughStatistics(torch.autograd.Function):
    """Hands on a layer's weight and bias. Their gradients, summed over the workers, are all that it takes to
    give the inputs the gradient that reaches them through the mean and the variance."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor, *fixed: Any
    ) -> tuple[Tensor, Tensor]:
        context.save_for_backward(inputs, weight)
        context.fixed = fixed
        return weight.clone(), bias.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (mean, variance, share, eps, summed) = context.saved_tensors, context.fixed
        slope, offset = summed(torch.stack(gradients)) * (-weight * (variance + eps).rsqrt() * share)
        through = functional.batch_norm(inputs, mean, variance, slope, offset, False, 0.0, eps)
        return through, *gradients, *[None] * len(context.fixed)


def fused_batch_norm(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    counts: bool,
    summed: Summed = _summed,
) -> Tensor:
    """The same from PyTorch's own batch-norm kernels, which make no fp32 copy of the inputs."""
    ones = torch.ones(inputs.shape[1], device=inputs.device)
    with torch.no_grad():
        # Given running statistics in fp32, it computes in fp32.
        own = torch.batch_norm_update_stats(inputs.detach(), ones.clone(), ones.clone(), momentum)
        values = counts * inputs.numel() // len(ones)
        shared = _shared(own, values, (running_mean, running_var), momentum, summed)
        mean, variance, count = (each.float() for each in shared)
    share = counts * (count > 0) / count.clamp(min=1)
    affine = (ones if weight is None else weight.float(), ones * 0 if bias is None else bias.float())
    weight, bias = _ThroughStatistics.apply(inputs, *affine, mean, variance, share, eps, summed)
    return functional.batch_norm(inputs, mean, variance, weight, bias, False, 0.0, eps)


@torch.enable_grad()
def _fused_agrees(device: Device) -> bool:
    """With PyTorch's batch norm, on every worker, each of which tries it alone."""
    numbers = torch.arange(4 * 8 * 36.0, device=device.where).view(4, 8, 6, 6)
    inputs = (
        (numbers.sin() + numbers / 1000).to(device.dtype, memory_format=torch.channels_last).requires_grad_()
    )
    weight, bias = (numbers.flatten()[:8].cos().requires_grad_() for _ in range(2))

    def results(norm: Callable[..., Tensor]) -> list[Tensor]:
        output = norm(inputs, None, None, weight, bias, True)
        pull = (numbers.sin() + (3 * numbers).cos() + 1).to(output)
        return [output.detach(), *torch.autograd.grad(output, (inputs, weight, bias), pull)]

    faults = torch.zeros((), device=device.where)
    try:
        alone = partial(fused_batch_norm, counts=True, summed=lambda own: own)
        require_close(results(alone), results(functional.batch_norm))
    except (ArithmeticError, RuntimeError) as error:
        logging.getLogger(__name__).warning(
            f"Training with a slower batch norm, since the fused one failed: {error}"
        )
        faults += 1
    return not _summed(faults)


class SharedNorm(TorchFunctionMode):
    """Stands in for `batch_norm` inside a model's batch-norm layers, whatever else those do."""

    def __init__(self, model: nn.Module, device: Device, fuses: bool) -> None:
        super().__init__()
        self.counts = True
        """Whether this worker's current pass holds images of its own."""
        self.alone = distributed.get_world_size() == 1
        layers = [each for each in model.modules() if isinstance(each, _BatchNorm)]
        for layer in layers:
            layer.forward = partial(self._forward, layer, layer.forward)  # type: ignore[method-assign]
        self.is_fused = fuses and bool(layers) and not self.alone and _fused_agrees(device)

    def _forward(self, layer: nn.Module, plain: Callable[..., Tensor], inputs: Tensor) -> Tensor:
        if not layer.training or (self.alone and inputs.numel() > inputs.shape[1]):
            return plain(inputs)
        with self:
            return plain(inputs)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if function is functional.batch_norm:
            function = partial(fused_batch_norm if self.is_fused else plain_batch_norm, counts=self.counts)
        return function(*arguments, **options or {})
