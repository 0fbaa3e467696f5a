"""Whole jobs with corpus and results on a real S3 server."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

import raycap
from raycap.engine.resources import Placement
from raycap.job.spec.bundled import BUNDLED
from raycap.job.spec.files import overridden, read_job
from raycap.report.write import rebuild_report
from raycap.storage_retries import PATIENCE, StorageError
from raycap.store.folder import Folder
from raycap.store.leases import TERM
from tests.s3 import OnePrefix
from tests.store import kinds
from tests.store.conftest import answers, run
from tests.store.in_buckets import copied, trains_as_on_disk, using
from tests.store.test_leases import two_jobs, winners

pytestmark = pytest.mark.usefixtures("direct")


def uploaded(s3, folder):
    fsspec.filesystem("s3").put(str(folder), address := f"{s3.bucket}/{Path(folder).name}", recursive=True)
    return address


@pytest.fixture(scope="module")
def remote(s3, job):
    return job | {"data": uploaded(s3, job["data"])}


def test_one_of_many_gets_a_lease(s3):
    assert [winners(Folder(f"{s3.bucket}/contest"), 4) for _ in range(2)] == [1, 1]


def test_two_jobs_share_a_store_which_is_then_mended_read_and_freed(s3, remote, unbroken, seen, monkeypatch):
    store, a, b, new = (f"{s3.bucket}/shared/{name}" for name in ("store", "a", "b", "new"))
    two_jobs(remote, store, [a, b], monkeypatch)
    assert (answers(a), answers(b), set(seen.values())) == (answers(unbroken), answers(unbroken), {1})

    steps = Folder(a).read_record("run.json")["steps"]
    assert steps == Folder(unbroken).read_record("run.json")["steps"]
    Folder(store).write(f"{steps['pixels']['rows']['test']}/000001.safetensors", b"")
    requests, call = Counter(), type(Folder(a).fs)._call_s3

    async def counted(self, method, *arguments, **options):
        requests[method, options.get("Key", "").rpartition(".")[2]] += 1
        return await call(self, method, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(type(Folder(a).fs), "_call_s3", counted)
        assert run(remote, a, store=store)["computed"] == ["pixels"]
    # One request for each image of the shard, and two more for the one that is empty.
    assert sum(times for (_, ending), times in requests.items() if ending == "png") <= 8 + 2
    assert requests["put_object", "safetensors"] == 1

    raycap.predict(a, f"{remote['data']}/test", out=new, progress=False)
    assert Folder(new).read("concepts/submission.csv") == answers(unbroken)[0][0]
    assert raycap.compare(a, b)["metrics"]["f1"]["difference"] == 0
    Folder(b).parent.remove("b")
    assert raycap.manage_store(store, free=True)["freed_bytes"] == 0
    raycap.manage_store(store, free=True, forget_runs=[a, b])
    assert not Folder(store).files()


def test_wrong_credentials_are_told_at_once(s3, job, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "raycap-test", "secret": "wrong"})
    with pytest.raises(StorageError, match=f"Cannot reach {s3.bucket}/run: .*signature"):
        run(job, f"{s3.bucket}/run")


@pytest.fixture
def team(s3):
    with OnePrefix(s3).serving() as server, using(server):
        yield server


def test_rights_on_one_prefix_do_for_a_corpus_and_a_run_at_that_very_prefix(team, job, unbroken):
    run(job, team.bucket)
    assert answers(team.bucket) == answers(unbroken)
    for name in Folder(team.bucket).files():
        Folder(team.bucket).unlink(name)
    run(job | {"data": copied(job["data"], team.bucket)}, f"{team.bucket}/.run")
    assert answers(f"{team.bucket}/.run") == answers(unbroken)
    with pytest.raises(StorageError, match="raycap/other: Access Denied"):
        run(job, "s3://raycap/other")


def test_ray_train_opens_its_storage_with_rights_on_one_prefix(team):
    from raycap.engine.train import _trainer

    _trainer({}, Placement(1, 1, 0), f"{team.bucket}/scratch").run_config.storage_context  # noqa: B018
    assert (len(Folder(f"{team.bucket}/scratch").files()), team.denied) == (1, [])


@pytest.mark.slow
def test_a_job_trains_on_ray_with_rights_on_one_prefix(team, job, trained_on_disk):
    trains_as_on_disk(team, job, trained_on_disk)
    assert not team.denied


def stop_at_the_second_test_shard(s3, then=lambda: None):
    def stop(kind, ids):
        if kind == "bands" and "phantom_test_8" in ids:
            kinds.hooks.remove(stop)
            s3.stop()
            then()

    kinds.hooks.append(stop)


@pytest.mark.slow
def test_a_server_that_restarts_is_waited_for(s3, remote, unbroken, seen, monkeypatch):
    monkeypatch.setenv(TERM, "3")
    with ThreadPoolExecutor() as pool:
        stop_at_the_second_test_shard(s3, lambda: pool.submit(s3.start))
        run(remote, f"{s3.bucket}/restarted")
    assert (answers(f"{s3.bucket}/restarted"), set(seen.values())) == (answers(unbroken), {1})


@pytest.mark.slow
def test_a_server_that_stays_down_is_one_error_and_then_a_clean_resume(
    s3, remote, unbroken, seen, monkeypatch
):
    out = f"{s3.bucket}/resumed"
    stop_at_the_second_test_shard(s3)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="may be down or full"):
        patch.setenv(PATIENCE, "1")
        run(remote, out)
    s3.start()
    run(remote, out)
    # One batch spans the first two test shards, so neither was stored.
    again = {key for (_, key), times in seen.items() if times > 1}
    assert again == {f"phantom_test_{number}" for number in range(16) if number != 9}
    assert answers(out) == answers(unbroken)


@pytest.mark.slow
def test_the_demos_job_and_every_command_give_what_they_give_on_disk(s3, job, tmp_path):
    small = {"shard_size": 8, "tagger.train.epochs": 2, "captioner.train.epochs": 2}
    demo = overridden(read_job(BUNDLED / "demo.yaml"), small)
    demo["sweep"] = {"space": {"captions.beams": [1, 2]}, "maximize": "captions.rouge1"}
    data, out = uploaded(s3, job["data"]), f"{s3.bucket}/demo"
    raycap.sweep(demo, data=job["data"], out=tmp_path, progress=False)
    raycap.sweep(demo, data=data, out=f"{out}/run", store=f"{out}/store", progress=False)
    assert answers(f"{out}/run") == answers(tmp_path)
    assert not [name for name in Folder(f"{out}/store").files() if "checkpoint" in name or "leases" in name]

    raycap.predict(f"{out}/run", f"{data}/test", out=f"{out}/new", device="cpu", progress=False)
    assert Folder(f"{out}/new").read("captions/submission.csv") == answers(tmp_path)[0][1]
    rebuild_report(f"{out}/run", progress=False)
    assert b"data:image/" in Folder(f"{out}/run").read("report.html")
    for name, images in (("own", None), ("other", f"{data}/valid")):
        raycap.explain_run(f"{out}/run", images, out=f"{out}/{name}", limit=1, device="cpu", progress=False)
        assert any(file.endswith("_0.png") for file in Folder(f"{out}/{name}").names())
    assert raycap.compare(f"{out}/run", tmp_path)["metrics"]["rouge1"]["difference"] == 0
    checked = raycap.manage_store(f"{out}/run", verify=True)
    assert not any(row["damaged"] for row in checked["results"])
    raycap.manage_store(f"{out}/store", free=True, models=True, forget_runs=[f"{out}/run"])
    assert not Folder(f"{out}/store").files()
