"""A model under DeepSpeed ZeRO, and its state as whole tensors that fit any stage and worker count."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from torch import Tensor, distributed, nn

from raycap.models.devices import Device
from raycap.training.deepspeed_internals import link_all_moments, skip_shared_memory_build
from raycap.training.objective import Objective
from raycap.training.settings import Training

MOMENTS = ("exp_avg", "exp_avg_sq")


class Sharded:
    """Every method is collective: all workers call it, in the same order."""

    def __init__(self, objective: Objective, settings: Training, device: Device) -> None:
        model = objective.model
        self.device = device
        half = device.dtype == torch.bfloat16
        self.bf16_weights = half and not objective.fp32_weights
        if half and objective.fp32_weights:
            objective.forward = torch.autocast(device.where.type, torch.bfloat16)(objective.forward)
        self.trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
        saved = model.state_dict()
        self.buffer_names = [name for name, _ in model.named_buffers() if name in saved]
        groups: dict[float, list[Tensor]] = {}
        for name, parameter in self.trainable.items():
            groups.setdefault(objective.rate_scale(name), []).append(parameter)
        self.scales = list(groups)
        self.adam = torch.optim.AdamW(
            [{"params": group} for group in groups.values()], weight_decay=settings.weight_decay, fused=True
        )
        decodes = objective.decodes or objective.explores
        self.twin = _hollow_copy(model) if decodes and settings.zero_stage == 3 else None
        skip_shared_memory_build()
        self.engine, *_ = deepspeed.initialize(
            model=objective, optimizer=self.adam, config=self._config(settings)
        )

    def _config(self, settings: Training) -> dict[str, Any]:
        # DeepSpeed's default buckets take 2 GB whatever the model's size.
        bucket = min(sum(each.numel() for each in self.trainable.values()) // 1024 + 1, 100_000) * 1024
        return {
            "train_micro_batch_size_per_gpu": 1,  # Only its throughput log reads this.
            "gradient_accumulation_steps": settings.accumulation,
            "gradient_clipping": settings.clip,
            "bf16": {"enabled": self.bf16_weights},
            "zero_optimization": {
                "stage": settings.zero_stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
            },
            "steps_per_print": 2**62,
        }

    @contextmanager
    def whole(self) -> Iterator[nn.Module]:
        """The model in evaluation mode, for work that each worker does at its own pace, such as decoding.

        Under ZeRO 3 each layer's call is collective, so workers that stop at different tokens would wait
        for each other forever. There the weights are gathered once, and lent to a copy that has no hooks.
        """
        model = self.engine.module.model
        if self.twin is None:
            with torch.no_grad():
                yield model.eval()
            return
        sharded = list(model.parameters())
        # What was fetched ahead for the next pass cannot be gathered or released while it is on its way.
        self.engine.empty_partition_cache()
        with torch.no_grad(), deepspeed.zero.GatheredParameters(sharded):
            for name, own in self.twin.named_parameters():
                own.data = model.get_parameter(name).data
            for name, buffer in model.named_buffers(remove_duplicate=False):
                owner, _, leaf = name.rpartition(".")
                setattr(self.twin.get_submodule(owner), leaf, buffer)
            yield self.twin
            for own in self.twin.parameters():
                own.data = own.new_empty(0)

    def set_rate(self, rate: float) -> None:
        for group, scale in zip(self.adam.param_groups, self.scales, strict=True):
            group["lr"] = rate * scale

    def average_buffers(self) -> None:
        """Batch-norm statistics are each worker's own until they are averaged."""
        for name in self.buffer_names:
            buffer = self.engine.module.model.get_buffer(name)
            if buffer.is_floating_point():
                distributed.all_reduce(buffer)
                buffer /= distributed.get_world_size()

    def weights(self) -> dict[str, Tensor]:
        """Trained parameters in fp32, and buffers. Only the first worker receives them."""
        self.average_buffers()
        model = self.engine.module.model
        buffers = {name: model.get_buffer(name).to("cpu", copy=True) for name in self.buffer_names}
        return buffers | self._gather(fragments.safe_get_full_fp32_param)

    def moments(self) -> dict[str, Tensor]:
        link_all_moments(self.engine)
        return {
            f"{moment}/{name}": tensor
            for moment in MOMENTS
            for name, tensor in self._gather(fragments.safe_get_full_optimizer_state, moment).items()
        }

    def _gather(self, get: Callable[..., Tensor], *arguments: str) -> dict[str, Tensor]:
        gathered = {}
        for name, parameter in self.trainable.items():
            whole = get(parameter, *arguments)
            if distributed.get_rank() == 0:
                gathered[name] = whole.detach().to("cpu", copy=True).contiguous()
        return gathered

    def restore(self, saved: Mapping[str, Tensor], steps: int) -> None:
        """Overwrite the state. The optimizer has state to overwrite only after its first step."""
        link_all_moments(self.engine)
        for name, parameter in self.trainable.items():
            fragments.safe_set_full_fp32_param(parameter, saved[name].to(self.device.where))
            for moment in MOMENTS:
                value = saved[f"{moment}/{name}"].to(self.device.where)
                fragments.safe_set_full_optimizer_state(parameter, value, moment)
        for name in self.buffer_names:
            self.engine.module.model.get_buffer(name).copy_(saved[name])
        for state in self.adam.state.values():
            state["step"].fill_(steps)


def _hollow_copy(model: nn.Module) -> nn.Module:
    empty = {id(each): nn.Parameter(each.new_empty(0), requires_grad=False) for each in model.parameters()}
    return deepcopy(model, empty).eval()
