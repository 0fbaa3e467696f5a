import shutil

import pytest

import raycap
from raycap.pipeline.pictures import Packer
from tests.direct import without_ray
from tests.predicting.trained import TAGGER

ENSEMBLE = {
    "device": "cpu",
    "shard_size": 8,
    "steps": {
        "pixels": {"use": "decode", "size": 32},
        "tagger": TAGGER | {"repeat": 2},
        "scores": {"use": "tag", "model": "tagger", "images": "pixels"},
        "mean": {"use": "blend", "of": ["scores"]},
        "concepts": {"use": "threshold", "scores": "mean"},
    },
}


@pytest.fixture(scope="session")
def _ensemble(phantoms, tmp_path_factory):
    out = tmp_path_factory.mktemp("ensemble")
    with without_ray():
        raycap.run(ENSEMBLE, data=phantoms, out=out, progress=False)
    return out


@pytest.fixture
def ensemble(_ensemble, tmp_path):
    """A copy of a finished run with two taggers."""
    return shutil.copytree(_ensemble, tmp_path / "run")


@pytest.fixture
def decoded(monkeypatch):
    """The name of each file that is decoded from here on."""
    names, row = [], Packer.decoded

    def noting(self, files, *rest):
        names.extend(file.path.rpartition("/")[2] for file in files)
        return row(self, files, *rest)

    monkeypatch.setattr(Packer, "decoded", noting)
    return names
