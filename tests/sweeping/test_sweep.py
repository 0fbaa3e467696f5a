"""Sweeps whose trials run the job."""

import pytest
from pyarrow import parquet

import raycap
from raycap.errors import InputError
from raycap.job.spec.files import read_job


def table(run):
    return parquet.read_table(run / "sweep/results.parquet").to_pylist()


def test_a_grid_finds_what_separate_runs_do_and_a_rerun_searches_nothing(copy, small_job):
    space = {"captions.max_tokens": [2, 30], "captions.min_tokens": [0, 3]}
    job = small_job | {"sweep": {"space": space, "maximize": "captions.rouge1"}}
    outcome = raycap.sweep(job, out=copy)
    rows = {(row["captions.max_tokens"], row["captions.min_tokens"]): row for row in table(copy)}
    assert "min_tokens is above max_tokens" in rows[2, 3]["error"]
    assert rows[30, 0]["score"] > rows[2, 0]["score"]
    assert read_job(copy / "sweep/best.yaml")["steps"]["captions"]["max_tokens"] == 30

    winner = raycap.run(copy / "sweep/best.yaml", out=copy)
    assert (winner["computed"], winner["metrics"]) == ([], outcome["metrics"])
    assert winner["metrics"]["valid"]["rouge1"] == table(copy)[0]["score"]
    again = raycap.sweep(job, out=copy)
    assert (again["sweep"]["searched"], again["computed"]) == (1, [])


@pytest.mark.parametrize("bad", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_asha_stops_bad_training_and_frees_its_workers(copy, small_job, bad):
    import ray

    sweep = {
        "space": {"tagger.train.learning_rate": [3e-3, 1e-7, 1e-8, 1e-9][: 1 + bad]},
        "maximize": "concepts.f1",
        "asha": {"grace_epochs": 5, "reduction": 4},
        "at_once": 1,
    }
    overrides = {"concepts.search": "exact", "tagger.train.patience": None, "tagger.train.epochs": 30}
    raycap.sweep(small_job | {"sweep": sweep}, out=copy, overrides=overrides)
    assert [row["status"] for row in table(copy)] == ["done", *["stopped"] * bad]
    assert len(list(copy.glob("steps/train_tagger-fit-*/checkpoint.safetensors"))) == bad
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_optuna_goes_on_from_its_finished_trials(copy, small_job):
    sweep = {
        "space": {"concepts.value": {"uniform": [0.01, 0.99]}},
        "maximize": "concepts.f1_masked",
        "trials": 3,
    }
    outcome = raycap.sweep(small_job | {"sweep": sweep}, out=copy)["sweep"]
    assert (outcome["search"], outcome["in_memory"]) == ("optuna", False)
    rows = table(copy)
    assert raycap.sweep(small_job | {"sweep": sweep | {"trials": 4}}, out=copy)["sweep"]["searched"] == 1
    assert all(row in table(copy) for row in rows)
    assert len({row["concepts.value"] for row in table(copy)}) == 4


@pytest.mark.parametrize(
    ("space", "maximize", "message"),
    [
        ({"captions.beems": [1]}, "captions.rouge1", "Did you mean 'beams'"),
        ({"captions.beams": {"uniform": [1, 5]}}, "captions.rouge1", "captions.beams cannot be 2.2"),
        ({"captions.beams": [1]}, "captions.rouge", "Did you mean 'rouge1'"),
        ({"captions.beams": [1]}, "captioner.rouge1", "Did you mean 'captions'"),
        ({"captions.beams": [1]}, "concepts.f1", "no effect on concepts.f1"),
        ({"data": ["a"]}, "concepts.f1", "must share"),
        ({"captions.seed": {"integer": [0, 10**9]}}, "captions.rouge1", "over 1,000,000"),
    ],
)
def test_a_faulty_sweep_is_refused_before_any_trial(small_job, tmp_path, space, maximize, message):
    with pytest.raises(InputError, match=message):
        raycap.sweep(small_job | {"sweep": {"space": space, "maximize": maximize}}, out=tmp_path)
