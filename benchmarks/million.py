"""`raycap run` on a million labelled images, with Ray: how soon work starts, and what the tables take.

The command is interrupted once a worker has stored its first shard. `ratio` is 30 seconds over that wait.
"""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.inputs import SOURCE, Inputs
from benchmarks.scale import BACKBONE, JOB, SIZE
from benchmarks.taggers import draw_taggers, store_taggers
from benchmarks.timing import apart

IMAGES = 1_000_000
AIM_SECONDS = 30


def _table_bytes(data: str) -> int:
    """What stays in memory once the corpus is open, labels included."""
    import pyarrow

    from raycap.corpus.layouts.discover import open_corpus

    before, corpus = psutil.Process().memory_info().rss, open_corpus(data)
    pyarrow.default_memory_pool().release_unused()
    assert len(corpus.labels("test", "captions")) == IMAGES
    return int(psutil.Process().memory_info().rss - before)


def _start(job: Path, data: Path, out: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "raycap", "run", job, "--data", data, "--out", out, "--address", "local"]
    began = time.monotonic()
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        process.stderr.readline()
        said = time.monotonic() - began
        while not any(out.glob("steps/threshold-rows-*/000002.parquet")):
            if process.poll() is not None:
                raise RuntimeError(process.stderr.read())
            time.sleep(0.2)
        stored = time.monotonic() - began
        process.send_signal(signal.SIGINT)
        print(process.communicate()[1], file=sys.stderr)
    return {"seconds_to_the_first_message": round(said, 1), "seconds_to_the_first_rows": round(stored, 1)}


def measure() -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        inputs, out, job = Inputs(Path(scratch)), Path(scratch, "run"), Path(scratch, "job.yaml")
        weights = draw_taggers(inputs.folder, 1, inputs.pixels(64, SIZE), BACKBONE)
        data = inputs.corpus({"train": 64, "valid": 64, "test": IMAGES})
        store_taggers(JOB, data, out, weights)
        job.write_text(json.dumps(JOB))
        times, tables = _start(job, data, out), apart("million", data)
    return times | {
        "ratio": round(AIM_SECONDS / times["seconds_to_the_first_rows"], 2),
        "table_bytes_an_image": round(tables / IMAGES),
        "inputs": SOURCE,
        "model": f"{BACKBONE} at {SIZE} pixels, random weights",
    }


if __name__ == "__main__":
    print(_table_bytes(json.loads(sys.argv[1])))
