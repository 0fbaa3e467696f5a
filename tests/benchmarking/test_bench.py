import json
import time
from dataclasses import replace

import pytest
import yaml
from PIL import Image

import raycap
from raycap import stopwatch
from raycap.benchmarking.figures import concluded, is_worthwhile, measured
from raycap.benchmarking.trials import Trials, placements_of
from raycap.cli.bench import show_bench
from raycap.errors import InputError, RaycapError
from raycap.models.cpu import has_int8
from raycap.pipeline.batch_sizes import BatchSizer
from raycap.stopwatch import Lap, Stopwatch, phase
from tests.cli.test_commands import invoke
from tests.main_job import main_job

DECODE = {"steps": {"pixels": {"use": "decode", "size": 32}}}


def laps(worker, period, count=4, start=0, **seconds):
    """The first lap is slow, as one that warms up is."""
    first = Lap(worker, 10, {"compute": 50}, start, 1, 0)
    return [first, *(Lap(worker, 10, seconds, start + period * n, 2**20 * n, 0, 8) for n in range(1, count))]


def test_a_stopwatch_counts_each_moment_toward_the_innermost_phase(monkeypatch):
    clock, watch = [0], Stopwatch()
    monkeypatch.setattr(stopwatch, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    with watch.running():
        clock[0] += 1
        with phase("read"):
            clock[0] += 2
            with phase("write"):
                clock[0] += 4
            clock[0] += 8
        assert watch.lap(3).seconds == {"compute": 1, "read": 10, "write": 4}
        clock[0] += 16
    with phase("read"):
        clock[0] += 32
    assert watch.lap(3).seconds == {"compute": 16}


def test_rates_leave_out_warming_up_and_need_no_common_clock():
    spent = {"read": 0.2, "compute": 1.4, "write": 0.1}
    found = measured(laps("a", 2, **spent) + laps("b", 2, start=time.time(), **spent), 2, 20)
    assert (found["images_per_second"], found["with_start_up"], found["start_up_seconds"]) == (10, 4, 12)
    assert found["shares"] == pytest.approx(
        {"read": 0.1, "decode": 0, "compute": 0.7, "write": 0.05, "wait": 0.15}
    )
    assert (found["peak_memory"], found["batch_size"]) == (3 * 2**20, 8)


def test_reading_that_runs_ahead_counts_only_where_it_holds_the_worker_up():
    assert measured(laps("a", 2, read=3, compute=1.5), 1, 20)["shares"]["read"] == pytest.approx(0.25)


def test_tasks_that_move_between_processes_are_not_taken_to_wait():
    found = measured([lap for name in "abcd" for lap in laps(name, 4, decode=2)], 2, 20)
    assert (found["images_per_second"], found["shares"]["decode"]) == (10, 1)


@pytest.mark.parametrize(
    ("images", "workers", "bottleneck", "seconds"), [(10, 1, "start-up", 21), (9000, 4, "compute", 640)]
)
def test_the_best_setting_is_the_one_that_finishes_the_corpus_first(images, workers, bottleneck, seconds):
    common = {"batch_size": 8, "precision": "fp32", "shares": {"read": 0.1, "compute": 0.9}}
    trials = [
        common | {"workers": 1, "images_per_second": 10, "start_up_seconds": 9.5},
        common | {"workers": 4, "images_per_second": 30, "start_up_seconds": 20},
        common | {"workers": 8, "error": "out of memory"},
    ]
    found = concluded(trials, images, copies=2)
    assert (found["best"]["workers"], found["bottleneck"], found["projected_seconds"]) == (
        workers,
        bottleneck,
        seconds,
    )
    assert [trial.get("scaling_efficiency") for trial in trials] == [None, 0.75, None]


def test_every_heavy_step_of_the_main_job_is_timed_and_projected(direct, damaged, tmp_path, monkeypatch):
    sizes, mapped = set(), BatchSizer.attempt

    def small_gpu(batches, *given):
        sizes.add((batches.step, batches.size))
        if (batches.step, batches.size) == ("captions", 4):
            raise RaycapError("too large")
        return mapped(batches, *given)

    monkeypatch.setattr(BatchSizer, "attempt", small_gpu)
    job = main_job()
    job["steps"]["tagger"]["repeat"] = 2
    del job["steps"]["concepts"], job["sweep"]
    changes = {"tagger.train.batch_size": 8, "captioner.train.batch_size": 8}
    options = {"images": 24, "batch_sizes": [2, 4], "precisions": ["fp32"]}
    found = raycap.bench(job, data=damaged, out=tmp_path, overrides=changes, **options)
    steps = found["steps"]
    assert {name: (step["images"], step["copies"]) for name, step in steps.items()} == {
        "pixels": (149, 1),
        "tagger": (6 * 101, 2),
        "scores": (149, 2),
        "vision": (149, 1),
        "captioner": (16 * 101, 1),
        "captions": (48, 1),
    }
    assert {("vision", 2), ("vision", 4)} <= sizes
    assert [(each["batch_size"], each.get("error")) for each in steps["captions"]["trials"]] == [
        (2, None),
        (4, "too large"),
    ]
    assert {name: step["trials"][0]["images"] for name, step in steps.items()} == dict.fromkeys(steps, 24)
    assert (
        steps["pixels"]["trials"][0]["shares"]["decode"]
        > 0
        == steps["vision"]["trials"][0]["shares"]["decode"]
    )
    assert found["projected_seconds"] == sum(step["projected_seconds"] for step in steps.values())
    assert json.loads((tmp_path / "bench.json").read_text()).items() >= {"format": 1, "steps": steps}.items()
    assert Image.open(found["plot"]).format == "PNG"
    assert not (tmp_path / "trial").exists()


@pytest.mark.skipif(not has_int8(), reason="this CPU has no AVX2")
@pytest.mark.parametrize(("gain", "advised"), [(1.1, "fp32"), (1.5, "int8")])
def test_int8_is_tried_unasked_and_advised_where_it_repays_its_changes(
    direct, phantoms, tiny, tmp_path, monkeypatch, capsys, gain, advised
):
    timed = Trials.time

    def at_a_set_speed(trials, placement, changes):
        found = timed(trials, placement, changes)
        rate = gain if found["precision"] == "int8" else 1
        return found | {"images_per_second": rate, "start_up_seconds": 0}

    monkeypatch.setattr(Trials, "time", at_a_set_speed)
    monkeypatch.setattr("raycap.benchmarking.trials.has_bf16", lambda: False)
    steps = DECODE["steps"] | {
        "base": {"use": "instructblip", "model": tiny["t5"].name},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
        "captions": {"use": "caption", "model": "base", "features": "vision", "max_tokens": 3},
    }
    options = {"images": 12, "steps": ["vision", "captions"], "batch_sizes": [4], "workers": [1]}
    found = raycap.bench({"device": "cpu", "steps": steps}, data=phantoms, out=tmp_path, **options)
    vision, captions = (found["steps"][name] for name in ("vision", "captions"))
    assert vision["best"]["precision"] == captions["best"]["precision"] == advised
    assert 0 < vision["trials"][-1]["moved"] < 0.5
    assert "changed" in captions["trials"][-1] and "changed" not in captions["trials"][0]
    show_bench(found)
    said = capsys.readouterr().out
    assert f"their ROUGE-1 by {captions['trials'][-1]['rouge1']:+.3f}" in said
    assert ("It is not advised" in said) == (advised == "fp32")


def test_a_projection_times_a_gpus_share_of_the_batch_and_adds_its_traffic(
    direct, phantoms, tmp_path, monkeypatch, capsys
):
    def on_a_gpu(node, *given):
        return [replace(each, gpus=int(node.name != "pixels")) for each in placements_of(node, *given)]

    def at_a_set_speed(trials, placement, changes):
        """A step takes a second, and a tenth more for each image."""
        size = getattr(getattr(trials.node.step, "train", None), "batch_size", 10)
        found = {"images_per_second": size / (1 + size / 10), "start_up_seconds": 5}
        return measured(laps("a", 1, compute=1), 1, 9) | trials._settings(placement, changes) | found

    monkeypatch.setattr("raycap.benchmarking.bench.placements_of", on_a_gpu)
    monkeypatch.setattr(Trials, "time", at_a_set_speed)
    tagger = {"use": "train_tagger", "images": "pixels", "backbone": "test_resnet", "pretrained": False}
    steps = DECODE["steps"] | {"tagger": tagger | {"train": {"epochs": 10, "batch_size": 32}}}
    steps["scores"] = {"use": "tag", "model": "tagger", "images": "pixels", "compile": False}
    found = raycap.bench({"steps": steps}, data=phantoms, out=tmp_path, images=12, project=[8, 64])
    size = next(tmp_path.rglob("weights.safetensors")).stat().st_size / 2
    for each, workers, share, speed in zip(found["projections"], (8, 32), (4, 1), (100e9, 10e9), strict=True):
        step = 1 + share / 10 + 2 * size * (workers - 1) / workers / speed
        assert each["steps"] == {
            "pixels": {"workers": 1, "seconds": found["steps"]["pixels"]["projected_seconds"]},
            "tagger": {"workers": workers, "seconds": pytest.approx(5 + 1010 / 32 * step, rel=1e-9)},
            "scores": {
                "workers": each["gpus"],
                "seconds": pytest.approx(5 + found["steps"]["scores"]["images"] / 5 / each["gpus"]),
            },
        }
        seconds = sum(own["seconds"] for own in each["steps"].values())
        assert each["gpu_hours"] == pytest.approx(each["gpus"] * seconds / 3600)
    show_bench(found)
    assert "A projection" in capsys.readouterr().out


def test_a_fast_precision_that_spoils_the_numbers_is_not_advised():
    assert not is_worthwhile({"images_per_second": 9, "moved": 0.8}, {"images_per_second": 1})


def test_the_command_times_several_workers_on_ray(cluster, phantoms, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(DECODE | {"device": "cpu"}))
    options = ("--data", phantoms, "--out", tmp_path, "--images", 30, "--workers", "1, 2,64")
    shown = invoke("bench", tmp_path / "job.yaml", *options)
    trials = json.loads((tmp_path / "bench.json").read_text())["steps"]["pixels"]["trials"]
    assert [(each["workers"], each["images"]) for each in trials] == [(1, 30), (2, 60)]
    assert "needs 64 x 1 CPU" in shown.stderr
    assert "--set pixels.resources.workers=" in shown.stdout


def test_an_endpoint_is_not_called_unless_its_step_is_named(direct, phantoms, tmp_path):
    asking = {
        "use": "describe",
        "images": "pixels",
        "endpoint": {"model": "any", "url": "http://127.0.0.1:9/v1"},
    }
    job = {"steps": DECODE["steps"] | {"asked": asking}}
    assert list(raycap.bench(job, data=phantoms, out=tmp_path, images=6)["steps"]) == ["pixels"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": ["pixel"]}, "Did you mean 'pixels'"),
        ({"images": 0}, "--images takes numbers from 1"),
        ({"precisions": ["fp16"]}, "there is no 'fp16'"),
        ({"project": [8]}, "none of these steps runs on one"),
        ({"workers": [9]}, "Give fewer --workers"),
    ],
)
def test_bad_options_are_named(direct, phantoms, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        raycap.bench(DECODE, data=phantoms, out=tmp_path, **options)
