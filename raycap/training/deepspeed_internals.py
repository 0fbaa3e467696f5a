"""Every use of DeepSpeed's private names. To move to another DeepSpeed, check this file and run its test."""

from typing import Any

import deepspeed

from raycap.errors import RaycapError


def _require(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise RaycapError(
            f"This DeepSpeed has no {name}, which raycap needs. Install the version in constraints.txt."
        )
    return getattr(owner, name)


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
