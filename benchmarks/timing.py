"""Clocks, turns, and sides that run in a process of their own."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

TURNS = 5
"""For each side. A result with fewer is not recorded."""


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
    """Each side returns its rate. `raycap` is compared with `peer`, and under `against` with any others.

    Every other turn goes backward, so that a drift in the machine's speed favours no side.
    """
    rates = take_turns(sides, repeats, unit)
    others = {
        name: compared(rates["raycap"], rates[name]) for name in sides if name not in ("raycap", "peer")
    }
    return {
        **compared(rates["raycap"], rates["peer"]),
        **({"against": others} if others else {}),
        unit: medians(rates),
        "repeats": rates,
    }


def take_turns(sides: Mapping[str, Callable[[], float]], repeats: int, unit: str) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(repeats):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            rates[name].append(float(f"{sides[name]():.5g}"))
            print(f"{name}: {rates[name][-1]} {unit}", file=sys.stderr)
    return rates


def medians(rates: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in rates.items()}


def compared(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, Any]:
    """The median and the range of the turns' own ratios. It is a tie if that range holds 1."""
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    lowest, highest = min(ratios), max(ratios)
    return {
        "ratio": round(statistics.median(ratios), 2),
        "spread": [round(lowest, 2), round(highest, 2)],
        "verdict": "faster" if lowest > 1 else "slower" if highest < 1 else "tie",
    }


def python(*arguments: object, **variables: str) -> tuple[float, str]:
    """A whole command's seconds, from the interpreter's start to its exit, and what it printed."""
    command = [sys.executable, *map(str, arguments)]
    seconds, done = timed(
        subprocess.run, command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True
    )
    return seconds, done.stdout


def apart(module: str, order: Any, **variables: str) -> Any:
    """Runs a module of this package on `order`. The last line that it prints is its answer, in JSON."""
    _, printed = python("-m", f"benchmarks.{module}", json.dumps(order, default=str), **variables)
    return json.loads(printed.splitlines()[-1])
