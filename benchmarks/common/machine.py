"""The hardware and versions that a result is recorded with."""

import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0))
_PACKAGES = (
    "ctranslate2",
    "deepspeed",
    "numpy",
    "onnxruntime",
    "pillow",
    "ray",
    "timm",
    "torch",
    "transformers",
)
_INSTRUCTIONS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8")


def machine(gpu: bool = False) -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text()
    named = re.search(r"model name\s*: (.*)", described)
    about = {
        "cpu": named[1] if named else platform.machine(),
        "instructions": [name for name in _INSTRUCTIONS if name in described.split()],
        "cores": CORES,
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "python": platform.python_version(),
        **{name: each.version for name in _PACKAGES for each in distributions(name=name)},
    }
    if gpu:
        import torch

        about |= {"gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
    return about
