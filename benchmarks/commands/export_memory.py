"""The peak host memory of `raycap export`, for SmolVLM made deeper: over 1 GB of random bf16 weights."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import raycap
from raycap.corpus.phantoms import write_phantoms

MODEL, LAYERS = "HuggingFaceTB/SmolVLM-256M-Instruct", 120


def trained_run(folder: Path) -> Path:
    config = AutoConfig.from_pretrained(MODEL)
    config.text_config.num_hidden_layers = LAYERS
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.view(-1, weight.shape[-1]).copy_(0.02 * torch.randn(weight.shape[-1]))
    model.save_pretrained(folder / "model")
    AutoProcessor.from_pretrained(MODEL).save_pretrained(folder / "model")
    write_phantoms(folder / "data", {"train": 2, "valid": 1, "test": 1})
    steps = {
        "pixels": {"use": "decode", "size": 64},
        "base": {"use": "vlm", "model": str(folder / "model"), "tile": 64},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
        "captioner": {
            "use": "train_captioner",
            "features": "vision",
            "train": {"epochs": 1, "batch_size": 2},
            "resources": {"workers": 1},
        },
        "captions": {
            "use": "caption",
            "model": "captioner",
            "features": "vision",
            "beams": 1,
            "max_tokens": 2,
        },
    }
    raycap.run({"device": "cpu", "data": str(folder / "data"), "steps": steps}, out=folder / "run")
    return folder / "run"


def peaks(run: Path, out: Path, *options: str) -> dict[str, float]:
    """`own_gb` leaves out pages mapped from files, which the system takes back when it needs room."""
    command = [sys.executable, "-m", "raycap", "export", str(run), "--out", str(out), *options]
    own = whole = 0
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            with suppress(OSError, KeyError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                size = {name: int(kb) for name, kb in re.findall(r"(\w+):\s+(\d+) kB", status)}
                own, whole = max(own, size["RssAnon"] + size["RssShmem"]), size["VmHWM"]
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"own_gb": round(own / 2**20, 2), "with_mapped_files_gb": round(whole / 2**20, 2)}


def measure() -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        run = trained_run(folder := Path(scratch))
        size = sum(file.stat().st_size for file in (folder / "model").glob("*.safetensors"))
        return {
            "checkpoint_gb": round(size / 2**30, 2),
            "adapter": peaks(run, folder / "adapter", "--adapter"),
            "merged": peaks(run, folder / "merged"),
        }
