"""One run of the main job on damaged phantoms, which the tests of several packages go on from."""

import shutil

import pytest

import raycap
from raycap.job.spec.bundled import BUNDLED
from raycap.job.spec.files import overridden, read_job


def main_job():
    """The demo, without the steps that only serve its report."""
    job = read_job(BUNDLED / "demo.yaml")
    for name in ("features", "similar", "explain"):
        del job["steps"][name]
    return job


@pytest.fixture(scope="session")
def damaged(phantoms, tmp_path_factory):
    """The phantoms with an unreadable image in each split, and a test table that is not in order."""
    folder = tmp_path_factory.mktemp("damaged")
    shutil.copytree(phantoms, folder, dirs_exist_ok=True)
    (folder / "train/phantom_train_7.png").write_bytes(b"")
    (folder / "valid/phantom_valid_2.png").unlink()
    (folder / "test/phantom_test_5.png").write_bytes(
        (phantoms / "test/phantom_test_5.png").read_bytes()[:500]
    )
    header, *rows = (folder / "test_captions.csv").read_text().splitlines()
    (folder / "test_captions.csv").write_text("\n".join([header, *reversed(rows)]))
    return folder


@pytest.fixture(scope="session")
def small_job(damaged):
    return overridden(
        main_job(),
        {
            "data": str(damaged),
            "shard_size": 16,
            "tagger.train.epochs": 15,
            "tagger.train.batch_size": 16,
            "captioner.train.epochs": 15,
            "captioner.train.batch_size": 16,
        },
    )


@pytest.fixture(scope="session")
def finished(cluster, small_job, tmp_path_factory):
    """The folder and outcome of one run of the main job."""
    out = tmp_path_factory.mktemp("finished")
    return out, raycap.run(small_job, out=out)


@pytest.fixture
def copy(finished, tmp_path):
    """A copy of that folder, to go on from."""
    return shutil.copytree(finished[0], tmp_path / "run")
