"""These fail when a new DeepSpeed drops a private name that raycap uses."""

import inspect
from types import SimpleNamespace

import pytest

from raycap.errors import RaycapError


def test_the_shared_memory_build_is_still_switched_by_that_table():
    import deepspeed
    from deepspeed.comm.torch import build_shm_op

    from raycap.training.deepspeed_internals import skip_shared_memory_build

    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
    skip_shared_memory_build()
    assert build_shm_op() is None


def test_zero_still_links_its_moments_by_that_flag():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    source = inspect.getsource(DeepSpeedZeroOptimizer._lazy_init_hp_params_optimizer_state)
    assert "if not self._hp_optimizer_states_linked" in source


def test_an_optimizer_without_the_flag_is_refused_and_not_passed_over():
    from raycap.training.deepspeed_internals import link_all_moments

    engine = SimpleNamespace(zero_optimization_stage=lambda: 2, optimizer=SimpleNamespace())
    with pytest.raises(RaycapError, match="no _hp_optimizer_states_linked"):
        link_all_moments(engine)


def test_deepspeed_works_in_the_group_that_it_is_given(monkeypatch):
    from deepspeed.utils import groups

    from raycap.training import deepspeed_internals

    monkeypatch.setattr(groups, "_WORLD_GROUP", None)
    monkeypatch.setattr(groups.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(
        deepspeed_internals, "distributed", SimpleNamespace(group=SimpleNamespace(WORLD="ours"))
    )
    deepspeed_internals.use_default_group()
    assert groups._clone_world_group() == "ours"


def test_a_parameter_without_the_map_of_its_fragment_is_refused_and_not_left_out_of_the_checkpoint():
    from raycap.training.deepspeed_internals import own_fragment

    with pytest.raises(RaycapError, match="no _hp_mapping"):
        own_fragment(SimpleNamespace(), None)
