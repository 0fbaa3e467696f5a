"""The main job, `jobs/instructblip.yaml`, on Ray from files to submissions, with random weights.

It has no peer. It shows that the job runs at full size, and where its time goes.
"""

import gc
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import BlipImageProcessor, InstructBlipProcessor

import raycap
from benchmarks.inputs import SOURCE, Inputs
from benchmarks.timing import timed
from benchmarks.xl import FULL, ON_CPUS, QUERIES, Scale, instructblip
from raycap.models.devices import Device


def save_model(scale: Scale, texts: list[str], device: Device, folder: Path) -> None:
    parts = instructblip(scale, texts, device)
    tokenizer = parts.captioner.text.tokenizer
    parts.whole.save_pretrained(folder)
    InstructBlipProcessor(BlipImageProcessor(), tokenizer, tokenizer, QUERIES).save_pretrained(folder)


def _seconds(out: Path) -> dict[str, float]:
    def recorded(result: str | None) -> float:
        return json.loads((out / "steps" / result / "result.json").read_text())["seconds"] if result else 0

    # A step's splits are computed together, and each records the whole time.
    return {
        name: round(recorded(step["fit"]) + max(map(recorded, step["rows"].values()), default=0), 1)
        for name, step in json.loads((out / "run.json").read_text())["steps"].items()
    }


def measure(device: Device | None = None) -> dict[str, Any]:
    scale, unit = (FULL, 256) if device else (ON_CPUS, 8)
    counts = {"train": 4 * unit, "valid": unit, "test": 4 * unit}
    with TemporaryDirectory() as scratch:
        inputs, model, out = Inputs(Path(scratch)), Path(scratch, "model"), Path(scratch, "run")
        save_model(scale, [each.caption for each in inputs.examples], device or Device.choose(False), model)
        gc.collect()
        torch.cuda.empty_cache()
        overrides = {
            "device": "cuda" if device else "cpu",
            "base.model": str(model),
            "tagger.backbone": "efficientnet_b0",
            "tagger.pretrained": False,
            "tagger.train.epochs": 1,
            "captioner.train.epochs": 1,
        }
        seconds, _ = timed(
            raycap.run, "instructblip", data=inputs.corpus(counts), out=out, overrides=overrides
        )
        return {
            "seconds": round(seconds),
            "seconds_by_step": _seconds(out),
            "images": counts,
            "inputs": SOURCE,
            "model": str(scale),
        }
