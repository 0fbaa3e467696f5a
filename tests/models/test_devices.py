from unittest import mock

import torch

from raycap.models.devices import Device


def test_choosing_a_gpu_turns_off_cudnns_attention_and_tf32():
    """The first plans anew for each length of text, and the second makes fp32 convolutions inexact."""
    pretended = {"is_available": lambda: True, "is_bf16_supported": lambda **_: True, "current_device": int}
    with mock.patch.multiple(torch.cuda, **pretended), torch.backends.cudnn.flags(enabled=True):
        torch.backends.cuda.enable_cudnn_sdp(True)
        assert Device.choose(gpu=True).dtype == torch.bfloat16
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        assert not torch.backends.cudnn.allow_tf32
