"""What `caption` and `alpha-sweep` share: the model of jobs/quick.yaml before training, and its job."""

import json
from pathlib import Path
from typing import Any

from raycap.captions.generate import generate_options
from raycap.captions.settings import DEFAULT_PROMPT
from raycap.decoding.settings import Decoding

MODEL = "InstructBLIP of DINOv2-small and Flan-T5-small, with an untrained Q-Former"
LENGTH = {"min_tokens": 32, "max_tokens": 32}
"""An untrained model has no length of its own."""


def captioning_job(decoding: dict[str, Any], **steps: Any) -> dict[str, Any]:
    return {
        "device": "cpu",
        "steps": {
            "pixels": {"use": "decode"},
            "base": {"use": "assemble_instructblip"},
            "vision": {"use": "vision_tokens", "model": "base", "images": "pixels", "dtype": "float32"},
            **steps,
            "captions": {"use": "caption", "model": "base", "features": "vision", **decoding},
        },
    }


def fit_of(run: Path, step: str) -> Path:
    return run / "steps" / str(json.loads((run / "run.json").read_text())["steps"][step]["fit"])


def order_of(run: Path, decoding: dict[str, Any]) -> dict[str, Any]:
    """For the peer, which loads the run's model."""
    options = generate_options(Decoding(**decoding))
    return {"model": fit_of(run, "base") / "model", "prompt": DEFAULT_PROMPT, "options": options}
