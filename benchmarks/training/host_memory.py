"""The estimate of a training worker's host memory, against its peak on Ray, for three sizes of model."""

import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any

import psutil

import raycap
from benchmarks.commands.job import save_model
from benchmarks.common.inputs import SOURCE, Inputs
from benchmarks.common.xl import Scale
from raycap.engine.cluster.runtime import embedded_ray
from raycap.models.devices import Device

CASES = ((Scale(4, 3), "full"), (Scale(2, 3), "aueb"), (Scale(2, 1), "lora"))
COUNTS = {"train": 12, "valid": 4, "test": 1}
_SAMPLE_SECONDS = 0.02


@contextmanager
def _training_peaks() -> Iterator[dict[str, int]]:
    """`own` leaves out pages mapped from files, which the system takes back when it needs room."""
    peaks, done = {"own": 0, "with_mapped_files": 0}, Event()

    def watch() -> None:
        while not done.wait(0.5):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError, KeyError):
                    while "RayTrainWorker" in " ".join(child.cmdline()) and not done.wait(_SAMPLE_SECONDS):
                        status = Path(f"/proc/{child.pid}/status").read_text()
                        size = {name: 1024 * int(kb) for name, kb in re.findall(r"(\w+):\s+(\d+) kB", status)}
                        peaks["own"] = max(peaks["own"], size["RssAnon"] + size["RssShmem"])
                        peaks["with_mapped_files"] = size["VmHWM"]

    (thread := Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def _case(inputs: Inputs, scale: Scale, recipe: str) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        save_model(
            scale, [each.caption for each in inputs.examples], Device.choose(False), Path(scratch, "model")
        )
        gc.collect()
        trained = {"use": "train_captioner", "features": "vision", "recipe": recipe}
        steps = {
            "pixels": {"use": "decode"},
            "base": {"use": "instructblip", "model": f"{scratch}/model"},
            "vision": {
                "use": "vision_tokens",
                "model": "base",
                "images": "pixels",
                "resources": {"workers": 1},
            },
            "captioner": trained | {"train": {"epochs": 2, "batch_size": 4}},
        }
        job, out = {"device": "cpu", "data": str(inputs.corpus(COUNTS)), "steps": steps}, Path(scratch, "run")
        estimate = raycap.run(job, out=out, dry_run=True)["steps"][-1]["estimate"]
        with _training_peaks() as peaks:
            raycap.run(job, out=out)
    case = {
        "model": str(scale),
        "recipe": recipe,
        "weights": estimate["weights"],
        "trained_weights": estimate["trained_weights"],
        "estimate_gb": round(estimate["host_memory"] / 2**30, 2),
        "peak_gb": round(peaks["own"] / 2**30, 2),
        "peak_with_mapped_files_gb": round(peaks["with_mapped_files"] / 2**30, 2),
        "error": round(estimate["host_memory"] / peaks["own"] - 1, 3),
    }
    print(case, file=sys.stderr)
    return case


def measure() -> dict[str, Any]:
    with TemporaryDirectory() as scratch, embedded_ray():
        inputs = Inputs(Path(scratch))
        cases = [_case(inputs, *each) for each in CASES]
    return {"largest_error": max(abs(each["error"]) for each in cases), "cases": cases, "inputs": SOURCE}
