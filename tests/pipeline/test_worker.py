"""The worker, in the test's own process."""

import shutil
import threading
from itertools import count
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from raycap.engine import local
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.dealing import HELD, Dealer
from raycap.engine.resources import Placement
from raycap.pipeline import batch_sizes
from raycap.pipeline.runner import Runner
from raycap.steps.core import BatchSize
from raycap.store.shards import Shard
from tests.direct import run_in_place
from tests.pipeline.kinds import Summing, notes, run_steps, sums_of

GPU = Placement(1, 1, 1)
_numbers = count()


def on_own_machine():
    runtime = mock.Mock(is_alone=True, is_own_machine=True, may_work_here=True, cancelled=threading.Event())
    return Runner(runtime)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(1, 9),
    st.lists(st.integers(1, 11), min_size=1, max_size=3),
    st.sets(st.integers(0, 23), max_size=12),
)
def test_batches_are_full_across_shards_and_each_image_gets_its_own_row(
    images, tmp_path, shard_size, sizes, broken
):
    folder = shutil.copytree(images, (own := tmp_path / str(next(_numbers))) / "images")
    for number in broken:
        (folder / f"phantom_test_{number}.png").write_bytes(b"")
    steps = [Summing(use="summing", log=str(own / "log"), size=size) for size in sizes]
    rows = run_steps(folder, own, steps, GPU, on_own_machine(), shard_size)
    assert rows == sums_of(folder)
    for number, size in enumerate(sizes):
        seen = [len(each["ids"]) for each in notes(own / "log", "batch") if each["step"] == f"step{number}"]
        assert sum(seen) == len(rows) and set(seen[:-1]) <= {size}
    assert not list(own.glob("pixels/*.safetensors"))


def test_on_cpus_a_batch_keeps_to_its_shard(images, tmp_path, summing, log):
    run_steps(images, tmp_path, [summing(size=4)], Placement(1, 1, 0), on_own_machine(), shard_size=6)
    assert [len(each["ids"]) for each in notes(log, "batch")] == [4, 2] * 4


def test_the_model_goes_on_while_a_shard_is_being_stored(images, tmp_path, summing, log, monkeypatch):
    write, later, threads = Shard.write, threading.Event(), set()

    def held(shard, rows):
        threads.add(threading.current_thread())
        assert later.wait(60) if shard.number == 0 else True
        write(shard, rows)
        if shard.number == 2:
            later.set()

    monkeypatch.setattr(Shard, "write", held)
    assert run_steps(images, tmp_path, [summing()], GPU, on_own_machine()) == sums_of(images)
    assert threading.current_thread() not in threads


def test_tensors_pass_between_stages_that_take_them_and_become_arrays_for_the_others(
    images, tmp_path, summing, log
):
    steps = [summing(tensors=True, size=5), summing(tensors=True, size=3), summing(), summing(tensors=True)]
    assert run_steps(images, tmp_path, steps, Placement(1, 1, 0), on_own_machine()) == sums_of(images)
    types = {each["step"]: each["type"] for each in notes(log, "batch")}
    assert list(types.values()) == ["ndarray", "Tensor", "ndarray", "ndarray"]


def test_work_that_moves_to_ray_midway_does_each_shard_once(images, tmp_path, summing, log, monkeypatch):
    monkeypatch.setattr(local, "REPAYS_SECONDS", 0)
    runner, sent = on_own_machine(), []
    monkeypatch.setattr(
        Runner, "_run_on_ray", lambda *given: sent.append(len(given[2])) or run_in_place(*given)
    )
    assert run_steps(images, tmp_path, [summing()], Placement(2, 1, 0), runner) == sums_of(images)
    assert 0 < sent[0] < 12 and len(notes(log, "batch")) == 12
    assert runner.runtime.start.called


def test_small_steps_start_no_ray_and_load_a_shared_model_once(images, tmp_path, summing, log):
    runner = on_own_machine()
    for number, model in enumerate(["one", "one", "other"]):
        run_steps(images, tmp_path / str(number), [summing(model=model)], Placement(2, 1, 0), runner)
    assert [each["model"] for each in notes(log, "load")] == ["one", "other"]
    assert not runner.runtime.start.called


def test_a_rerun_computes_only_the_missing_shards(images, tmp_path, summing, log, direct):
    run_steps(images, tmp_path, [summing(size=2)], GPU, Runner(Runtime()))
    (tmp_path / "step0/000003.safetensors").unlink()
    assert run_steps(images, tmp_path, [summing(size=2)], GPU, Runner(Runtime())) == sums_of(images)
    assert [each["ids"] for each in notes(log, "batch")[12:]] == [["phantom_test_6", "phantom_test_7"]]


@pytest.mark.parametrize(
    ("free_gb", "share", "size"), [(70, 1, 512), (9, 1, 128), (70, 0.25, 128), (0.1, 1, 32)]
)
def test_a_batch_grows_into_half_of_the_free_memory(monkeypatch, free_gb, share, size):
    """The weights take 10 GB of 80, and a row 32 MB."""
    cuda = mock.Mock(mem_get_info=lambda: (free_gb * 2**30, 80 * 2**30))
    cuda.memory_allocated = cuda.memory_reserved = lambda: 10 * 2**30
    cuda.max_memory_allocated = lambda: 11 * 2**30
    monkeypatch.setattr(batch_sizes, "_cuda", lambda: cuda)
    sizer = batch_sizes.BatchSizer("step", BatchSize(32, 512), share)
    assert sizer.attempt(["image"] * 32, lambda: "rows") == "rows"
    assert sizer.size == size


@given(st.integers(1, 20_000), st.integers(1, 64), st.sampled_from([0.005, 0.1, 3.0]))
def test_parcels_cover_each_shard_once_and_are_few_however_fast_the_workers(shards, workers, each):
    clock = [0.0]
    with mock.patch("time.monotonic", lambda: clock[0]):
        dealer, out, dealt = Dealer(shards, workers, 8), [], []
        while True:
            out += (new := list(iter(dealer.next, None)))
            dealt += new
            assert len(out) <= HELD * workers
            if not out:
                break
            clock[0] += (seconds := len(out[0]) * each) / workers
            dealer.finished(len(out.pop(0)), seconds)
    assert [shard for parcel in dealt for shard in parcel] == list(range(shards))
    assert len(dealt) <= 4 * HELD * workers + shards * each / 0.5
    assert max(map(len, dealt)) <= max(8, 10 / each + 1)
