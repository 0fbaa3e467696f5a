import asyncio
import json
import shlex
from pathlib import Path

from fastapi.testclient import TestClient
from pyarrow import parquet

import raycap
from raycap.corpus.phantoms import write_phantoms
from raycap.serving.app import web_app
from raycap.serving.limits import Limits
from tests.guides.reader import follow

TINY = "steps:\n  tagger: {train: {epochs: 1}}\n  captioner: {train: {epochs: 1}}\n"
CURL = (
    "curl -F images=@archive/dicom/A00000/IM1.dcm -F images=@archive/dicom/A00000/IM2.dcm "
    "  'http://127.0.0.1:8000/predict?study=A00000'"
)


def test_the_guide_runs_as_written(tmp_path, monkeypatch, direct):
    """The server's routes are the real ones, in this process. tests/serving has its replicas."""
    monkeypatch.chdir(tmp_path)
    answers = []

    def curl():
        model, limits = raycap.load("ward-model"), Limits(replicas=1, batch_size=8, queue=8, max_upload_mb=1)
        app = web_app(lambda given: asyncio.to_thread(model.records_of, given), lambda: 1, limits, "", None)
        *words, url = shlex.split(CURL)
        files = [("images", Path(each.partition("@")[2]).read_bytes()) for each in words[2::2]]
        with TestClient(app) as client:
            answers.extend(client.post(url, files=files).json()["predictions"])

    instead = {
        "raycap demo": lambda: write_phantoms(Path("runs/demo/phantoms"), {"train": 40, "test": 14}),
        "raycap serve ward-model --port 8000": lambda: None,
        CURL: curl,
    }
    follow("hospital.md", instead, [("steps:\n", TINY)])

    (answer,) = answers
    assert answer["id"] == "A00000" and answer["caption"]
    assert {each["cui"] for each in answer["concepts"]} <= {"Nodule", "Cyst", "No finding"}
    assert Path("sheet.png").exists()
    assert parquet.read_table("predicted/predictions.parquet")["ID"].to_pylist() == ["A00000"]
    metrics = json.loads(Path("runs/partner/metrics.json").read_text())
    assert metrics["label_names"]["renamed"] == {"Lung nodule": "Nodule"}
    assert metrics["subgroups"]["Manufacturer"]["Acme"]["patients"] == 6
    assert metrics["overlap"] == {"pictures": {}, "patients": {}}
