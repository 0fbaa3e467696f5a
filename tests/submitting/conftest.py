import json

import numpy as np
import pytest
from typer.testing import CliRunner

from raycap.cli.main import app
from raycap.corpus.layouts.discover import open_corpus


@pytest.fixture
def laptop(monkeypatch, tmp_path):
    """A working directory and a home folder, with nothing of Ray's set."""
    folder = tmp_path / "laptop"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture(scope="session")
def light_job(phantoms, tmp_path_factory):
    """A job that needs no torch."""
    corpus, file = open_corpus(phantoms), tmp_path_factory.mktemp("scores") / "scores.csv"
    labels = {key: cuis for split in corpus.splits.values() for key, cuis in split.concepts.items()}
    concepts, random = sorted({cui for cuis in labels.values() for cui in cuis}), np.random.default_rng(0)
    rows = [
        [key, *(f"{0.3 * (cui in cuis) + 0.7 * random.random():.3f}" for cui in concepts)]
        for key, cuis in labels.items()
    ]
    file.write_text("\n".join(",".join(row) for row in [["ID", *concepts], *rows]))
    steps = {
        "scores": {"use": "import_scores", "files": [str(file)]},
        "concepts": {"use": "threshold", "scores": "scores", "value": 0.6},
    }
    return {"data": str(phantoms), "steps": steps}


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_json(*arguments, status=0):
    return json.loads(invoke(*arguments, "--json", status=status).stdout)
