"""Every use of DeepSpeed's private names. To move to another DeepSpeed, check this file and run its test."""

from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator
from deepspeed.utils import groups
from torch import Tensor, distributed

from raycap.errors import RaycapError


def _require(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise RaycapError(
            f"This DeepSpeed has no {name}, which raycap needs. Install the version in constraints.txt."
        )
    return getattr(owner, name)


def compute_on(where: torch.device) -> None:
    """DeepSpeed takes any GPU that it sees when it is first imported, which merely saving a transformers
    model does, and would move every model there."""
    set_accelerator(CUDA_Accelerator() if where.type == "cuda" else CPU_Accelerator())


def skip_shared_memory_build() -> None:
    """On CPUs DeepSpeed would first spend minutes compiling a shared-memory transport."""
    _require(deepspeed.ops, "__compatible_ops__")["deepspeed_shm_comm"] = False


def link_all_moments(engine: Any) -> None:
    """ZeRO 1 and 2 map parameters to their moments once the first group has stepped, and so miss the other
    groups. Mapping again finds them."""
    if engine.zero_optimization_stage() < 3:
        _require(engine.optimizer, "_hp_optimizer_states_linked")
        engine.optimizer._hp_optimizer_states_linked = False
        _require(engine.optimizer, "_lazy_init_hp_params_optimizer_state")()


def use_default_group() -> None:
    """DeepSpeed would work in a copy of the process group, which has NCCL's timeout and not the group's."""
    _require(groups, "_WORLD_GROUP")
    groups._WORLD_GROUP = distributed.group.WORLD


def shard_like(sharded: Any, parameter: Tensor) -> None:
    """Shard one more parameter under ZeRO 3."""
    _require(sharded, "convert_to_zero_parameters")(param_list=[parameter])


def own_fragment(parameter: Any, moment: str | None) -> tuple[int, Tensor] | None:
    """Where this worker's part of the flattened fp32 weights or of a moment starts, and a view of it."""
    if hasattr(parameter, "ds_id"):
        partition = _require(_require(parameter, "_z3_optimizer"), "_get_fp32_opt_state_partition")
        values, _ = partition(parameter, release_swap_buffers=False, optim_state_key=moment)
        start = distributed.get_rank() * len(values)
        # The last workers' parts are padded.
        return (start, values.detach()[: parameter.ds_numel - start]) if start < parameter.ds_numel else None
    if (mapping := _require(parameter, "_hp_mapping")) is None:
        return None
    return mapping.lp_fragment_address.start, mapping.get_hp_fragment(moment).detach()
