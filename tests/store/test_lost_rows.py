"""Rows in = rows out + rejects, however a result was put together."""

import json
import os
from contextlib import suppress

import pytest

import raycap
from raycap.errors import InputError, RaycapError
from raycap.store.results import Result
from raycap.store.shards import Shard
from tests.store import machine
from tests.store.machine import Machine

pytestmark = pytest.mark.usefixtures("in_process")


def damaged(store):
    return sorted(row["kind"] for row in raycap.manage_store(store, verify=True)["results"] if row["damaged"])


def result_of(user, step, split):
    return Result(
        user.results / json.loads((user.out / "run.json").read_text())["steps"][step]["rows"][split]
    )


def drop_a_row(result, is_text):
    shard = Shard(result, 1, is_text)
    shard.write(shard.read().take(shard.read().ids[1:]))


def as_an_earlier_join_left_it(result):
    record = result.record()
    facts = record["facts"] | {"corrections": [], "timed": record["facts"]["timed"] | {"resumed": True}}
    result.commit(record["identity"], facts, 0)


@pytest.mark.parametrize("records", [7, 8, 10])
def test_a_part_is_not_taken_for_another_part_of_the_same_splits(knn_runs, tmp_path, records):
    user = Machine(tmp_path, model=knn_runs[0], few=2)
    user.complete("a")
    user.interrupt("abc", "-rows-", 1)
    user.complete("ab")
    user.interrupt("abc", "result.json", records)
    user.complete("abc")
    assert not machine.computed


@pytest.mark.parametrize("verifies", [False, True])
@pytest.mark.parametrize(
    ("step", "split", "built_on_it"),
    [("vectors", "train", {"scores", "concepts"}), ("concepts", "test", set())],
)
def test_a_stored_result_that_lacks_a_row_is_computed_again_with_what_is_built_on_it(
    tmp_path, step, split, built_on_it, verifies
):
    (user := Machine(tmp_path)).complete()
    drop_a_row(result := result_of(user, step, split), step == "concepts")
    as_an_earlier_join_left_it(result)
    if verifies:
        assert damaged(user.out) == [result.name.rpartition("-")[0]]
    assert set(user.command(user.out)["computed"]) == {step, *built_on_it}
    user.complete()
    assert damaged(user.out) == []


@pytest.mark.parametrize("step", ["vectors", "scores", "concepts"])
def test_an_unfinished_results_short_shard_is_not_taken_over(tmp_path, step):
    (user := Machine(tmp_path)).complete()
    drop_a_row(result := result_of(user, step, "test"), step == "concepts")
    result.unlink("result.json")
    user.complete()
    assert raycap.read_rows(user.out, step).num_rows == machine.SIZES["test"]


def test_a_worker_that_drops_a_row_finishes_no_result(tmp_path, monkeypatch):
    def all_but_one(inputs):
        return [rows.take(inputs[0].ids[1:]) for rows in inputs]

    monkeypatch.setattr("raycap.pipeline.batching.joined", all_but_one)
    with pytest.raises(RaycapError, match="gave no row for"):
        Machine(tmp_path).complete()
    assert not list(tmp_path.glob("out/steps/first_row-*/result.json"))


@pytest.mark.parametrize("how", ["folder", "file", "cut", "flip"])
def test_a_result_never_borrows_from_itself(tmp_path, how):
    (user := Machine(tmp_path)).complete()
    first = result_of(user, "vectors", "train").name
    key = user.add("train")
    user.complete()
    user.remove(key)
    user.complete()
    user.damage(f"{first}/000001.safetensors", how)
    if how == "flip":
        user.verify()
    user.complete()
    user.is_flipped = False
    user.use()
    assert first not in Result(user.results / first).lenders


@pytest.mark.parametrize("verifies", [False, True])
def test_a_stored_result_that_borrows_from_itself_is_mended(tmp_path, verifies):
    (user := Machine(tmp_path)).complete()
    record = (result := result_of(user, "vectors", "train")).record()
    for shard in (Shard(result, number, False) for number in range(3)):
        shard.borrow(shard.holders())
    result.commit(record["identity"], record["facts"] | {"lenders": [result.name]}, 0)
    if verifies:
        assert damaged(user.out) == ["first_row-rows"]
    user.complete()
    user.use()
    assert (damaged(user.out), result.lenders) == ([], [])


def test_a_job_mends_a_result_whose_lender_is_gone(tmp_path):
    (user := Machine(tmp_path)).complete()
    first = result_of(user, "vectors", "train").name
    user.add("train")
    user.complete()
    user.damage(f"{first}/*", "folder")
    user.complete()
    user.use()


@pytest.mark.parametrize("pattern", ["knn-fit-*/labels.json", "first_row-*/000002.safetensors"])
def test_damage_that_only_the_new_images_meet_is_mended_too(tmp_path, pattern):
    (user := Machine(tmp_path)).complete()
    user.damage(pattern, "flip")
    user.add("test")
    user.complete()


@pytest.fixture
def mostly_unreadable(tmp_path):
    """A run that bears the usual share of rejects, and a folder with 3 images and 9 other files."""
    (run := Machine(tmp_path / "run", overrides={"max_rejects": 0.05})).complete()
    user = Machine(tmp_path, model=run.out)
    for _ in range(9):
        user.add("a", is_sound=False)
    return user


def test_predict_fails_on_too_many_rejects_after_writing_what_it_has(mostly_unreadable):
    user = mostly_unreadable
    for options in ({}, {}, {"overrides": {"max_rejects": 0.5}}):
        with pytest.raises(InputError, match="9 of the 12 images"):
            raycap.predict(user.model, user.data / "a", out=user.out, progress=False, **options)
        assert (user.out / "rejects.csv").read_text().count("\n") == 1 + 9
        assert (user.out / "concepts/submission.csv").read_text().count("\n") == 1 + 12
        assert (user.out / "predictions.parquet").exists()


def test_predict_bears_the_rejects_that_it_is_told_to(mostly_unreadable):
    user = mostly_unreadable
    with suppress(InputError):
        user.complete("a")
    machine.computed.clear()
    outcome = raycap.predict(user.model, user.data / "a", out=user.out, overrides={"max_rejects": 0.75})
    assert (outcome["rejects"], machine.computed) == (9, {})


@pytest.mark.parametrize(("opener", "name"), [("os.open", "b/"), ("builtins.open", ".png")])
def test_what_this_user_may_not_read_is_neither_passed_over_nor_rejected(
    knn_runs, tmp_path, monkeypatch, opener, name
):
    user, real = Machine(tmp_path, model=knn_runs[0]), os.open if opener == "os.open" else open

    def refusing(path, *given, **options):
        if str(path).endswith(name) and "/data/b/" in str(path):
            raise PermissionError(13, "Permission denied")
        return real(path, *given, **options)

    with monkeypatch.context() as patch, pytest.raises(RaycapError, match="ermission"):
        patch.setattr(opener, refusing)
        raycap.predict(user.model, user.data, out=user.out, overrides={"max_rejects": 1}, progress=False)
    outcome = raycap.predict(user.model, user.data, out=user.out, progress=False)
    assert (outcome["images"], outcome["rejects"]) == (14, 0)
