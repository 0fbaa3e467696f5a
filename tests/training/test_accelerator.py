"""The step's device decides where training happens, whatever DeepSpeed saw when it was imported."""

import pytest
import torch

import raycap


@pytest.fixture
def saw(monkeypatch):
    """Leaves DeepSpeed as an import does on a machine with that kind of device."""
    from deepspeed.accelerator import get_accelerator, real_accelerator

    def see(kind):
        with monkeypatch.context() as during_import:
            during_import.setenv("DS_ACCELERATOR", kind)
            monkeypatch.setattr(real_accelerator, "ds_accelerator", None)
            assert get_accelerator().device_name() == kind

    return see


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_a_job_trains_on_cpus_though_deepspeed_has_seen_a_gpu(saw, direct, phantoms, tmp_path, zero_stage):
    saw("cuda")
    train = {"epochs": 1, "zero_stage": zero_stage}
    tagger = {"use": "train_tagger", "images": "pixels", "backbone": "test_resnet", "pretrained": False}
    steps = {"pixels": {"use": "decode", "size": 32}, "tagger": tagger | {"train": train}}
    assert "tagger" in raycap.run({"device": "cpu", "steps": steps}, data=phantoms, out=tmp_path)["computed"]


def test_a_gpu_is_used_though_deepspeed_has_seen_none(saw):
    from deepspeed.accelerator import get_accelerator

    from raycap.training.deepspeed_internals import compute_on

    saw("cpu")
    compute_on(torch.device("cuda", 0))
    assert get_accelerator().device_name() == "cuda"
