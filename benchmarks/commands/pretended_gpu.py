"""`raycap predict` on Ray, with pretended GPUs, and with 30 ms added to each write.

`ratio` is the share of the time between the first and the last batch in which the device is busy: the lower
of a tagger's and of a tower's that feeds a captioner. Both decode real files, so their devices are no faster
than one spare core. The rows for scale take files of 16 pixels.
"""

import json
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
from PIL import Image

import raycap
from benchmarks.commands.pretended_steps import LOG, slow_down_writes

MILLION = 1_000_000
_STEPS = "benchmarks.commands.pretended_steps"


def tagger(size: int, images_a_second: float, batch: int = 256) -> dict[str, Any]:
    pace = {"images_a_second": images_a_second, "images_a_batch": batch}
    return {
        "pixels": {"use": "decode", "size": size},
        "scores": {"use": f"{_STEPS}:Tagger", "images": "pixels", **pace},
        "concepts": {"use": "threshold", "scores": "scores", "value": 0.5},
    }


# At the rates of InstructBLIP-XL's parts on an H100.
CAPTIONER = {
    "pixels": {"use": "decode", "size": 224},
    "vision": {"use": f"{_STEPS}:Tower", "images": "pixels", "images_a_second": 920, "images_a_batch": 128},
    "captions": {
        "use": f"{_STEPS}:Captioner",
        "features": "vision",
        "images_a_second": 417,
        "images_a_batch": 128,
    },
}


class Race:
    def __init__(self, folder: Path) -> None:
        from benchmarks.common.inputs import Inputs

        self.folder, self.inputs = folder, Inputs(folder)
        self.real = [each.file for each in self.inputs.examples]
        self.tiny = [folder / f"tiny{number}.jpg" for number in range(len(self.real))]
        for real, tiny in zip(self.real, self.tiny, strict=True):
            Image.open(real).convert("L").resize((16, 16)).save(tiny)

    def predict(
        self, steps: dict[str, Any], files: list[Path], images: int, devices: int = 1
    ) -> dict[str, Any]:
        from benchmarks.common.timing import apart

        own = Path(mkdtemp(dir=self.folder))
        data = self.inputs.corpus({"train": 2, "valid": 2, "test": 2})
        raycap.run({"device": "cpu", "steps": steps}, data=data, out=own / "run", progress=False)
        (own / "images").mkdir()
        for number in range(images):
            os.link(files[number % len(files)], own / f"images/image_{number}.jpg")
        driver = apart("commands.pretended_gpu", [own, devices], **{LOG: str(own / "batches")})
        began, ended, used = np.loadtxt(own / "batches", ndmin=2).T
        span, written = (
            ended.max() - began.min(),
            (each.stat().st_size for each in (own / "out").rglob("*.*")),
        )
        return {
            "images": images,
            "busy": round((ended - began).sum() / span / devices, 3),
            "images_per_second": round(images / span, 1),
            "bytes_written_an_image": round(sum(written) / images),
            **(
                {"worker_cpu_microseconds_an_image": round(np.ptp(used) / images * 1e6)}
                if devices == 1
                else {}
            ),
            **driver,
        }


def measure() -> dict[str, Any]:
    from benchmarks.common.inputs import SOURCE

    with TemporaryDirectory() as folder:
        race = Race(Path(folder))
        rows = {
            "tagger": race.predict(tagger(224, 500), race.real, 8192),
            "captioner": race.predict(CAPTIONER, race.real, 4096),
            "one_device": race.predict(tagger(16, 256, 128), race.tiny, 5120),
            "eight_devices": race.predict(tagger(16, 256, 128), race.tiny, 8 * 10_240, devices=8),
            "million": race.predict(tagger(16, 24_000, 512), race.tiny, MILLION),
        }
    rates = [rows[name]["images_per_second"] for name in ("eight_devices", "one_device")]
    return {
        "ratio": min(rows["tagger"]["busy"], rows["captioner"]["busy"]),
        "eight_devices_over_one": round(rates[0] / rates[1], 2),
        "driver_cpu_seconds_for_a_million": rows["million"]["driver_cpu_seconds"],
        "rows": rows,
        "inputs": SOURCE,
    }


def _drive(folder: str, devices: int) -> dict[str, float]:
    """The driver's CPU seconds are those of its whole process, with its imports and Ray's start."""
    from raycap.engine.cluster.runtime import embedded_ray
    from raycap.engine.local import cores

    slow_down_writes()
    began = time.monotonic()
    with embedded_ray(devices + cores(), devices):
        raycap.predict(f"{folder}/run", f"{folder}/images", out=f"{folder}/out", progress=False)
    return {
        "seconds": round(time.monotonic() - began, 1),
        "driver_cpu_seconds": round(time.process_time(), 1),
    }


if __name__ == "__main__":
    print(json.dumps(_drive(*json.loads(sys.argv[1]))))
