"""`raycap sweep` over an ensemble's thresholds, weights and vote level, against a NumPy loop.

Both are whole commands that begin with the members' score files. raycap also stores the scores and every
outcome, runs the winner and writes its report.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pyarrow import parquet

from benchmarks.common.timing import TURNS, apart, in_turns, python, timed
from benchmarks.tagging.scores import CONCEPTS, IMAGES, synthetic_scores

MEMBERS = 8
CONFIGURATIONS = 100_000
THRESHOLDS = [0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6]
SPACE = {
    **{f"member{index}.value": THRESHOLDS for index in range(MEMBERS)},
    **{f"ensemble.weights.member{index}": [0, 1, 2] for index in range(1, MEMBERS)},
    "ensemble.level": {"integer": [1, MEMBERS]},
}


def write_job(folder: Path, configurations: int) -> Path:
    gold, members = synthetic_scores(MEMBERS)
    ids, cuis = (
        np.array([f"image{row}" for row in range(IMAGES)]),
        np.array([f"C{n:07}" for n in range(CONCEPTS)]),
    )
    rows = (f"{key},{';'.join(cuis[row])}\n" for key, row in zip(ids, gold, strict=True))
    (folder / "valid_concepts.csv").write_text("ID,CUIs\n" + "".join(rows))
    steps: dict[str, Any] = {}
    for index, scores in enumerate(members):
        np.savez(folder / f"{index}.npz", ids=ids, cuis=cuis, scores=scores)
        steps[f"scores{index}"] = {"use": "import_scores", "files": [str(folder / f"{index}.npz")]}
        steps[f"member{index}"] = {"use": "threshold", "scores": f"scores{index}", "value": 0.4}
    steps["ensemble"] = {"use": "vote", "of": [f"member{index}" for index in range(MEMBERS)], "level": 3}
    sweep = {"space": SPACE, "maximize": "ensemble.f1", "search": "random", "trials": configurations}
    job = {"data": str(folder), "shard_size": 1024, "steps": steps, "sweep": sweep}
    (file := folder / "job.yaml").write_text(json.dumps(job))
    return file


def measure(repeats: int = TURNS, configurations: int = CONFIGURATIONS) -> dict[str, Any]:
    with TemporaryDirectory() as data, TemporaryDirectory() as scratch:
        job, out = write_job(Path(data), configurations), Path(scratch, "run")
        order = {
            "folder": data,
            "members": MEMBERS,
            "thresholds": THRESHOLDS,
            "configurations": configurations,
        }

        def ours() -> float:
            shutil.rmtree(out, ignore_errors=True)
            return configurations / python("-m", "raycap", "sweep", job, "--out", out)[0]

        sides = {
            "raycap": ours,
            "peer": lambda: configurations / timed(apart, "peers.ensemble_loop", order)[0],
        }
        result = in_turns(sides, repeats, "configurations_per_second")
        table, plain = parquet.read_table(out / "sweep/results.parquet"), np.load(f"{data}/f1.npy")
    if (difference := float(np.abs(plain[table["trial"]] - table["score"]).max())) > 1e-12:
        raise AssertionError(f"The scores differ by {difference:.1e}.")
    return result | {
        "peer": "a NumPy loop in one process",
        "largest_difference": difference,
        "configurations": configurations,
        "model": f"{MEMBERS} members' synthetic scores, {IMAGES:,} images by {CONCEPTS:,} concepts",
    }
