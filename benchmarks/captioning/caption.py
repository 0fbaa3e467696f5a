"""`raycap predict` from JPEG files to captions, against a script with batched `generate`.

Both are whole commands in fp32, with the decoding settings of jobs/quick.yaml.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import raycap
from benchmarks.captioning.quick_model import LENGTH, MODEL, captioning_job, order_of
from benchmarks.common.inputs import SOURCE, Inputs
from benchmarks.common.timing import TURNS, apart, in_turns, python, timed
from raycap.corpus.tables.labels import read_captions

DECODING = {"beams": 3, "repetition_penalty": 1.5, "no_repeat_ngram": 3, **LENGTH}
IMAGES = 48


def measure(repeats: int = TURNS) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        inputs, run, out = Inputs(Path(scratch)), Path(scratch, "run"), Path(scratch, "predicted")
        raycap.run(captioning_job(DECODING), data=inputs.corpus({"test": 2}), out=run, progress=False)
        images, written = inputs.corpus({"test": IMAGES}) / "test", {}

        def ours() -> float:
            shutil.rmtree(out, ignore_errors=True)
            return IMAGES / python("-m", "raycap", "predict", run, images, "--out", out)[0]

        def theirs() -> float:
            seconds, found = timed(apart, "peers.captioning", order_of(run, DECODING) | {"images": images})
            written.update(found)
            return IMAGES / seconds

        result = in_turns({"raycap": ours, "peer": theirs}, repeats, "images_per_second")
        own = read_captions(out / "captions/submission.csv")
    if (same := sum(own[key] == text for key, text in written.items())) < 0.9 * IMAGES:
        raise AssertionError(f"Only {same} of {IMAGES} captions are the same.")
    return result | {
        "peer": "a script with transformers' batched generate",
        "identical_captions": f"{same} of {IMAGES}",
        "model": MODEL,
        "inputs": SOURCE,
    }
