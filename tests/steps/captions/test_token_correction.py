import json
from unittest import mock

import pytest

from raycap.pretrained import Source
from raycap.steps.captions.vision_tokens import VisionTokens
from raycap.steps.core.corrections import Stored


@pytest.mark.parametrize(
    ("kind", "on", "is_wrong"),
    [
        ("idefics3", "2 x 1 CPU + 1 GPU", True),
        ("idefics3", "2 x 1 CPU", False),
        ("gemma3", "1 x 1 CPU + 1 GPU", False),
    ],
)
def test_only_smolvlms_tokens_from_a_gpu_are_made_again(tmp_path, kind, on, is_wrong):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    node = mock.Mock(input=lambda name: mock.Mock(models={"model": Source(str(tmp_path))}))
    (correction,) = VisionTokens.corrections
    assert correction.affects(Stored(node, mock.Mock(facts={"timed": {"on": on}}))) is is_wrong
