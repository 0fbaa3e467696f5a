"""Runs that share a store, and `raycap store`."""

import json
import shutil

import pytest
import yaml

import raycap
from raycap.errors import InputError, RaycapError
from raycap.store.folder import Folder
from tests.cli.test_commands import as_json, invoke
from tests.store import kinds
from tests.store.conftest import answers, run, stamps

pytestmark = pytest.mark.usefixtures("direct")

STRICT = {"concepts.value": 0.52}


def freed(*arguments):
    return sorted(row["kind"] for row in as_json("store", *arguments)["results"] if row["freed"])


def interrupt(job, out, **options):
    """Stops in the second test shard of `scores`."""

    def stop(kind, ids):
        if kind == "bands" and "phantom_test_8" in ids:
            raise RaycapError("stopped")

    kinds.hooks.append(stop)
    with pytest.raises(RaycapError, match="stopped"):
        run(job, out, **options)
    kinds.hooks.remove(stop)


@pytest.fixture
def store(job, unbroken, tmp_path):
    """A store that the runs `a` and `b` share. They differ in their threshold."""
    store = shutil.copytree(unbroken / "steps", tmp_path / "store", ignore=shutil.ignore_patterns("runs"))
    assert run(job, tmp_path / "a", store=store)["computed"] == []
    assert run(job, tmp_path / "b", store=store, overrides=STRICT)["computed"] == [
        "concepts",
        "concepts:score",
    ]
    return store


def test_the_other_commands_find_a_shared_store(job, unbroken, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    monkeypatch.setattr("raycap.api.run.write_report", lambda *arguments, **options: "")
    assert as_json("run", "job.yaml", "--out", "c", "--store", "store")["computed"] == []
    monkeypatch.chdir(store)
    run_folder = (tmp_path / "c").rename(tmp_path / "moved")
    raycap.predict(run_folder, f"{job['data']}/test", out=tmp_path / "new", progress=False)
    assert (tmp_path / "new/concepts/submission.csv").read_bytes() == answers(unbroken)[0][0]
    assert raycap.compare(run_folder, tmp_path / "b")["metrics"]["f1"]["difference"] != 0
    assert as_json("store", run_folder)["store"] == str(store)


def test_a_run_folder_is_no_store_and_a_step_may_be_named_store(job, copy, tmp_path):
    for out in (copy, tmp_path / "other"):
        with pytest.raises(InputError, match="is a run's folder, not a store"):
            run(job, out, store=copy)
    named = job | {"steps": {"store": {"use": "decode"}}}
    assert run(named, tmp_path / "run", store=copy / "steps", overrides={"store.size": 16})["computed"] == []


def test_a_store_says_who_uses_what_and_frees_what_nobody_does(job, store, tmp_path):
    listed = as_json("store", store)
    assert sorted(user["run"] for user in listed["runs"]) == [str(tmp_path / name) for name in "ab"]
    for row in listed["results"]:
        assert row["bytes"] == sum(file.stat().st_size for file in (store / row["name"]).iterdir())
        assert len(row["runs"]) == 2 or row["kind"].startswith(("threshold", "score"))
    assert freed(store, "--free") == []

    shutil.rmtree(tmp_path / "b")
    theirs = ["score-rows", "score-rows", "threshold-rows", "threshold-rows"]
    before = stamps(store)
    assert "--free would remove 4" in invoke("store", store).stdout
    assert (freed(store, "--free", "--dry-run"), stamps(store)) == (theirs, before)
    assert freed(store, "--free") == theirs
    assert len(list(store.glob("*-*"))) == len(listed["results"]) - 4
    assert freed(store, "--free", "--forget", tmp_path / "b") == []
    assert [user["run"] for user in as_json("store", store)["runs"]] == [str(tmp_path / "a")]
    assert run(job, tmp_path / "a", store=store)["computed"] == []


def test_a_runs_own_store_frees_its_earlier_jobs_even_without_notes(job, copy):
    run(job, copy, overrides=STRICT)
    shutil.rmtree(copy / "steps/runs")
    assert len(freed(copy, "--free")) == 4
    assert run(job, copy, overrides=STRICT)["computed"] == []


def test_what_raycap_did_not_write_is_never_removed(store, tmp_path):
    result = next(store.glob("decode-rows-*"))
    elsewhere = shutil.copytree(result, tmp_path / "elsewhere")
    (store / f"decode-rows-{'0' * 20}").symlink_to(elsewhere)
    theirs = [
        store / "notes.txt",
        store / "my-fit-1/result.json",
        result / "mine.npy",
        store / "runs/mine.json",
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = stamps(elsewhere)
    assert freed(store, "--free", "--unfinished", "--forget", tmp_path / "a", "--forget", tmp_path / "b")
    left = {path for path in stamps(store) if "digests" not in path.parts}
    assert (left, stamps(elsewhere)) == (set(theirs), before)
    assert "is not a store" in as_json("store", tmp_path, "--free", status=2)["error"]
    assert "Add --free" in as_json("store", store, "--unfinished", status=2)["error"]


def test_an_interrupted_runs_work_is_kept_unless_asked(job, store, tmp_path):
    interrupt(job, tmp_path / "c", store=store, overrides={"scores.gain": 3})
    before = stamps(store)
    assert {"run": str(tmp_path / "c"), "state": "interrupted"} in as_json("store", store)["runs"]
    assert (freed(store, "--free"), stamps(store)) == ([], before)
    assert freed(store, "--free", "--unfinished") == ["bands-rows", "bands-rows"]
    assert freed(store, "--free", "--models") == ["bands-fit"]
    assert len(as_json("store", store)["runs"]) == 2


def test_an_interrupted_run_that_left_no_notes_is_kept_too(job, tmp_path):
    interrupt(job, tmp_path)
    shutil.rmtree(tmp_path / "steps/runs")
    assert freed(tmp_path, "--free") == []


def test_a_running_job_loses_nothing_whatever_is_asked(job, unbroken, tmp_path, seen):
    listings = []
    kinds.hooks.append(
        lambda kind, ids: (
            "phantom_test_8" in ids
            and listings.append(raycap.manage_store(tmp_path, free=True, unfinished=True))
        )
    )
    run(job, tmp_path)
    assert [each["freed_bytes"] for each in listings] == [0, 0]
    assert listings[0]["runs"] == [{"run": str(tmp_path), "state": "running"}]
    assert "in progress" in {row["state"] for row in listings[0]["results"]}
    assert (answers(tmp_path), set(seen.values())) == (answers(unbroken), {1})


def test_a_run_on_another_machine_keeps_its_results_until_it_is_forgotten(store, tmp_path):
    (note,) = (path for path in store.glob("runs/*") if json.loads(path.read_text())["run"].endswith("/b"))
    note.write_text(json.dumps(json.loads(note.read_text()) | {"host": "laptop"}))
    shutil.rmtree(tmp_path / "b")
    assert {"run": str(tmp_path / "b"), "state": "out of reach"} in as_json("store", store)["runs"]
    assert freed(store, "--free") == []
    assert len(freed(store, "--free", "--forget", tmp_path / "b")) == 4


def test_a_full_store_can_be_freed(store, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    shutil.rmtree(tmp_path / "b")
    monkeypatch.setattr("os.fsync", full)
    assert len(freed(store, "--free")) == 4
    assert freed(store, "--free") == []


def test_a_finished_sweep_keeps_its_record_and_winner_and_frees_its_losers(job, store, tmp_path):
    job = job | {"sweep": {"space": {"scores.gain": [-1, -2, 2]}, "maximize": "concepts.f1"}}
    first = raycap.sweep(job, out=tmp_path / "c", store=store, progress=False)
    assert freed(store, "--free", "--models").count("bands-fit") == 2
    again = raycap.sweep(job, out=tmp_path / "d", store=store, progress=False)
    assert (first["sweep"]["searched"], again["sweep"]["searched"], again["computed"]) == (3, 0, [])
    assert (
        Folder(tmp_path / "d").read("sweep/results.parquet")
        == (tmp_path / "c/sweep/results.parquet").read_bytes()
    )
