"""The bundled job `best-cpu`, on two tiny encoders."""

import numpy as np
import pytest
import timm
import torch
import transformers as hf

import raycap
from raycap.corpus.tables.labels import read_captions
from raycap.store.folder import Folder
from raycap.store.shards import Shard
from tests.api.test_run import stored
from tests.retrieval.test_encoders import VISION
from tests.steps.concepts.test_concept_papers import facts_of


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_vit"), root / "timm", safe_serialization=True)
    hf.Dinov2Model(hf.Dinov2Config(**VISION)).save_pretrained(root / "dino")
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(root / "dino")
    return {"dino.model": str(root / "dino"), "siglip.model": str(root / "timm"), "pixels.size": 64}


def test_it_looks_at_the_image_and_predicts_new_ones_alike(direct, phantoms, encoders, tmp_path):
    run = tmp_path / "run"
    metrics = raycap.run("best-cpu", data=phantoms, out=run, overrides=encoders)["metrics"]
    assert metrics["controls"]["concepts"]["test"]["over_blind"] > 0.15
    assert metrics["controls"]["captions"]["test"]["image_gain"] > 0.05
    assert facts_of(run, "scores")["images"] == facts_of(run, "captions")["images"]

    def train_rows(step):
        return Shard(Folder(stored(run, step, "train")), 0, False).read().values

    centred = [rows - rows.mean(0) for rows in map(train_rows, ("dino", "siglip"))]
    units = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in centred]
    joined = train_rows("both")
    assert joined @ joined.T == pytest.approx(np.mean([rows @ rows.T for rows in units], 0), abs=1e-3)

    raycap.predict(run, phantoms / "test", out=tmp_path / "new", device="cpu")
    for file in ("concepts/submission.csv", "captions/submission.csv"):
        assert (run / file).read_text() == (tmp_path / "new" / file).read_text()
    assert len(set(read_captions(run / "captions/submission.csv").values())) > 3


def test_a_sequence_tagger_takes_a_pretrained_encoder(direct, phantoms, encoders, tmp_path):
    changes = {
        "device": "cpu",
        "pixels.size": 32,
        "tagger.backbone": encoders["dino.model"],
        "tagger.backbone_rate": 1,
        "tagger.augment": {},
        "tagger.train": {"epochs": 15, "batch_size": 16, "learning_rate": 0.01, "patience": None},
    }
    scores = raycap.run("ds4dh-concepts", data=phantoms, out=tmp_path, overrides=changes)["metrics"]["test"]
    assert scores["f1"] > scores["f1_shuffled"] + 0.1
