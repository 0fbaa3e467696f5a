import json
from pathlib import Path

from tests.guides.reader import follow
from tests.plugins.conftest import forget_code


def test_the_guide_runs_as_written(tmp_path, monkeypatch, direct, request):
    request.addfinalizer(forget_code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("raycap.cli.demo.IMAGES", {"train": 16, "valid": 4, "test": 4})
    *_, compared = follow("own-model.md").values()

    demo, backbone, reward = (
        json.loads(Path("runs", name, "run.json").read_text())["steps"]
        for name in ("demo", "backbone", "reward")
    )
    assert demo["captioner"] == backbone["captioner"] == reward["captioner"]
    assert demo["tagger"]["fit"] != backbone["tagger"]["fit"]
    assert len(Path("predicted/concepts/submission.csv").read_text().splitlines()) == 5
    assert "my_reward:same_side" in compared
    assert "mixer: reward" in Path("runs/reward/report.html").read_text()
    assert Path("backbone.html").exists() and Path("reward.html").exists()
