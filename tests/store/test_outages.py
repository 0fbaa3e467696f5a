"""Storage that is down for a moment, down for long, or full."""

import errno
import os
import shutil
from itertools import count

import fsspec
import pytest
import yaml
from fsspec.implementations.memory import MemoryFileSystem

import raycap
from raycap import storage_retries
from raycap.errors import InputError
from raycap.storage_retries import PATIENCE, StorageError
from raycap.store.folder import Folder
from raycap.sweeping.trials import TrialSearch
from tests.cli.test_commands import invoke
from tests.store import kinds
from tests.store.conftest import answers, run


class Flaky(MemoryFileSystem):
    """A file system whose rename is a copy, and whose requests fail when `fails` says so."""

    protocol = "flaky"
    fails = staticmethod(lambda request, path: False)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("flaky://"))


def _failing(request):
    def method(self, path, *arguments, **options):
        if Flaky.fails(request, path):
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
        return getattr(MemoryFileSystem, request)(self, path, *arguments, **options)

    return method


for _request in ("ls", "info", "cat_file", "_open", "cp_file", "rm_file"):
    setattr(Flaky, _request, _failing(_request))
fsspec.register_implementation("flaky", Flaky, clobber=True)


@pytest.fixture
def remote(job, tmp_path, monkeypatch):
    """The job with its corpus on that file system, and a folder there for its results."""
    Flaky().put(job["data"], f"/{tmp_path.name}/data", recursive=True)
    monkeypatch.setattr(storage_retries, "_LONGEST_PAUSE", 0)
    yield job | {"data": f"flaky://{tmp_path.name}/data"}, f"flaky://{tmp_path.name}/run"
    monkeypatch.undo()
    MemoryFileSystem().rm(f"/{tmp_path.name}", recursive=True)


def test_requests_that_fail_now_and_then_change_nothing(direct, remote, unbroken, seen, monkeypatch):
    requests = count()
    monkeypatch.setattr(Flaky, "fails", lambda request, path: next(requests) % 41 == 0)
    run(*remote)
    assert next(requests) > 10 * 41
    assert (answers(remote[1]), set(seen.values())) == (answers(unbroken), {1})


@pytest.mark.parametrize(
    ("request_", "ending", "nth"),
    [
        ("ls", "data/test", 1),
        ("_open", "test_concepts.csv", 1),
        ("cat_file", "phantom_test_12.png", 1),
        ("cat_file", "phantom_test_12.png", 2),
        ("cat_file", "000001.safetensors", 2),
        ("cp_file", ".partial", 30),
    ],
)
def test_a_long_outage_is_one_error_and_then_a_clean_resume(
    direct, remote, unbroken, monkeypatch, request_, ending, nth
):
    met = 0

    def fails(request, path):
        nonlocal met
        met += request == request_ and path.endswith(ending)
        return met >= nth

    with monkeypatch.context() as patch:
        patch.setenv(PATIENCE, "0")
        patch.setattr(Flaky, "fails", fails)
        with pytest.raises(
            StorageError, match=r"Cannot \w+ flaky://.*: Connection reset by peer.*may be down"
        ):
            run(*remote)
    run(*remote)
    assert answers(remote[1]) == answers(unbroken)


def test_a_file_cut_short_by_a_crash_in_a_rename_is_not_committed(direct, remote, unbroken):
    run(*remote)
    out = Folder(remote[1])
    result = out / "steps" / out.read_record("run.json")["steps"]["pixels"]["rows"]["train"]
    whole = result.read("000001.safetensors")
    result.write("000001.safetensors", whole[:1000])
    result.unlink("result.json")
    assert (run(*remote)["computed"], result.read("000001.safetensors")) == (["pixels"], whole)


def test_a_corpus_that_vanishes_is_not_recorded_as_rejects(direct, job, unbroken, tmp_path, monkeypatch):
    data, write = shutil.copytree(job["data"], tmp_path / "data"), Folder.write

    def unmount(self, name, content):
        write(self, name, content)
        if name == "000001.safetensors":
            data.rename(tmp_path / "away")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="was there when the job began"):
        patch.setattr(Folder, "write", unmount)
        run(job, tmp_path / "run", data=data, overrides={"max_rejects": 1})
    (tmp_path / "away").rename(data)
    run(job, tmp_path / "run", data=data)
    assert answers(tmp_path / "run") == answers(unbroken)


def test_a_link_that_never_led_anywhere_is_a_reject(direct, job, tmp_path):
    data = shutil.copytree(job["data"], tmp_path / "data")
    (data / "valid/phantom_valid_1.png").unlink()
    (data / "valid/phantom_valid_1.png").symlink_to(tmp_path / "nowhere")
    run(job | {"steps": {"pixels": job["steps"]["pixels"]}}, tmp_path / "run", data=data)
    assert "phantom_valid_1,no image file" in (tmp_path / "run/rejects.csv").read_text()


def test_a_full_disk_is_one_error_and_costs_only_the_shard_in_flight(
    direct, job, unbroken, tmp_path, seen, monkeypatch
):
    def full(descriptor):
        if "/.000001." in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    with monkeypatch.context() as patch:
        kinds.hooks.append(
            lambda kind, ids: kind == "bands" and "phantom_test_8" in ids and patch.setattr(os, "fsync", full)
        )
        failed = invoke("run", tmp_path / "job.yaml", "--out", tmp_path / "run")
        kinds.hooks.pop()
    assert failed.exit_code == 1
    assert failed.stderr.splitlines()[-1].endswith(
        "000001.safetensors: No space left on device. Finished work is kept for the next run."
    )
    assert not list(tmp_path.glob("run/steps/*/.*.partial"))
    run(job, tmp_path / "run")
    assert answers(tmp_path / "run") == answers(unbroken)
    assert {key for key, times in seen.items() if times > 1} == {
        ("bands", f"phantom_test_{number}") for number in range(8, 16) if number != 9
    }


def test_a_sweep_stops_at_an_outage_and_does_not_count_it_against_the_trial():
    with pytest.raises(StorageError):
        TrialSearch([], iter([]), 1, None, None, None).tell([(0, {})], StorageError("down"))


def test_the_patience_must_be_a_number(remote, monkeypatch):
    monkeypatch.setenv(PATIENCE, "long")
    monkeypatch.setattr(Flaky, "fails", lambda request, path: True)
    with pytest.raises(InputError, match=f"{PATIENCE} must be a number of seconds, not 'long'"):
        raycap.manage_store(remote[1])
