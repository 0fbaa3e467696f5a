"""A model under DeepSpeed ZeRO, and the fragments of its state that this worker holds.

A node's workers share a model's mapped safetensors files, so under ZeRO 3 none holds the whole model. The
exceptions are a half-precision checkpoint that trains in fp32 or as a refiner, and layers with LoRA adapters
that a later step trains in full.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import deepspeed
import torch
from torch import Tensor, distributed, nn

from raycap.decoding.cuda_graphs import release_buffers
from raycap.models.devices import Device
from raycap.models.fusing import require_close, same_draws
from raycap.training import deepspeed_internals as internals
from raycap.training.lone_update import LoneUpdate
from raycap.training.objective import Objective
from raycap.training.pieces import Fragment
from raycap.training.settings import Training

MASTER = "weights"
AVERAGE = "average"
MOMENTS = ("exp_avg", "exp_avg_sq")


class Sharded:
    """All workers call each method, in the same order."""

    def __init__(self, objective: Objective, settings: Training, device: Device) -> None:
        model = objective.model
        self.device = device
        half = device.dtype == torch.bfloat16
        self.bf16_weights = half and not objective.fp32_weights
        if half and objective.fp32_weights:
            objective.forward = torch.autocast(device.where.type, torch.bfloat16)(objective.forward)
        self.trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.shapes = {name: each.shape for name, each in self.trainable.items()}
        saved = set(model.state_dict())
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
        internals.compute_on(device.where)
        internals.skip_shared_memory_build()
        deepspeed.init_distributed(distributed.get_backend(), verbose=False)
        internals.use_default_group()
        # DeepSpeed makes its fp32 weights from the bf16 ones, which would lose the checkpoint's last bits.
        exact = {name: each.data for name, each in self.trainable.items()} if self.bf16_weights else None
        config = self._config(settings)
        self._place(objective, settings, config)
        self.engine, *_ = deepspeed.initialize(model=objective, optimizer=self.adam, config=config)
        if exact:
            self.overwrite(MASTER, exact)
        self.clip, self.decay = settings.clip, settings.average
        self.is_whole_here = (
            distributed.get_world_size() == 1 and settings.zero_stage < 3 and not settings.offload
        )
        self.lone: LoneUpdate | None = None
        self._average = {
            name: Fragment(start, values.clone())
            for name, (start, values) in (self.fragments(MASTER) if self.decay else {}).items()
        }

    def loss(self, batch: Mapping[str, Any]) -> Tensor:
        return (self.engine.module if self.lone else self.engine)(**batch)

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over workers, but these shares of the loss must add up.
        (self.lone or self.engine).backward(loss * distributed.get_world_size())

    def end_pass(self) -> None:
        """After a step's last pass, this updates the weights."""
        if not self.lone or self.engine.is_gradient_accumulation_boundary():
            (self.lone or self.engine).step()

    def update_alone(self) -> None:
        """From now on, if this worker holds all the weights, and a trial step gives what DeepSpeed's does.

        DeepSpeed's first step must have set Adam up.
        """
        if not (self.is_whole_here and self.adam.state):
            return
        expected = self.trial_step()
        try:
            self.lone = LoneUpdate(self.adam, self.trainable, self.fragments(MASTER), self.clip)
            for found, plain in zip(self.trial_step(), expected, strict=True):
                require_close([found], [plain])
        except (ArithmeticError, RuntimeError, ValueError) as error:
            self.lone = None
            logging.getLogger(__name__).warning(f"DeepSpeed updates the weights, which is slower: {error}")

    @torch.enable_grad()
    def trial_step(self) -> list[Tensor]:
        """How a step of two passes on made-up gradients changes each weight. It leaves no trace."""
        weights, objective = list(self.trainable.values()), self.engine.module
        adams = [each for flat, own in self.adam.state.items() for each in (flat, *own.values())]
        state = [(each.detach(), each.detach().clone()) for each in (*weights, *adams)]

        def made_up() -> Tensor:
            """Whole numbers add up exactly in bf16 too."""
            return torch.stack([(each * torch.randint_like(each, -8, 9)).sum() for each in weights]).sum()

        own, objective.forward = objective.forward, made_up
        try:
            self.set_rate(1.0)
            with same_draws(weights[0]):
                for is_last in (False, True):
                    self.engine.set_gradient_accumulation_boundary(is_last)
                    self.backward(self.loss({}))
                    self.end_pass()
            return [now - before for now, before in state[: len(weights)]]
        finally:
            objective.forward = own
            for now, before in state:
                now.copy_(before)

    def close(self) -> None:
        """DeepSpeed would keep the model in memory for as long as the process, and CUDA graphs their pool.

        Workers of a larger group end with their training, and here they might wait for a lost peer.
        """
        release_buffers()
        if distributed.get_world_size() == 1:
            with suppress(RuntimeError):  # A broken GPU's error must not hide the one that broke it.
                self.engine.destroy()

    @property
    def kept_kind(self) -> str:
        """The state that is training's result."""
        return AVERAGE if self.decay else MASTER

    def _place(self, objective: Objective, settings: Training, config: dict[str, Any]) -> None:
        """Cast, move and shard one parameter at a time. DeepSpeed would do each to the whole model, which
        until now may be only mapped from its files."""
        dtype, where = torch.bfloat16 if self.bf16_weights else torch.float32, self.device.where
        parameters = list(objective.parameters())
        # Always to a copy, because DeepSpeed writes to it, and a mapped page that is written stays in memory.
        if settings.zero_stage < 3:
            for each in parameters:
                each.data = each.data.to(where, dtype if each.is_floating_point() else None, copy=True)
        else:
            # A new copy for each would leave holes between the shards, as large as the shards themselves.
            stage = torch.empty(max(each.numel() for each in parameters), dtype=dtype, device=where)
            for each in parameters:
                if each.is_floating_point():
                    each.data = stage[: each.numel()].view(each.shape).copy_(each.data)
                if each is not parameters[0]:
                    internals.shard_like(parameters[0], each)
                    continue
                deepspeed.zero.Init(
                    nn.ParameterList([each]),
                    remote_device="cpu" if settings.offload else None,
                    pin_memory=settings.offload and where.type == "cuda",
                    config_dict_or_path=config,
                    dtype=dtype,
                )
        for module in objective.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, buffer.to(self.device.where))

    def _config(self, settings: Training) -> dict[str, Any]:
        # DeepSpeed's default buckets take 2 GB whatever the model's size.
        bucket = min(sum(each.numel() for each in self.trainable.values()) // 1024 + 1, 100_000) * 1024
        host = {"device": "cpu", "pin_memory": self.device.where.type == "cuda"}
        offloaded = ("offload_optimizer", "offload_param")[: 2 if settings.zero_stage == 3 else 1]
        return {
            "train_micro_batch_size_per_gpu": 1,  # Only its throughput log reads this.
            "gradient_accumulation_steps": 1,  # The loop says which pass is a step's last.
            # This log would wait for the GPU twice in every pass.
            "timers": {"throughput": {"enabled": False}},
            "gradient_clipping": settings.clip,
            "bf16": {"enabled": self.bf16_weights},
            "zero_optimization": {
                "stage": settings.zero_stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
                **(dict.fromkeys(offloaded, host) if settings.offload else {}),
            },
            # torch's fused AdamW runs on CPUs too, and DeepSpeed's own would need a compiler on each node.
            "zero_force_ds_cpu_optimizer": False,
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

    def update_average(self, steps: int) -> None:
        """The steps so far weigh 1 in all, so the weights that training started from do not linger."""
        for name, (_, values) in (self.fragments(MASTER) if self.decay else {}).items():
            self._average[name].values.lerp_(values, (1 - self.decay) / (1 - self.decay**steps))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile the model computes with the moving average, if there is one."""
        if not self.decay:
            yield
            return
        # In fp32, DeepSpeed's master weights may be the very tensors that the model computes with.
        own = {name: Fragment(start, each.clone()) for name, (start, each) in self.fragments(MASTER).items()}
        self._compute_with(self._average)
        yield
        self._compute_with(own)

    @torch.no_grad()
    def _compute_with(self, fragments: Mapping[str, Fragment]) -> None:
        self.engine.empty_partition_cache()
        for name, parameter in self.trainable.items():
            whole = torch.zeros(self.shapes[name].numel(), device=self.device.where)
            if name in fragments:
                start, values = fragments[name]
                whole[start : start + len(values)] = values
            distributed.all_reduce(whole)
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(whole.view(self.shapes[name]))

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

    def buffers(self) -> dict[str, Tensor]:
        model = self.engine.module.model
        return {name: model.get_buffer(name).to("cpu", copy=True).contiguous() for name in self.buffer_names}

    def fragments(self, kind: str) -> dict[str, Fragment]:
        """Of the fp32 weights, their average or a moment. There are moments only after the first step."""
        if kind == AVERAGE:
            return self._average
        if kind != MASTER:
            internals.link_all_moments(self.engine)
        return {
            name: Fragment(*found)
            for name, parameter in self.trainable.items()
            if (found := internals.own_fragment(parameter, None if kind == MASTER else kind))
        }

    def overwrite(self, kind: str, whole: Mapping[str, Tensor]) -> None:
        for name, (start, values) in self.fragments(kind).items():
            values.copy_(whole[name].flatten()[start : start + len(values)])

    def restore(self, buffers: Mapping[str, Tensor], steps: int) -> None:
        """The state that is not sharded."""
        for name in self.buffer_names:
            self.engine.module.model.get_buffer(name).copy_(buffers[name])
        for state in self.adam.state.values():
            state["step"].fill_(steps * self.engine.module.updates)


def _hollow_copy(model: nn.Module) -> nn.Module:
    empty = {id(each): nn.Parameter(each.new_empty(0), requires_grad=False) for each in model.parameters()}
    return deepcopy(model, empty).eval()
