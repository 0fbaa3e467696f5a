"""`raycap run` on a million labelled images, with Ray: how soon work starts, and what the tables take.

`ratio` is 30 seconds over the wait for the first shard that a worker stores, which is of the small splits.
The command is interrupted once the large one has rows too.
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

from benchmarks.common.inputs import SOURCE, Inputs
from benchmarks.common.taggers import draw_taggers, store_taggers, tagging_job
from benchmarks.common.timing import apart

IMAGES = 1_000_000
AIM_SECONDS = 30
BACKBONE, SIZE = "test_resnet", 32
JOB = tagging_job(1, BACKBONE, SIZE)
JOB["steps"]["concepts"] = {"use": "threshold", "scores": "scores", "value": 0.5}
_AWAITED = {"first_shard": "*-rows-*/0*", "first_rows_of_the_million": "threshold-rows-*/000002.parquet"}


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
        seconds = {"first_message": round(time.monotonic() - began, 1)}
        for name, shard in _AWAITED.items():
            while not any(out.glob(f"steps/{shard}")):
                if process.poll() is not None:
                    raise RuntimeError(process.stderr.read())
                time.sleep(0.2)
            seconds[name] = round(time.monotonic() - began, 1)
        process.send_signal(signal.SIGINT)
        print(process.communicate()[1], file=sys.stderr)
    return seconds


def measure() -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        inputs, out, job = Inputs(Path(scratch)), Path(scratch, "run"), Path(scratch, "job.yaml")
        weights = draw_taggers(inputs.folder, 1, inputs.pixels(64, SIZE), BACKBONE)
        data = inputs.corpus({"train": 64, "valid": 64, "test": IMAGES})
        store_taggers(JOB, data, out, weights)
        job.write_text(json.dumps(JOB))
        times, tables = _start(job, data, out), apart("commands.million", data)
    return {
        "ratio": round(AIM_SECONDS / times["first_shard"], 2),
        "seconds_until": times,
        "table_bytes_an_image": round(tables / IMAGES),
        "inputs": SOURCE,
        "model": f"{BACKBONE} at {SIZE} pixels, random weights",
    }


if __name__ == "__main__":
    print(_table_bytes(json.loads(sys.argv[1])))
