"""The main job, `jobs/instructblip.yaml`, on Ray from files to submissions, with random weights.

It has no peer. It shows that the job runs at full size, and where its time goes. Then it times the whole
command `raycap predict` with that run.
"""

import gc
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import BlipImageProcessor, InstructBlipProcessor

import raycap
from benchmarks.common.inputs import SOURCE, Inputs
from benchmarks.common.timing import python, timed
from benchmarks.common.xl import FULL, ON_CPUS, QUERIES, Scale, instructblip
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


def _predicted(run: Path, files: Path, device: str) -> dict[str, Any]:
    out, images = run.with_name("predicted"), len(list(files.iterdir()))
    seconds, _ = python("-m", "raycap", "predict", run, files, "--out", out, "--device", device)
    written = sum(each.stat().st_size for each in out.rglob("*") if each.is_file())
    return {"images": images, "seconds": round(seconds, 1), "bytes_written_an_image": round(written / images)}


def measure(device: Device | None = None) -> dict[str, Any]:
    scale, unit = (FULL, 256) if device else (ON_CPUS, 8)
    where, new = ("cuda", 8192) if device else ("cpu", 2 * unit)
    counts = {"train": 4 * unit, "valid": unit, "test": 4 * unit}
    with TemporaryDirectory() as scratch:
        inputs, model, out = Inputs(Path(scratch)), Path(scratch, "model"), Path(scratch, "run")
        save_model(scale, [each.caption for each in inputs.examples], device or Device.choose(False), model)
        gc.collect()
        torch.cuda.empty_cache()
        overrides = {
            "device": where,
            "base.model": str(model),
            "tagger.backbone": "efficientnet_b0",
            "tagger.pretrained": False,
            "tagger.train.epochs": 1,
            "captioner.train.epochs": 1,
            # Random weights never end a caption, and the job's own limit is far above a real one's length.
            "captions.max_tokens": 40,
        }
        seconds, _ = timed(
            raycap.run, "instructblip", data=inputs.corpus(counts), out=out, overrides=overrides
        )
        return {
            "seconds": round(seconds),
            "seconds_by_step": _seconds(out),
            "predict": _predicted(out, inputs.corpus({"test": new}) / "test", where),
            "images": counts,
            "inputs": SOURCE,
            "model": str(scale),
        }
