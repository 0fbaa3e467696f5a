import pytest

from raycap.errors import InputError
from raycap.job.spec.files import read_job
from raycap.job.workspace import job_document

BASE = """
device: cpu
steps:
  pixels: {use: decode, size: 64}
  tagger: {use: train_tagger, images: pixels, train: {epochs: 2, seed: 1}}
  scores: {use: tag, model: tagger, images: pixels}
  spare: {use: split}
sweep: {space: {pixels.size: [32, 64]}, maximize: a.f1}
"""


def test_a_job_is_laid_over_those_that_it_extends(tmp_path, monkeypatch):
    (tmp_path / "more").mkdir()
    (tmp_path / "base.yaml").write_text(BASE)
    (tmp_path / "more/second.yaml").write_text("extends: ../base.yaml\nshard_size: 8")
    (tmp_path / "more/third.yaml").write_text("shard_size: 4")
    (tmp_path / "more/job.yaml").write_text("""
extends: [second.yaml, third.yaml]
steps:
  tagger: {train: {epochs: 5, patience: null}}
  scores: {use: import_scores, files: s.csv}
  spare: null
sweep: {space: {tagger.size: [32]}, maximize: b.f1}
""")
    expected = {
        "device": "cpu",
        "shard_size": 4,
        "steps": {
            "pixels": {"use": "decode", "size": 64},
            "tagger": {
                "use": "train_tagger",
                "images": "pixels",
                "train": {"epochs": 5, "seed": 1, "patience": None},
            },
            "scores": {"use": "import_scores", "files": "s.csv"},
        },
        "sweep": {"space": {"tagger.size": [32]}, "maximize": "b.f1"},
    }
    assert read_job(tmp_path / "more/job.yaml") == expected
    monkeypatch.chdir(tmp_path)
    assert job_document({"extends": "more/job.yaml"}, None, None) == expected | {"format": 1}


@pytest.mark.parametrize(
    ("extends", "message"),
    [
        ("job.yaml", "leads back to it"),
        ("gone.yaml", "gone.yaml does not exist"),
        ("{a: 1}", "takes a job file"),
        ("newer.yaml", "Upgrade raycap"),
    ],
)
def test_a_wrong_extends_is_named(tmp_path, extends, message):
    (tmp_path / "newer.yaml").write_text("format: 99")
    (tmp_path / "job.yaml").write_text(f"format: 1\nextends: {extends}")
    with pytest.raises(InputError, match=message):
        read_job(tmp_path / "job.yaml")
