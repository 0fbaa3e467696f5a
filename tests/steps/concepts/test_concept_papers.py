"""The papers' concept jobs and the frozen-encoder taggers, at tiny size."""

import json
from collections import Counter

import pytest
import timm
import torch
import transformers as hf

import raycap
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.splits import Resplit, resplit
from raycap.errors import InputError
from raycap.job.graph import build_graph
from raycap.job.spec.bundled import BUNDLED
from raycap.job.spec.files import overridden, read_job
from raycap.job.spec.schema import validate
from raycap.store.shards import parquet_columns
from tests.api.test_run import stored

TINY = {"pretrained": False, "backbone": "test_resnet", "freeze_norm": False, "resources.cpus": 1}
SHORT = {"train.epochs": 12, "train.learning_rate": 5e-3, "train.schedule": "cosine", "train.patience": None}


def shrunk(names, settings):
    return {f"{name}.{field}": value for name in names for field, value in settings.items()}


def predicted(run, step):
    shards = [parquet_columns(path.read_bytes()) for path in stored(run, step, "test").glob("*.parquet")]
    return {
        key: set(cuis) for shard in shards for key, cuis in zip(shard["ID"], shard["values"], strict=True)
    }


def facts_of(run, step):
    return json.loads((stored(run, step, "fit") / "result.json").read_text())["facts"]


@pytest.mark.parametrize("place", ["direct", pytest.param("cluster", marks=pytest.mark.slow)])
def test_aueb_run_1980_is_three_votes_of_eight_models(place, request, phantoms, tmp_path, capfd):
    request.getfixturevalue(place)
    job = read_job(BUNDLED / "aueb-concepts.yaml")
    assert len(build_graph(validate(job)).nodes["run1980"].inputs["of"]) == 8
    overrides = shrunk(["mc_tagger", "eb0_tagger", "extra_tagger", "d121_tagger", "cn_tagger"], TINY | SHORT)
    # Two folds, and the three single backbones alike, so that only four models train.
    overrides |= {"device": "cpu", "pixels.size": 64, "folds.repeat": 2, "run1983.level": 2}
    overrides |= shrunk(["mc_scores", "eb0_scores"], {"resources": {"workers": 1, "cpus": 1}})
    outcome = raycap.run(job, data=phantoms, out=tmp_path, overrides=overrides)

    members = [predicted(tmp_path, name) for name in ("mc[1]", "mc[2]", "d121", "cn", "extra")]
    for key, cuis in predicted(tmp_path, "run1980").items():
        assert cuis == {
            cui for cui, votes in Counter(c for each in members for c in each[key]).items() if votes >= 3
        }
    for key, cuis in predicted(tmp_path, "run1970").items():
        assert (
            cuis == set.intersection(*(each[key] for each in members[:2])) | members[2][key] & members[4][key]
        )
    metrics = outcome["metrics"]
    assert metrics["test"]["f1"] > metrics["test"]["f1_shuffled"] + 0.2
    # What trained on a fold has seen the valid images.
    assert (list(metrics["steps"]["run1980"]), list(metrics["steps"]["eb0"])) == (
        ["dev", "test"],
        ["valid", "dev", "test"],
    )

    dev = set(resplit(open_corpus(phantoms), Resplit()).splits["dev"].ids)
    folds = [
        json.loads((stored(tmp_path, f"folds[{number}]", "fit") / "parts.json").read_text())
        for number in (1, 2)
    ]
    assert len({tuple(fold["valid"]) for fold in folds}) == 2
    assert all(
        len({*fold["train"], *fold["valid"], *dev}) == 125 == len(fold["train"]) + 12 + 19 for fold in folds
    )
    assert facts_of(tmp_path, "extra_tagger")["images"] == 125 - len(dev)
    if place == "cluster":
        log = capfd.readouterr().err
        assert log.index("mc_tagger[2]: train_tagger on") < log.index("mc_tagger[1]: done")

    search = raycap.sweep(job, data=phantoms, out=tmp_path, overrides=overrides)["sweep"]
    assert (search["split"], search["in_memory"], search["trials"]) == ("dev", True, 432)
    assert search["best"][0]["score"] >= metrics["dev"]["f1"]


@pytest.mark.parametrize("step", ["mc", "mc_tagger"])
def test_a_threshold_cannot_be_tuned_on_images_that_its_model_trained_on(step):
    with pytest.raises(InputError, match="'mc_tagger' trained on images"):
        build_graph(validate(overridden(read_job(BUNDLED / "aueb-concepts.yaml"), {f"{step}.split": None})))


def test_ultrasound_specialisation(direct, phantoms, tmp_path):
    overrides = shrunk(["others", "masked"], TINY | SHORT) | shrunk(["grown"], SHORT | {"resources.cpus": 1})
    overrides |= {"device": "cpu", "pixels.size": 64, "resplit": None}
    overrides |= {
        "steps.rehearsed": {"use": "grow_tagger", "model": "others", "images": "pixels", "rehearsal": 2},
        **shrunk(["rehearsed"], SHORT),
        "steps.rehearsed_scores": {"use": "tag", "model": "rehearsed", "images": "pixels", "compile": False},
        "steps.kept": {"use": "threshold", "scores": "rehearsed_scores"},
    }
    outcome = raycap.run(BUNDLED / "aueb-ultrasound.yaml", data=phantoms, out=tmp_path, overrides=overrides)
    first, second = facts_of(tmp_path, "others"), facts_of(tmp_path, "grown")
    assert set(second["vocabulary"]) - set(first["vocabulary"]) == {"C0041618"}
    assert first["images"] + second["images"] == 101
    assert facts_of(tmp_path, "rehearsed")["images"] == min(101, 3 * second["images"])
    called = {
        name: sum("C0041618" in cuis for cuis in predicted(tmp_path, name).values())
        for name in ("two_phase", "kept")
    }
    assert called["kept"] < 12 < called["two_phase"]
    scores = outcome["metrics"]["steps"]["alternating"]["test"]
    assert scores["f1"] > scores["f1_shuffled"] + 0.1


def test_ds4dh_with_pretrained_vectors(direct, phantoms, tiny, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny["t5"].name)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.BertModel(hf.BertConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    overrides = {
        "device": "cpu",
        "pixels": {"use": "decode", "size": 64, "shape": "shrink"},
        "steps.vectors": {"use": "concept_vectors", "model": str(tmp_path / "bert")},
        "tagger.vectors": "vectors",
        "tagger.train": {"epochs": 30, "batch_size": 16, "patience": None, "zero_stage": 3},
        "tagger.resources.cpus": 1,
    }
    outcome = raycap.run(
        BUNDLED / "ds4dh-concepts.yaml", data=phantoms, out=tmp_path / "run", overrides=overrides
    )
    scores, sets = outcome["metrics"]["test"], predicted(tmp_path / "run", "concepts").values()
    assert scores["f1"] > scores["f1_shuffled"] + 0.1
    assert scores["distinct_concepts"] == len(set().union(*sets))
    assert scores["concepts_per_image"] == pytest.approx(sum(map(len, sets)) / 24)


def test_knn_and_a_probe_on_a_frozen_encoder_also_predict_new_images(direct, phantoms, tmp_path):
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path / "encoder", safe_serialization=True)
    steps = {
        "pixels": {"use": "decode", "size": 64},
        "vectors": {
            "use": "embed",
            "images": "pixels",
            "model": str(tmp_path / "encoder"),
            "pooling": "mean",
        },
        "near": {"use": "knn", "embeddings": "vectors", "neighbours": 5},
        "probe": {
            "use": "train_probe",
            "embeddings": "vectors",
            "train": {"batch_size": 16, "learning_rate": 0.02},
        },
        "linear": {"use": "tag", "model": "probe", "images": "vectors"},
        "by_knn": {"use": "threshold", "scores": "near"},
        "by_probe": {"use": "threshold", "scores": "linear", "search": "shrunk"},
        "mean": {"use": "blend", "of": ["near", "linear"]},
        "concepts": {"use": "expected_f1", "scores": "mean"},
    }
    outcome = raycap.run({"device": "cpu", "steps": steps}, data=phantoms, out=tmp_path / "run")
    for scores in outcome["metrics"]["steps"].values():
        assert scores["test"]["f1"] > scores["test"]["f1_shuffled"] + 0.15
    raycap.predict(tmp_path / "run", phantoms / "test", out=tmp_path / "new", device="cpu")
    assert len({(tmp_path / run / "concepts/submission.csv").read_text() for run in ("run", "new")}) == 1
