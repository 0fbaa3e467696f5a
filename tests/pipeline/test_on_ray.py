"""Pools of actors on a real Ray, whose GPU exists in name only."""

import shutil
from contextlib import closing

import pytest

from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Placement
from raycap.errors import InputError, RaycapError
from raycap.pipeline.runner import Runner
from raycap.storage_retries import StorageError
from tests.pipeline.kinds import notes, run_steps, sums_of


@pytest.fixture
def runner(cluster):
    import ray

    with Runtime("local") as runtime, closing(Runner(runtime)) as made:
        yield made
    everything = ray.remote(num_cpus=2, num_gpus=1)(lambda: "free")
    assert ray.get(everything.remote(), timeout=120) == "free"


def test_a_gpus_worker_lasts_from_step_to_step_and_makes_room_for_other_work(
    runner, images, tmp_path, summing, log
):
    for number, model in enumerate(["one", "one", "other"]):
        rows = run_steps(images, tmp_path / str(number), [summing(model=model)], Placement(1, 1, 1), runner)
        assert rows == sums_of(images)
    assert [each["model"] for each in notes(log, "load")] == ["one", "other"]
    assert len({(each["pid"], each["gpus"]) for each in notes(log, "batch")}) == 1
    assert max(len(each["ids"]) for each in notes(log, "batch")) == 4  # A shard has 2.
    runner.call(lambda: (tmp_path / "done").touch(), Placement(1, 2, 0))
    assert (tmp_path / "done").exists()


def test_actors_that_share_a_gpu_and_hold_every_cpu_read_their_own_shards(
    runner, images, tmp_path, summing, log
):
    assert run_steps(images, tmp_path, [summing()], Placement(2, 1, 0.5), runner) == sums_of(images)
    loads = [each["pid"] for each in notes(log, "load")]
    assert len(loads) == len(set(loads)) <= 2
    assert {each["gpus"] for each in notes(log, "batch")} == {"0"}


def test_readers_whose_cores_are_taken_do_not_wait_for_good(cluster, monkeypatch):
    import ray

    from raycap.engine import spare_cores

    monkeypatch.setattr(spare_cores, "_PATIENCE_SECONDS", 0.2)
    holder = ray.remote(num_cpus=2)(type("Holder", (), {"ready": lambda self: True})).remote()
    try:
        assert ray.get(holder.ready.remote())
        assert spare_cores.SpareCores()(lambda: "read") == "read"
    finally:
        ray.kill(holder)


def test_a_killed_actor_loses_no_shard(runner, images, tmp_path, summing, log):
    rows = run_steps(images, tmp_path, [summing(fault="kill")], Placement(1, 1, 0), runner)
    assert rows == sums_of(images)
    assert len(notes(log, "load")) == 2


@pytest.mark.parametrize(
    ("fault", "shard_size", "kind", "message"),
    [("model", 2, InputError, "^no such model$"), ("bug", 12, RaycapError, "ZeroDivisionError: oops")],
    ids=["on actors", "on tasks"],
)
def test_a_workers_error_comes_back_in_its_own_words_and_frees_its_cpu(
    runner, images, tmp_path, summing, fault, shard_size, kind, message
):
    with pytest.raises(RaycapError, match=message) as caught:
        run_steps(images, tmp_path, [summing(fault=fault)], Placement(1, 1, 0), runner, shard_size)
    assert type(caught.value) is kind


def test_a_file_that_vanishes_fails_its_parcel_and_does_not_hang_it(runner, images, tmp_path, summing):
    folder = shutil.copytree(images, tmp_path / "images")
    with pytest.raises(StorageError, match=r"phantom_test_20\.png was there when the job began"):
        run_steps(
            folder,
            tmp_path,
            [summing(deletes=str(folder / "phantom_test_20.png"))],
            Placement(1, 1, 1),
            runner,
        )


def test_a_refused_write_reaches_the_driver_in_its_own_words(runner, images, tmp_path, summing):
    (tmp_path / "step0").touch()
    with pytest.raises(StorageError, match=r"^Cannot write \S+/000000.safetensors: File exists. Finished"):
        run_steps(images, tmp_path, [summing()], Placement(1, 1, 0), runner, shard_size=24)
