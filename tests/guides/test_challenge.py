import json
from pathlib import Path
from zipfile import ZipFile

from raycap.corpus.phantoms import write_phantoms
from tests.guides.reader import follow

TINY = """extends: demo
steps: {explain: null, tagger: {train: {epochs: 2}}, captioner: {train: {epochs: 1}}}"""


def test_the_guide_runs_as_written(tmp_path, monkeypatch, direct):
    monkeypatch.chdir(tmp_path)
    write_phantoms(Path("clef"), {"train": 24, "valid": 8, "test": 4})
    for table in Path("clef").glob("test_*.csv"):
        table.unlink()
    follow("challenge.md", smaller=[("extends: quick", TINY)])

    first, better, final = (
        json.loads(Path("runs", name, "run.json").read_text())["steps"]
        for name in ("first", "better", "final")
    )
    for model in ("tagger", "captioner"):
        assert first[model]["fit"] == better[model]["fit"] != final[model]["fit"]
    for task in ("concepts", "captions"):
        rows = ZipFile(f"runs/final/{task}/submission.zip").read("submission.csv").decode().splitlines()
        assert [row.partition(",")[0] for row in rows[1:]] == [f"phantom_test_{at}" for at in range(4)]
    assert Path("better.html").exists()
    assert "<strong>36</strong>" in Path("runs/final/report.html").read_text(), "each image counts once"
