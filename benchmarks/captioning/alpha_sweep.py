"""`raycap sweep` over DMMCS's alpha, against one process that loops over the alphas with its model loaded.

Both are whole commands that begin with JPEG files, and find the model and the DMMCS statistics made. The peer
keeps the encoder's output, as raycap does. raycap also stores every caption, and writes a report.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pyarrow import parquet

import raycap
from benchmarks.captioning.quick_model import LENGTH, MODEL, captioning_job, fit_of, order_of
from benchmarks.common.inputs import SOURCE, Inputs
from benchmarks.common.timing import TURNS, apart, in_turns, python, timed
from raycap.steps.captions.dmmcs_statistics import STATISTICS

ALPHAS = [0.1, 0.2, 0.3, 0.4]
DECODING = {"beams": 5, **LENGTH}
IMAGES = 16


def measure(repeats: int = TURNS) -> dict[str, Any]:
    job = captioning_job(
        DECODING | {"dmmcs": {"statistics": "statistics", "tags": "tags"}},
        statistics={"use": "dmmcs_statistics"},
        tags={"use": "gold_concepts"},
    )
    sweep = {"space": {"captions.dmmcs.alpha": ALPHAS}, "maximize": "captions.rouge1"}
    with TemporaryDirectory() as scratch:
        inputs, made, out = Inputs(Path(scratch)), Path(scratch, "made"), Path(scratch, "run")
        raycap.run(job, data=inputs.corpus({"train": 64, "valid": 1}), out=made, progress=False)
        data, plain = inputs.corpus({"train": 64, "valid": IMAGES}), dict[float, float]()
        (file := Path(scratch, "job.yaml")).write_text(json.dumps(job | {"data": str(data), "sweep": sweep}))
        order = {"data": data, "statistics": fit_of(made, "statistics") / STATISTICS, "alphas": ALPHAS}

        def ours() -> float:
            shutil.rmtree(out, ignore_errors=True)
            for step in ("base", "statistics"):
                shutil.copytree(fit := fit_of(made, step), out / fit.relative_to(made))
            return len(ALPHAS) * IMAGES / python("-m", "raycap", "sweep", file, "--out", out)[0]

        def theirs() -> float:
            seconds, scores = timed(apart, "peers.captioning", order_of(made, DECODING) | order)
            plain.update(zip(ALPHAS, scores, strict=True))
            return len(ALPHAS) * IMAGES / seconds

        result = in_turns({"raycap": ours, "peer": theirs}, repeats, "captions_per_second")
        rows = parquet.read_table(out / "sweep/results.parquet").to_pylist()
    if (difference := max(abs(row["score"] - plain[row["captions.dmmcs.alpha"]]) for row in rows)) > 2e-3:
        raise AssertionError(f"The sides' ROUGE-1 differ by {difference:.1e}.")
    return result | {
        "peer": "a loop over the alphas in one process, with transformers' batched generate",
        "largest_difference_of_rouge1": difference,
        "alphas": len(ALPHAS),
        "images": IMAGES,
        "model": MODEL,
        "inputs": SOURCE,
    }
