"""`raycap demo` against the same command of an earlier commit, which is unpacked from git."""

import json
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.timing import in_turns, python

ROOT = Path(__file__).parent.parent
EARLIER = "5977cbb"


def measure(repeats: int) -> dict[str, Any]:
    scores = {}

    def rate(name: str, code: Path | str) -> float:
        with TemporaryDirectory() as out:
            paths = os.pathsep.join([str(code), os.environ.get("PYTHONPATH", "")])
            seconds, printed = python("-P", "-m", "raycap", "demo", "--out", out, "--json", PYTHONPATH=paths)
        test = json.loads(printed)["metrics"]["test"]
        scores[name] = {metric: round(test[metric], 3) for metric in ("f1", "rouge1")}
        return 3600 / seconds

    with TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", EARLIER], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "x"], cwd=earlier, input=archive.stdout, check=True)
        sides = {"raycap": lambda: rate("raycap", ROOT), "peer": lambda: rate("peer", earlier)}
        return in_turns(sides, repeats, "demos_an_hour") | {"peer": f"raycap at {EARLIER}", "scores": scores}
