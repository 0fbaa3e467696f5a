import shutil
import sys
from pathlib import Path

import pytest

from raycap.job.spec.files import overridden, read_job
from raycap.plugins import loading

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    """The working directory, with the example's module. What a test imports from it goes afterwards."""
    (folder := tmp_path / "lab").mkdir()
    shutil.copy(EXAMPLES / "my_lab.py", folder)
    monkeypatch.chdir(folder)
    yield folder
    forget_code()


def forget_code():
    """As if this were a new process."""
    for name in (*loading._importer.files, *loading._importer.folders):
        sys.modules.pop(name, None)
    loading._importer.__init__()
    loading.read_anew()


@pytest.fixture
def example(phantoms):
    """The example's job, as short as it can be."""
    job = read_job(EXAMPLES / "own-code.yaml")
    for name in ("features", "similar", "explain", "captioner"):
        del job["steps"][name]
    settings = {
        "data": str(phantoms),
        "pixels.size": 32,
        "base.size": 32,
        "tagger.train.epochs": 2,
        "concepts.search": "exact",
        "mixer.model": None,
        "mixer.recipe": "full",
        "mixer.explore.max_tokens": 6,
        "mixer.alpha": 0.1,
        "mixer.train": {"epochs": 3, "learning_rate": 5e-3, "keep": "last"},
        "captions.max_tokens": 6,
        "short.words": 2,
    }
    return overridden(job, settings)
