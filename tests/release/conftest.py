import tarfile
from pathlib import Path

import pytest

RELEASES = sorted(folder.parent for folder in Path(__file__).parent.glob("*/stored.tar.xz"))
RECORDED_AT = "/tmp/raycap-release"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """What the release stored, as the working directory. Only the places that it recorded are changed."""
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for file in (*tmp_path.glob("*/run.json"), *tmp_path.glob("run/steps/runs/*.json")):
        file.write_text(file.read_text().replace(RECORDED_AT, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path
