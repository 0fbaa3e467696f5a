import json
import os
import shutil
from collections import Counter
from unittest import mock

import fsspec
import pytest

import raycap
from raycap.corpus.phantoms import write_phantoms
from raycap.steps.kinds import KINDS
from raycap.store.folder import Folder
from tests.direct import without_ray
from tests.s3 import serving_s3
from tests.store import kinds, machine
from tests.store.in_buckets import trained

SUBMISSIONS = ("concepts/submission.csv", "captions/submission.csv", "rejects.csv")
OWN_KINDS = {"bands": kinds.Bands, "brightness": kinds.Brightness}


def run(job, out, **options):
    return raycap.run(job, out=out, progress=False, **options)


def answers(out):
    folder = Folder(out)
    return [folder.read(name) for name in SUBMISSIONS], folder.read_record("metrics.json")


def stored(out, step, part):
    record = json.loads((out / "run.json").read_text())["steps"][step]
    return out / "steps" / (record["fit"] if part == "fit" else record["rows"][part])


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def own_kinds():
    # Drawing the report's charts would take longer than all the rest of a run.
    with mock.patch.dict(KINDS, OWN_KINDS), mock.patch("raycap.api.run.write_report"):
        yield
    kinds.hooks.clear()


@pytest.fixture
def seen():
    """How often each kind of step has been given each image."""
    counts = Counter()
    kinds.hooks.append(lambda kind, ids: counts.update((kind, key) for key in ids or [None]))
    return counts


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    data = tmp_path_factory.mktemp("few")
    write_phantoms(data, {"train": 24, "valid": 12, "test": 20})
    (data / "test/phantom_test_9.png").write_bytes(b"")
    steps = {
        "pixels": {"use": "decode", "size": 16},
        "scores": {"use": "bands", "images": "pixels"},
        "concepts": {"use": "threshold", "scores": "scores", "value": 0.5},
        "captions": {"use": "brightness", "images": "pixels"},
    }
    return {"data": str(data), "device": "cpu", "shard_size": 8, "steps": steps}


@pytest.fixture(scope="session")
def unbroken(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    with without_ray(), mock.patch.dict(KINDS, OWN_KINDS), mock.patch("raycap.api.run.write_report"):
        hooks, kinds.hooks[:] = list(kinds.hooks), []
        run(job, out)
        kinds.hooks[:] = hooks
    return out


@pytest.fixture(scope="session")
def trained_on_disk(job, tmp_path_factory):
    return trained(job["data"], tmp_path_factory.mktemp("trained"))


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with serving_s3(tmp_path_factory.mktemp("s3")) as server, mock.patch.dict(os.environ, server.env):
        # botocore's own retries would only make the tests wait longer.
        os.environ["AWS_MAX_ATTEMPTS"] = "1"
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield server
        fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture
def in_process():
    with machine.in_this_process():
        yield


@pytest.fixture(scope="session")
def knn_runs(tmp_path_factory):
    """Two finished runs of the machine's job. The second has `predict` store its pixels and scores too."""
    runs = [
        machine.Machine(tmp_path_factory.mktemp("knn"), overrides={"keep_rows": kept})
        for kept in ([], ["pixels", "scores"])
    ]
    with machine.in_this_process():
        for each in runs:
            each.complete()
    return [each.out for each in runs]
