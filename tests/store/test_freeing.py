"""`raycap store --free` loses no model and no running job's work, and leaves nothing of a removed image."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest

import raycap
from raycap.store.folder import Folder
from raycap.store.results import Result
from tests.chat.server import serving
from tests.cli.test_commands import as_json, invoke
from tests.store import machine
from tests.store.conftest import answers, run
from tests.store.machine import Machine

pytestmark = pytest.mark.usefixtures("in_process")

RETRAINED = {"scores.gain": 3}


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def models(store):
    return sorted(file.parent.name for file in store.glob("*/weights.safetensors"))


@pytest.fixture
def store(job, unbroken, tmp_path):
    """Of the run `a`."""
    store = shutil.copytree(unbroken / "steps", tmp_path / "store", ignore=shutil.ignore_patterns("runs"))
    run(job, tmp_path / "a", store=store)
    return store


def predicts_as_before(folder, job, unbroken):
    raycap.predict(folder, f"{job['data']}/test", out=folder.parent / "new", progress=False)
    return (folder.parent / "new/concepts/submission.csv").read_bytes() == answers(unbroken)[0][0]


def test_a_moved_run_that_is_named_loses_nothing_then_or_later(job, store, tmp_path):
    best = (tmp_path / "a").rename(tmp_path / "best")
    assert raycap.manage_store(best, free=True)["freed_bytes"] == 0
    assert raycap.manage_store(store, free=True)["runs"] == [{"run": str(best), "state": "finished"}]
    assert run(job, best, store=store)["computed"] == []


@pytest.mark.parametrize("unfinished", [False, True])
@pytest.mark.parametrize("way", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("is_reused", [False, True])
def test_a_run_that_the_store_cannot_find_keeps_its_models(
    job, unbroken, store, tmp_path, way, is_reused, unfinished
):
    way(tmp_path / "a", tmp_path / "best")
    if is_reused:
        run(job, tmp_path / "a", store=store, overrides=RETRAINED)
    else:
        shutil.rmtree(tmp_path / "a", ignore_errors=True)
    for _ in range(2):
        raycap.manage_store(store, free=True, unfinished=unfinished)
    assert predicts_as_before(tmp_path / "best", job, unbroken)


def test_a_moved_run_keeps_the_pool_that_it_looks_up(tmp_path):
    (user := Machine(tmp_path, seed=3)).complete()
    user.move_run()
    assert raycap.manage_store(user.store, free=True)["freed_bytes"]
    user.use()


@pytest.mark.parametrize("how", ["--models", "its name", "its run"])
def test_a_model_goes_when_the_user_names_it(job, store, tmp_path, how):
    (first,) = models(store)
    assert "uses" in as_json("store", store, "--free", "--forget", first, status=2)["error"]
    run(job, tmp_path / "b", store=store, overrides=RETRAINED)
    if how == "its run":
        shutil.rmtree(tmp_path / "a")
    else:
        run(job, tmp_path / "a", store=store, overrides=RETRAINED)
    assert ("--forget" if how == "its run" else "--models") in invoke("store", store, "--free").stdout
    others = [name for name in models(store) if name != first]
    assert first in models(store)
    flags = {"its name": ["--forget", first], "its run": ["--forget", tmp_path / "a"]}.get(how, [how])
    as_json("store", store, "--free", *flags)
    assert models(store) == others != []


@pytest.mark.parametrize("records", [2, 6, 7, 10])
def test_freeing_takes_nothing_from_a_job_that_adds_images(knn_runs, tmp_path, records):
    user = Machine(tmp_path, model=knn_runs[1])
    user.complete("ab")
    user.complete_beside_free("abc", "result.json", records)
    assert len(machine.computed) == machine.SIZES["c"]


def test_nor_from_one_that_was_interrupted_while_it_did(knn_runs, tmp_path):
    user = Machine(tmp_path, model=knn_runs[0])
    user.complete("ab")
    user.interrupt("abc", "result.json", 7)
    user.free()
    user.complete()
    assert not machine.computed


@pytest.mark.parametrize("few", [4096, 2])
@pytest.mark.parametrize("trains", [False, True])
def test_nothing_is_left_of_a_removed_or_changed_image(knn_runs, tmp_path, trains, few):
    user = Machine(tmp_path, model=None if trains else knn_runs[1], few=few)
    user.complete()
    added = [user.add(user.folders[0]) for _ in range(4)]
    user.interrupt(None, "result.json", 1)
    for key in added:
        user.remove(key)
    user.remove()
    user.change()
    user.complete()
    user.free()
    user.verify()
    user.complete()
    assert not machine.computed
    user.add()
    user.complete()
    assert len(machine.computed) == 1


@pytest.mark.parametrize("kind", ["a prediction", "a run", "a run on a shared store"])
def test_nor_of_its_predictions_that_were_set_aside(knn_runs, tmp_path, kind):
    user = Machine(tmp_path, 3 * ("shared" in kind), knn_runs[0] if kind == "a prediction" else None)
    user.complete()
    key = user.add(user.folders[-1])
    for change, files in ((lambda: None, 5), (lambda: user.remove(key), 0)):
        change()
        user.complete()
        raycap.manage_store(user.out, free=True)
        assert len(list(user.out.glob("previous/**/*.*"))) - (kind == "a prediction") == files
    assert not [file for file in user.out.rglob("*.*") if key.encode() in machine.opened(file)]


def test_an_endpoints_replies_go_once_an_image_has(tmp_path):
    user = Machine(tmp_path)
    user.complete()
    with serving() as server:
        server.answer = lambda call: f"Finding number {len(server.calls)}."
        endpoint = {"url": server.url, "model": "any", "concurrency": 1}
        user.overrides = {"steps.captions": {"use": "describe", "images": "pixels", "endpoint": endpoint}}

        def findings():
            user.command(user.out)
            raycap.manage_store(user.out, free=True)
            return len(list(user.results.glob("replies/*/*")))

        assert findings() == machine.SIZES["test"]
        key = user.add("test")
        assert findings() == machine.SIZES["test"] + 1
        user.remove(key)
        assert (findings(), len(server.calls)) == (0, machine.SIZES["test"] + 1)


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
def test_after_50_increments_a_freed_store_is_about_as_large_as_a_fresh_one(knn_runs, tmp_path, trains):
    (user := Machine(tmp_path, model=None if trains else knn_runs[1])).complete()
    for turn in range(50):
        user.change() if turn % 2 else user.add()
        user.command(user.out)
    raycap.manage_store(user.out, free=True)
    user.command(tmp_path / "fresh")
    assert size(user.results) < 1.2 * size(tmp_path / "fresh/steps")


def test_an_interrupted_join_whose_lenders_were_freed_is_not_damaged(knn_runs, tmp_path):
    (user := Machine(tmp_path, model=knn_runs[1])).complete("a")
    user.complete("ab")
    commit = Result.commit

    def until_a_join(result, identity, facts, seconds):
        return machine.kill() if "lenders" in facts else commit(result, identity, facts, seconds)

    with mock.patch.object(Result, "commit", until_a_join):
        user.interrupt("abc", number=-1)
    user.free()
    user.verify()
    user.complete()


def test_borrowed_rows_are_not_copied_onto_a_full_disk(knn_runs, tmp_path, monkeypatch):
    (user := Machine(tmp_path, model=knn_runs[1])).complete()
    user.remove()
    user.complete()
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=0))
        (failure, *_) = as_json("store", user.out, "--free", status=1)["failures"]
    assert "no room" in failure
    user.verify()
    user.free()


@pytest.mark.parametrize(
    ("kind", "file", "is_kept"),
    [
        ("my_forest", "trees.bin", True),
        ("dmmcs_statistics", "statistics.safetensors", True),
        ("knn", "labels.json", False),
    ],
)
def test_a_fit_stays_unless_it_holds_training_images(store, kind, file, is_kept):
    fit = Result(f"{store}/{kind}-fit-{'0' * 20}")
    Folder.write(fit, file, b"learnt")
    fit.commit({}, {}, 0)
    raycap.manage_store(store, free=True)
    assert (store / fit.name / file).exists() == is_kept
    raycap.manage_store(store, free=True, models=True)
    assert not (store / fit.name).exists()
