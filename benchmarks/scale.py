"""A whole tagging job with a trivial model, on 10,000 images and on 100,000: its time and its memory.

`ratio` is the rate for the images from 10,000 to 100,000, over that from 1,000 to 10,000: 1 is linear growth.
Each job is a process of its own, with its work on Ray.
The driver's tables are what it has added once the corpus is open.
"""

import json
import sys
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any

import psutil

from benchmarks.inputs import SOURCE, Inputs
from benchmarks.taggers import draw_taggers, store_taggers, tagging_job
from benchmarks.timing import apart, timed

COUNTS = (1_000, 10_000, 100_000)
BACKBONE = "test_resnet"
SIZE = 32
JOB = tagging_job(1, BACKBONE, SIZE)
JOB["steps"]["concepts"] = {"use": "threshold", "scores": "scores", "value": 0.5}
_MB = 2**20
_LOOK_SECONDS = 0.25


def _watch(peaks: dict[str, int], done: Event) -> None:
    """The peak of each kind of process, by the kernel's own high-water mark."""
    driver = psutil.Process()
    while not done.wait(_LOOK_SECONDS):
        for process in (driver, *driver.children(recursive=True)):
            with suppress(psutil.Error, OSError, IndexError):
                title, status = " ".join(process.cmdline()), Path(f"/proc/{process.pid}/status").read_text()
                kinds = {
                    "driver": process is driver,
                    "actor": "_Writer" in title,
                    "task": "(_write_warm)" in title,
                }
                kinds |= {"ray_head": process.name() == "gcs_server"}
                for kind in filter(kinds.get, kinds):
                    peaks[kind] = max(peaks[kind], int(status.split("VmHWM:")[1].split()[0]) * 1024)


def _job(data: str, out: str) -> dict[str, Any]:
    from raycap.api.run import run
    from raycap.corpus.layouts.discover import open_corpus

    before, corpus = psutil.Process().memory_info().rss, open_corpus(data)
    tables, peaks, done = psutil.Process().memory_info().rss - before, defaultdict[str, int](int), Event()
    del corpus
    Thread(target=_watch, args=(peaks, done), daemon=True).start()
    cpu = time.process_time()
    seconds, _ = timed(run, JOB, data=data, out=out, address="local")
    time.sleep(2 * _LOOK_SECONDS)
    done.set()
    steps = json.loads(Path(out, "run.json").read_text())["steps"]
    records = {
        name: Path(out, "steps", each["rows"]["test"], "result.json")
        for name, each in steps.items()
        if each["rows"]
    }
    taken = {name: json.loads(file.read_text())["seconds"] for name, file in records.items()}
    return {
        "seconds": round(seconds, 1),
        "seconds_by_step": taken,
        "driver_cpu_seconds": round(time.process_time() - cpu, 1),
        "tables_mb": tables // _MB,
        "peak_mb": {kind: peak // _MB for kind, peak in peaks.items()},
    }


def measure() -> dict[str, Any]:
    runs = {}
    with TemporaryDirectory() as scratch:
        inputs = Inputs(Path(scratch))
        weights = draw_taggers(inputs.folder, 1, inputs.pixels(64, SIZE), BACKBONE)
        for count in COUNTS:
            data, out = inputs.corpus({"train": 64, "valid": 64, "test": count}), f"{scratch}/run{count}"
            store_taggers(JOB, data, out, weights)
            runs[count] = apart("scale", {"data": data, "out": out})
    _, small, large = (
        run["peak_mb"] | {"driver_without_tables": run["peak_mb"]["driver"] - run["tables_mb"]}
        for run in runs.values()
    )
    rates = [
        (more - less) / (runs[more]["seconds"] - runs[less]["seconds"]) for less, more in pairwise(COUNTS)
    ]
    return {
        "ratio": round(rates[1] / rates[0], 2),
        "memory_growth_percent": {
            kind: round(100 * (large[kind] / small[kind] - 1)) for kind in small if kind in large
        },
        "runs": runs,
        "inputs": SOURCE,
        "model": f"{BACKBONE} at {SIZE} pixels, random weights",
    }


if __name__ == "__main__":
    print(json.dumps(_job(**json.loads(sys.argv[1]))))
