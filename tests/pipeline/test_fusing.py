"""Which steps share a pipeline, and which settings change only the speed."""

import re
import shutil
from unittest import mock

import pytest
import torch
from pyarrow import parquet

import raycap
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Cluster, Machine, Placement
from raycap.models.devices import Device
from raycap.pipeline import gpu_decoder, room
from raycap.pipeline.pictures import Packer
from raycap.steps.core import Captions, RowStep, Site
from raycap.steps.core.contract import Node
from tests.cli.test_commands import invoke
from tests.direct import without_ray
from tests.predicting.trained import TAGGER

pytestmark = pytest.mark.usefixtures("direct")

JOB = {
    "device": "cpu",
    "shard_size": 16,
    "score_on": ["valid"],
    "steps": {
        "pixels": {"use": "decode", "size": 32},
        "tagger": TAGGER,
        "scores": {"use": "tag", "model": "tagger", "images": "pixels", "compile": False},
        "concepts": {"use": "threshold", "scores": "scores"},
        "base": {"use": "tiny_instructblip", "width": 16, "size": 32},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels", "precision": "fp32"},
        "pooled": {"use": "embed_tokens", "features": "vision"},
        "similar": {"use": "neighbours", "embeddings": "pooled", "count": 1},
        "captioner": {
            "use": "train_captioner",
            "features": "vision",
            "neighbours": "similar",
            "train": {"epochs": 1, "batch_size": 64},
        },
        "captions": {
            "use": "caption",
            "model": "captioner",
            "features": "vision",
            "neighbours": "similar",
            "max_tokens": 4,
        },
    },
}


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    with without_ray(), mock.patch("raycap.api.run.write_report"):
        raycap.run(JOB, data=phantoms, out=(out := tmp_path_factory.mktemp("fused")), progress=False)
    return out


@pytest.fixture
def pretended_gpu(monkeypatch):
    """The steps are placed on a GPU, and their models get the CPU."""
    choose = Device.choose
    monkeypatch.setattr(Runtime, "cluster", Cluster((Machine(1, 1),)))
    monkeypatch.setattr(Device, "choose", lambda gpu, precision: choose(False, "fp32"))
    monkeypatch.setattr(gpu_decoder, "worker_gpu", lambda: torch.device("cpu"))


def rows(folder):
    return parquet.read_table(
        folder / "predictions.parquet", columns=["ID", "caption", "concepts"]
    ).to_pylist()


def pipelines(said):
    return [set(names.split(", ")) for names in re.findall(r"^(.*): done in", said, re.MULTILINE)]


def stored_arrays(folder):
    return {each.parent.name.partition("-")[0] for each in folder.glob("steps/*-rows-*/0*.safetensors")}


def test_on_a_gpu_all_models_share_one_decode_and_no_tokens_are_stored(
    run, phantoms, tmp_path, pretended_gpu, capsys
):
    with mock.patch.object(Packer, "decoded", autospec=True, side_effect=Packer.decoded) as decoded:
        raycap.predict(run, phantoms / "test", out=tmp_path)
    (joined,) = pipelines(capsys.readouterr().err)
    assert joined >= {"scores", "concepts", "vision", "pooled", "similar", "captions"}
    assert decoded.call_count == 24
    assert stored_arrays(tmp_path) == {"embed_tokens", "tag", "textures"}
    assert rows(tmp_path) == rows(run)


def test_on_cpus_the_tower_feeds_the_captioner_and_the_tagger_runs_apart(run, phantoms, tmp_path, capsys):
    raycap.predict(run, phantoms / "test", out=tmp_path)
    assert {"vision", "pooled", "similar", "captions"} in pipelines(capsys.readouterr().err)
    assert "vision_tokens" not in stored_arrays(tmp_path)
    assert rows(tmp_path) == rows(run)


def test_models_that_do_not_fit_one_card_take_turns(
    run, phantoms, tmp_path, pretended_gpu, monkeypatch, capsys
):
    monkeypatch.setattr(room, "_FITS_ANYWHERE", 0)
    monkeypatch.setattr(room, "_SMALL_GPU", 1000)
    raycap.predict(run, phantoms / "test", out=tmp_path)
    assert all(
        len(each & {"scores", "vision", "captions"}) <= 1 for each in pipelines(capsys.readouterr().err)
    )
    assert "vision_tokens" in stored_arrays(tmp_path)
    assert rows(tmp_path) == rows(run)


def test_a_captioner_on_cpus_keeps_its_own_workers(run, phantoms, tmp_path, pretended_gpu, capsys):
    raycap.predict(run, phantoms / "test", out=tmp_path, overrides={"captions.resources.gpus": 0})
    assert {"captions"} in pipelines(capsys.readouterr().err)
    assert rows(tmp_path) == rows(run)


def test_a_step_of_the_users_cannot_change_the_rows_that_it_reads():
    class Shouting(RowStep):
        yields = "captions"
        drafts: Captions

        def compute(self, batch):
            for row in batch["drafts"]:
                row[0] = row[0].upper()
            return batch["drafts"]

    drafts, step = mock.Mock(step=mock.Mock(yields="captions")), Shouting(use="shouting", drafts="drafts")
    site = Site(Node("loud", step, {"drafts": [drafts]}), Placement(1, 1, 0), dict)
    assert step.stage(site).load()(["a"], given := [["quiet"]]) == [["QUIET"]]
    assert given == [["quiet"]]


def test_more_images_are_added_to_a_prediction_whose_tokens_were_not_stored(run, phantoms, tmp_path):
    images = shutil.copytree(phantoms / "test", tmp_path / "images")
    (images / "phantom_test_7.png").rename(tmp_path / "later.png")
    raycap.predict(run, images, out=tmp_path / "out")
    (tmp_path / "later.png").rename(images / "phantom_test_7.png")
    with mock.patch.object(Packer, "decoded", autospec=True, side_effect=Packer.decoded) as decoded:
        raycap.predict(run, images, out=tmp_path / "out")
    assert decoded.call_count == 2  # Once for the tagger, and once for the tower.
    assert rows(tmp_path / "out") == rows(run)


def test_predict_sets_what_only_affects_speed(run, phantoms, tmp_path):
    command = ["predict", run, phantoms / "test", "--out", tmp_path, "--set"]
    done = invoke(
        *command, "captions.batch_size=3", "--set", "scores.resources.cpus=0.5", "--set", "shard_size=5"
    )
    assert done.exit_code == 0 and "on 2 x 0.5 CPU" in done.stderr
    assert len(list(tmp_path.glob("steps/caption-rows-*/0*.parquet"))) == 5
    assert rows(tmp_path) == rows(run)
    for wrong, said in {
        "captions.beams=1": "Of 'captions', only these can be set: resources",
        "tagger.repeat=2": "would change what the run predicts",
        "caption.batch_size=1": "Did you mean 'captions'",
        "captions.batch_size=0": "batch_size",
    }.items():
        refused = invoke(*command, wrong)
        assert refused.exit_code == 2 and said in " ".join(refused.stderr.split())


def test_another_shard_size_retrains_nothing(run, phantoms, tmp_path, capsys):
    out, data = shutil.copytree(run, tmp_path / "run"), shutil.copytree(phantoms, tmp_path / "data")
    with mock.patch("raycap.api.run.write_report"):
        assert raycap.run(JOB | {"shard_size": 1024}, data=data, out=out)["computed"] == []
        assert "in shards of 16, and keeps them so" in capsys.readouterr().err
        shutil.copy(data / "test/phantom_test_0.png", data / "test/phantom_test_1.png")
        computed = raycap.run(JOB | {"shard_size": 7}, data=data, out=out)["computed"]
    assert "captions" in computed and not {"tagger", "captioner"} & set(computed)
    assert len(raycap.read_rows(out, "captions")) == 24
