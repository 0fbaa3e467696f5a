"""Runs one comparison, and prints it with the hardware and versions."""

import argparse
import json
import os
import platform
import sys
from contextlib import redirect_stdout
from importlib import import_module
from importlib.metadata import version
from typing import Any

import cpuinfo
import psutil

NAMES = ("decode", "dmmcs", "metrics", "sweep", "thresholds")


def machine() -> dict[str, Any]:
    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw"),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
        **{package: version(package) for package in ("numpy", "torch", "transformers", "ray")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="`ratio` is raycap's speed over the peer's."
    )
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    with redirect_stdout(sys.stderr):
        measured = import_module(f"benchmarks.{arguments.name}").measure()
    result = {"benchmark": arguments.name, **measured, "machine": machine()}
    print(
        json.dumps(result, indent=1)
        if arguments.json
        else "\n".join(f"{key}: {value}" for key, value in result.items())
    )


main()
