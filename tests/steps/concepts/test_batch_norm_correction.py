"""Which stored taggers had a batch norm that saw too few images."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save

from raycap.steps.concepts.train_tagger import TrainTagger
from raycap.steps.core.corrections import Stored
from raycap.store.results import Result


@pytest.mark.parametrize(
    ("on", "settings", "tensor", "wrong"),
    [
        ("8 x 1 CPU + 1 GPU", {}, "backbone.bn1.running_var", True),
        ("1 x 1 CPU + 1 GPU", {"train": {"batch_size": 4}}, "backbone.bn1.running_var", False),
        ("8 x 1 CPU + 1 GPU", {"train": {"batch_size": 128}}, "backbone.bn1.running_var", False),
        ("8 x 1 CPU + 1 GPU", {"freeze_norm": True}, "backbone.bn1.running_var", False),
        ("8 x 1 CPU + 1 GPU", {}, "backbone.norm.weight", False),
    ],
)
def test_only_batch_norm_on_a_small_share_of_the_batch_is_trained_again(
    tmp_path, on, settings, tensor, wrong
):
    (result := Result(tmp_path)).write("weights.safetensors", save({tensor: torch.ones(2)}))
    result.commit({}, {"timed": {"on": on}}, 1)
    (correction,) = TrainTagger.corrections
    node = SimpleNamespace(
        step=TrainTagger.model_validate({"use": "train_tagger", "images": "pixels", **settings})
    )
    assert correction.affects(Stored(node, result, None)) == wrong
