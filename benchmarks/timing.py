"""Clocks, turns, and sides that run in a process of their own."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def timed(work: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    _await_gpu()
    began = time.perf_counter()
    result = work(*arguments, **options)
    _await_gpu()
    return time.perf_counter() - began, result


def _await_gpu() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def in_turns(sides: Mapping[str, Callable[[], float]], repeats: int, unit: str) -> dict[str, Any]:
    """Each side returns its rate. `ratio` is the median of `raycap` over that of `peer`."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            rates[name].append(round(side(), 3))
            print(f"{name}: {rates[name][-1]} {unit}", file=sys.stderr)
    middle = {name: round(statistics.median(each), 3) for name, each in rates.items()}
    return {"ratio": round(middle["raycap"] / middle["peer"], 2), unit: middle, "repeats": rates}


def apart(module: str, order: Any, **variables: str) -> Any:
    """Runs a module of this package on `order`. The last line that it prints is its answer, in JSON."""
    command = [sys.executable, "-m", f"benchmarks.{module}", json.dumps(order, default=str)]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])
