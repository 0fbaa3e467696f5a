"""`raycap.sweep` over 16 values of DMMCS's alpha, against a decoding job for each.

The model is that of jobs/quick.yaml before training, so every caption is made to run to 32 tokens. raycap's
time is the whole sweep, from JPEG files and with Ray's start. The peer's jobs all do the same work, so it is
timed on two of them. Both sides find the model and the DMMCS statistics made.
"""

import json
import shutil
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pyarrow import parquet

import raycap
from benchmarks.inputs import SOURCE, Inputs
from benchmarks.taggers import opened, planned
from benchmarks.timing import apart, in_turns, timed
from raycap.job.executor import Executor
from raycap.steps.captions.dmmcs_statistics import STATISTICS

ALPHAS = [round(0.03 * number, 2) for number in range(1, 17)]
DECODING = {"beams": 5, "min_tokens": 32, "max_tokens": 32}
IMAGES = 64
REPEATS = 3
JOB = {
    "device": "cpu",
    "steps": {
        "pixels": {"use": "decode"},
        "base": {"use": "assemble_instructblip"},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels", "dtype": "float32"},
        "statistics": {"use": "dmmcs_statistics"},
        "tags": {"use": "gold_concepts"},
        "captions": {
            "use": "caption",
            "model": "base",
            "features": "vision",
            "dmmcs": {"statistics": "statistics", "tags": "tags"},
            **DECODING,
        },
    },
    "shard_size": 32,
    "sweep": {"space": {"captions.dmmcs.alpha": ALPHAS}, "maximize": "captions.rouge1"},
}


def measure(repeats: int = REPEATS) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        inputs, made, out = Inputs(Path(scratch)), Path(scratch, "made"), Path(scratch, "run")
        data, fits = inputs.corpus({"train": len(inputs.examples), "valid": IMAGES}), {}
        with opened(JOB, data, made) as (graph, workspace):
            for step in ("base", "statistics"):
                Executor(
                    planned(JOB, graph, workspace, step, ()), workspace.runtime, workspace.progress
                ).run()
                fits[step] = Path(graph.nodes[step].fit.path)
        order = {"data": data, "model": fits["base"] / "model", "statistics": fits["statistics"] / STATISTICS}
        ours: dict[float, float] = {}
        theirs: dict[float, float] = {}
        working: list[float] = []

        def job(alpha: float, batch: int) -> float:
            seconds, found = timed(
                apart, "alpha_job", order | {"decoding": DECODING, "alpha": alpha, "batch": batch}
            )
            theirs[alpha] = found["rouge1"]
            working.append(found["seconds"] / seconds)
            return seconds

        def sweep() -> float:
            shutil.rmtree(out, ignore_errors=True)
            shutil.copytree(made, out)
            seconds, outcome = timed(raycap.sweep, JOB, data=data, out=out)
            for row in parquet.read_table(outcome["sweep"]["results"]).to_pylist():
                ours[json.loads(str(row["captions.dmmcs.alpha"]))] = row["score"]
            return len(ALPHAS) * IMAGES / seconds

        batch = min((16, 32), key=lambda size: job(ALPHAS[0], size))
        sides = {
            "raycap": sweep,
            "peer": lambda: 2 * IMAGES / sum(job(alpha, batch) for alpha in ALPHAS[3::9]),
        }
        result = in_turns(sides, repeats, "captions_per_second")
    if (difference := max(abs(ours[alpha] - score) for alpha, score in theirs.items())) > 2e-3:
        raise AssertionError(f"The sides' ROUGE-1 differ by {difference:.1e}.")
    return result | {
        "ratio_without_the_peers_imports": round(result["ratio"] * statistics.median(working), 2),
        "rouge1": {alpha: {"raycap": ours[alpha], "peer": score} for alpha, score in theirs.items()},
        "peer_batch_size": batch,
        "images": IMAGES,
        "inputs": SOURCE,
    }
