import shutil
import tarfile

import numpy as np
import pytest
import torch

from raycap.errors import InputError
from raycap.metrics.model_based import radgraph
from raycap.metrics.panel import PanelRecipe
from raycap.pretrained import Source
from tests.metrics.conftest import panel_of

CAPTIONS = [
    "No pleural effusion.",
    "The heart is large (50%).",
    "CT of the chest with a large right pleural effusion, the left lung is clear and the heart is small.",
    "Left lung is clear",
]
REFERENCES = [
    "Small left pleural effusions.",
    "Large heart, clear lungs.",
    "The right lung is clear. No effusion. CT of the chest with a small heart (large left lung).",
    "left lung is clear",
]
# What RadEval 2.2.1 gives with these weights: the F1 of its CheXbert's labels, and `radgraph_partial`.
RADEVAL = {
    "chexbert_f1_custom": [12 / 13, 5 / 6, 10 / 11, 1],
    "radgraph_f1_custom": [0, 0, 4 / 31, 3 / 4],
}


@pytest.mark.parametrize("name", RADEVAL)
def test_the_scores_are_radevals(models, name):
    scores = panel_of([name], models.named)(CAPTIONS, REFERENCES)[name]
    np.testing.assert_allclose(scores, RADEVAL[name])


def test_radgraph_is_read_from_the_hubs_archive(models, monkeypatch, tmp_path):
    with tarfile.open(tmp_path / radgraph.ARCHIVE, "w:gz") as archive:
        archive.add(models.named["radgraph_f1"], ".")
    monkeypatch.setattr(radgraph, "file_of", lambda source, name: tmp_path / name)
    name = "radgraph_f1_custom"
    panel = PanelRecipe([name], {name: Source("owner/scorers")})()
    np.testing.assert_allclose(panel(CAPTIONS, REFERENCES)[name], RADEVAL[name])


def test_another_models_weights_are_refused(models, tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(InputError, match="no CheXbert checkpoint"):
        panel_of(["chexbert_f1_custom"], models.named | {"chexbert_f1_custom": str(tmp_path / "other.pth")})
    first = shutil.copytree(models.named["radgraph_f1"], tmp_path / "first")
    (first / "vocabulary/radgraph-xl__ner_labels.txt").rename(first / "vocabulary/radgraph__ner_labels.txt")
    with pytest.raises(InputError, match="is not RadGraph-XL"):
        panel_of(["radgraph_f1_custom"], models.named | {"radgraph_f1_custom": str(first)})
