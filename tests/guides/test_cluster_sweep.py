import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from pyarrow import parquet

from raycap.corpus.phantoms import write_phantoms
from tests.guides.reader import follow


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_guide_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("RAY_AUTH_TOKEN", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)

    def draw_the_demo_s_corpus():
        write_phantoms(Path("runs/demo/phantoms"), {"train": 64, "valid": 16, "test": 16})

    def start_the_cluster_and_paste_its_line():
        command = [sys.executable, "-m", "raycap", "cluster"]
        cluster = terminal.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        terminal.callback(cluster.terminate)
        for assignment in cluster.stdout.readline().split()[1:]:
            monkeypatch.setenv(*assignment.split("=", 1))

    with ExitStack() as terminal:
        instead = {
            "raycap demo": draw_the_demo_s_corpus,
            "raycap cluster": start_the_cluster_and_paste_its_line,
        }
        printed = follow(
            "cluster-sweep.md", instead, [("trials: 8", "trials: 2"), ("epochs: 6", "epochs: 3")]
        )

    assert "runs/rates" in printed["raycap status"]
    rates, ensemble = (
        json.loads(Path("runs", name, "run.json").read_text()) for name in ("rates", "ensemble")
    )
    assert rates["steps"]["tagger"] == ensemble["steps"]["tagger"]
    trials = parquet.read_table("runs/ensemble/sweep/results.parquet").to_pylist()
    assert len(trials) == 10_000
    assert ensemble["job"]["steps"]["concepts"]["value"] == trials[0]["concepts.value"]
    assert 'id="sweep"' in Path("runs/ensemble/report.html").read_text()
