"""The main job, on Ray."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from safetensors.torch import load_file

import raycap
from raycap.corpus.tables.labels import read_captions
from raycap.errors import InputError
from tests.cli.test_commands import as_json
from tests.corpus.test_submissions import checked_rows

TEST_IDS = [f"phantom_test_{number}" for number in range(24)]


def stored(run, step, part):
    record = json.loads((run / "run.json").read_text())["steps"][step]
    return run / "steps" / (record["fit"] if part == "fit" else record["rows"][part])


def submitted(run):
    return {task: (run / task / "submission.csv").read_bytes() for task in ("concepts", "captions")}


def test_every_image_has_a_row_in_the_ground_truths_order(finished):
    out, _ = finished
    concepts = checked_rows(submitted(out)["concepts"], "ID,CUIs", TEST_IDS)
    captions = checked_rows(submitted(out)["captions"], "ID,Caption", reversed(TEST_IDS))
    assert (concepts["phantom_test_5"], captions["phantom_test_5"]) == ("", "Radiology image.")
    rejects = (out / "rejects.csv").read_text().splitlines()
    assert rejects[:3] == ["ID,reason", "phantom_train_7,empty file", "phantom_valid_2,no image file"]
    assert [line[:28] for line in rejects[3:]] == ["phantom_test_5,damaged image"]


def test_the_models_look_at_the_images(finished):
    scores = finished[1]["metrics"]["test"]
    assert scores["f1"] > scores["f1_shuffled"] + 0.25
    assert scores["rouge1"] > scores["rouge1_shuffled"] + 0.05


def test_metrics_are_what_score_gives_for_the_submissions(finished, damaged):
    out, _ = finished
    concepts = ("--gold", damaged / "test_concepts.csv", "--manual", damaged / "test_concepts_manual.csv")
    scores = as_json("score", *concepts, "--pred", out / "concepts/submission.csv")
    scores |= as_json(
        "score", "--gold", damaged / "test_captions.csv", "--pred", out / "captions/submission.csv"
    )
    metrics = json.loads((out / "metrics.json").read_text())
    assert (metrics["format"], set(scores)) == (1, {"f1", "f1_secondary", "rouge1"})
    assert scores.items() <= metrics["test"].items()


def test_stored_results_hold_no_pickle_and_no_checkpoint(finished):
    files = [
        path for path in (finished[0] / "steps").rglob("*") if path.is_file() and path.parent.name != "curves"
    ]
    assert {path.suffix for path in files if path.stat().st_size} == {
        ".json",
        ".onnx",
        ".parquet",
        ".safetensors",
    }
    assert {path.name for path in files if not path.stat().st_size} == {"precision.fp32"}
    assert "checkpoint.safetensors" not in {path.name for path in files}


def test_a_second_run_computes_nothing_and_imports_neither_ray_nor_torch(copy, small_job, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(small_job))
    code = (
        "import sys, raycap\n"
        "print(raycap.run(sys.argv[1], out=sys.argv[2])['computed'], {'ray', 'torch'} & sys.modules.keys())"
    )
    again = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "job.yaml", copy], capture_output=True, text=True
    )
    assert again.stdout == "[] set()\n"


def test_other_beams_rerun_only_decoding_and_scoring(direct, copy, small_job):
    options = {"out": copy, "overrides": {"captions.beams": 2}}
    plan = raycap.run(small_job, **options, dry_run=True)
    assert [step["name"] for step in plan["steps"] if not step["stored"]] == ["captions", "captions:score"]
    assert raycap.run(small_job, **options)["computed"] == ["captions", "captions:score"]


def test_only_missing_shards_are_redone_whatever_the_batch_and_actors(finished, copy, small_job):
    result = stored(copy, "captions", "test")
    kept = (result / "000000.parquet").stat().st_mtime_ns
    for name in ("result.json", "000001.parquet"):
        (result / name).unlink()
    overrides = {"captions.batch_size": 1, "captions.resources.workers": 2}
    assert raycap.run(small_job, out=copy, overrides=overrides)["computed"] == ["captions"]
    assert (result / "000000.parquet").stat().st_mtime_ns == kept
    assert submitted(copy) == submitted(finished[0])


def test_recomputed_tokens_leave_the_result_unchanged(direct, finished, copy, small_job):
    raycap.run(small_job, out=copy, overrides={"vision.store": False})
    assert [path.name for path in stored(copy, "vision", "train").iterdir()] == ["result.json"]
    ours, unbroken = (
        json.loads((stored(run, "captioner", "fit") / "history.json").read_text())
        for run in (copy, finished[0])
    )
    assert ours["valid_losses"] == pytest.approx(unbroken["valid_losses"], rel=1e-2)
    assert ours["losses"][:20] == pytest.approx(unbroken["losses"][:20], rel=1e-3)
    assert len(ours["losses"]) == len(unbroken["losses"])


def test_predict_gives_the_runs_own_answers_without_its_corpus(copy, damaged, tmp_path):
    record = json.loads((copy / "run.json").read_text())
    record["job"]["data"] = str(tmp_path / "gone")
    (copy / "run.json").write_text(json.dumps(record))
    outcome = raycap.predict(copy, damaged / "test", out=tmp_path / "new", device="cpu")
    assert (outcome["images"], outcome["rejects"]) == (24, 1)
    assert submitted(tmp_path / "new")["concepts"] == submitted(copy)["concepts"]
    assert read_captions(tmp_path / "new/captions/submission.csv") == read_captions(
        copy / "captions/submission.csv"
    )
    with pytest.raises(InputError, match="would be overwritten"):
        raycap.predict(copy, damaged / "test", out=copy)


def test_a_test_split_needs_no_labels(finished, copy, small_job, damaged, tmp_path):
    shutil.copytree(damaged, tmp_path / "data", ignore=shutil.ignore_patterns("test_*.csv"))
    (tmp_path / "data/test/phantom_test_5.png").touch()
    outcome = raycap.run(small_job, data=tmp_path / "data", out=copy)
    assert (outcome["computed"], "test" in outcome["metrics"]) == ([], False)
    assert submitted(copy)["concepts"] == submitted(finished[0])["concepts"]


def test_too_many_rejects_fail_the_job_and_are_listed(copy, small_job):
    (copy / "rejects.csv").unlink()
    with pytest.raises(InputError, match="1 of the 101 images in 'train' cannot be read"):
        raycap.run(small_job, out=copy, overrides={"max_rejects": 0})
    assert len((copy / "rejects.csv").read_text().splitlines()) == 4


def test_a_job_that_cannot_fit_is_refused_before_any_step(cluster, small_job, tmp_path):
    options = {"out": tmp_path / "run", "overrides": {"captioner.resources.workers": 64}}
    plan = raycap.run(small_job, **options, dry_run=True)
    assert ([step["name"] for step in plan["steps"] if not step["fits"]], plan["runnable"]) == (
        ["captioner"],
        False,
    )
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match="captioner: needs 64 x 1 CPU, and the cluster has 2 CPUs"):
        raycap.run(small_job, **options)
    assert not list(tmp_path.glob("run/steps/decode*"))


def test_a_vicuna_style_model_from_a_folder_trains_with_lora(direct, copy, small_job, tiny):
    overrides = {
        "base": {"use": "instructblip", "model": tiny["llama"].name},
        "captioner.recipe": "lora",
        "captioner.train.learning_rate": 1e-2,
    }
    outcome = raycap.run(small_job, out=copy, overrides=overrides)
    assert outcome["metrics"]["test"]["rouge1"] > 0.3
    weights = load_file(stored(copy, "captioner", "fit") / "weights.safetensors")
    assert all("lora_" in name for name in weights if name.startswith("language_model."))
