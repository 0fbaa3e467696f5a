"""The real gcsfs and adlfs, against mocks of their services."""

import random
import shutil

import pytest

import raycap
from raycap.files import fetch, find, locate
from raycap.storage_retries import StorageError
from raycap.store.folder import Folder
from tests.buckets import Azure, Blob, Gcs
from tests.store.conftest import answers, run
from tests.store.in_buckets import copied, trains_as_on_disk, using
from tests.store.test_leases import winners


@pytest.fixture(scope="module", params=[Gcs, Azure])
def service(request):
    with request.param().serving() as server, using(server):
        yield server


def test_a_range_past_the_end_is_empty_as_on_a_disk(service, tmp_path, caplog):
    for folder in (Folder(tmp_path), Folder(f"{service.bucket}/ranges")):
        folder.write("empty", b"")
        folder.write("short", b"abc")
        assert (folder.read("empty", 0), caplog.text) == (b"", "")
        assert [folder.read("empty", 0, 8), folder.read("short", 3, 8), folder.read("short", 9)] == [b""] * 3
        assert folder.read("short", 1, 8) == b"bc"
        caplog.clear()
        with pytest.raises(FileNotFoundError):
            fetch(folder.fs, f"{folder.path}/absent", 0)


@pytest.mark.parametrize("size", [0, 6 * 2**20])
def test_a_file_that_is_uploaded_in_parts_is_read_back(service, size):
    folder, content = Folder(f"{service.bucket}/parts"), random.Random(0).randbytes(size)
    folder.write("written", content)
    with folder.fs.open(f"{folder.path}/streamed", "wb") as file:
        file.write(content)
    assert folder.read("written") == folder.read("streamed") == content


def test_a_single_file_is_found_with_its_size(service):
    Folder(service.bucket).write("alone.zip", b"12345")
    fs, path = locate(f"{service.bucket}/alone.zip")
    assert {name: info["size"] for name, info in find(fs, path).items()} == {path: 5}


def test_what_another_process_wrote_is_seen_after_a_listing(service):
    (folder := Folder(f"{service.bucket}/listed")).write("inner/first", b"1")
    assert (folder.names(), list(folder.files()), (folder / "inner").names()) == (
        {"inner"},
        ["inner/first"],
        {"first"},
    )
    service.blobs["listed/inner/first"] = service.blobs["listed/inner/second"] = Blob(b"123", 1.0)
    with folder.fs.open(f"{folder.path}/inner/first") as changed:
        assert (changed.read(), folder.fs.size(f"{folder.path}/inner/second")) == (b"123", 3)


def test_one_of_many_gets_a_lease(service):
    assert winners(Folder(f"{service.bucket}/contest"), 4) == 1


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_waited_for_as_an_outage(service, monkeypatch, status):
    monkeypatch.setattr(service, "refusal", status)
    monkeypatch.setenv("RAYCAP_STORAGE_PATIENCE", "0")
    with pytest.raises(StorageError) as refused:
        Folder(service.bucket).write("refused", b"")
    assert "may be down" not in str(refused.value)


@pytest.mark.slow
def test_a_job_on_a_zip_and_an_empty_image_gives_what_it_gives_on_disk(
    service, direct, job, unbroken, tmp_path
):
    data = shutil.copytree(job["data"], tmp_path / "few")
    shutil.make_archive(data / "train", "zip", data, "train")
    shutil.rmtree(data / "train")
    remote, out = job | {"data": copied(data, f"{service.bucket}/few")}, f"{service.bucket}/run"
    run(remote, out)
    assert answers(out) == answers(unbroken)
    assert run(remote, out)["computed"] == []
    raycap.predict(out, f"{remote['data']}/test", out=f"{out}-new", progress=False)
    assert Folder(f"{out}-new").read("concepts/submission.csv") == answers(unbroken)[0][0]


@pytest.mark.slow
def test_a_job_that_trains_on_ray(service, job, trained_on_disk):
    trains_as_on_disk(service, job, trained_on_disk)
