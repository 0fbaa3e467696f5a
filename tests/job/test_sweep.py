"""Sweeps whose trials run the job."""

import pytest
from pyarrow import parquet

import raycap
from raycap.errors import InputError
from raycap.job.files import read_job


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


def test_optuna_with_asha_stops_bad_training_frees_its_workers_and_resumes(copy, small_job):
    import ray

    sweep = {
        "space": {"tagger.train.learning_rate": {"log_uniform": [1e-6, 1e-2]}},
        "maximize": "concepts.f1",
        "trials": 3,
        "seed": 1,
        "asha": {"grace_epochs": 1, "reduction": 4},
        "at_once": 1,
    }
    overrides = {"concepts.search": "exact", "tagger.train.patience": None, "sweep": sweep}
    outcome = raycap.sweep(small_job, out=copy, overrides=overrides)
    rows = table(copy)
    assert outcome["sweep"]["search"] == "optuna"
    assert {row["status"] for row in rows} == {"done", "stopped"}
    assert rows[0]["tagger.train.learning_rate"] == max(row["tagger.train.learning_rate"] for row in rows)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}

    more = raycap.sweep(small_job, out=copy, overrides=overrides | {"sweep.trials": 4})
    assert more["sweep"]["searched"] == 1
    assert all(row in table(copy) for row in rows)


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
