"""How a stored result was computed, for the corrections of faults that only some runs had."""

import json
from contextlib import suppress
from typing import Any

from raycap.pretrained import Source, config_path
from raycap.steps.core.corrections import Stored

ROUNDED_START = (
    "an earlier raycap began it from weights rounded to bf16, which hid small updates from the model"
)


def placed_on(stored: Stored) -> str:
    """Such as `2 x 1 CPU + 1 GPU`, without any actors beside the workers."""
    return str(stored.result.facts.get("timed", {}).get("on", "")).partition(",")[0]


def ran_in_bf16(stored: Stored) -> bool:
    precision = stored.node.step.precision
    return bool(precision == "bf16" or (precision == "auto" and "GPU" in placed_on(stored)))


def is_published_in_bf16(source: Source | None) -> bool:
    """Rounding such a model to bf16 changed nothing."""
    config = published_config(source)
    return bool(config.get("dtype", config.get("torch_dtype")) == "bfloat16")


def published_config(source: Source | None) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(config_path(source).read_text())) if source else {}
    return {}
