import tarfile
from pathlib import Path
from unittest import mock

import pytest

from raycap.steps.captions.train_mixer import TrainMixer

RELEASES = sorted(folder.parent for folder in Path(__file__).parent.glob("*/stored.tar.xz"))
RECORDED_AT = "/tmp/raycap-release"
WITH_PLACES = ("*/run.json", "*/steps/runs/*.json", "*/steps/vlm-fit-*/result.json")


def contents(folder, names):
    return {name: Path(folder, name).read_bytes() for name in names}


@pytest.fixture
def no_workers():
    with mock.patch("ray.init", side_effect=AssertionError("There is work to do")):
        yield


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """What the release stored, as the working directory. Only the places that it recorded are changed."""
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for file in (file for pattern in WITH_PLACES for file in tmp_path.glob(pattern)):
        unsealed = file.read_text().replace("raycap-crc32:", "")
        file.write_text(unsealed.replace(RECORDED_AT, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    # Two later corrections train these releases' Mixer again, and with it much of the job.
    monkeypatch.setattr(TrainMixer, "corrections", TrainMixer.corrections[:3])
    return tmp_path
