"""Clocks, turns, and sides that run in a process of their own."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from benchmarks.common.usage import Usage, counting

T = TypeVar("T")

TURNS = 5
"""For each side. A result with fewer is not recorded."""
_counted: list[Usage] = []
"""What `timed` has counted in the current turn."""


def timed(work: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    _await_gpu()
    earlier = len(_counted)
    with counting() as usage:
        result = work(*arguments, **options)
        _await_gpu()
    _counted[earlier:] = [usage]  # It includes whatever the work timed itself.
    return usage.wall, result


def _await_gpu() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def in_turns(sides: Mapping[str, Callable[[], float]], repeats: int, unit: str) -> dict[str, Any]:
    """Each side returns its rate. `raycap` is compared with `peer`, and under `against` with any others.

    Every other turn goes backward, so that a drift in the machine's speed favours no side. `ratio` is by the
    clock, and holds only if `cores_of_other_work` is near 0. `by_cpu_seconds` depends far less on that.
    """
    rates, used = _turns(sides, repeats, unit)
    result = _against(rates) | {unit: medians(rates), "repeats": rates}
    if not all(usage.cpu for each in used.values() for usage in each):
        return result
    for_a_core = {
        name: [rate * usage.wall / usage.cpu for rate, usage in zip(rates[name], used[name], strict=True)]
        for name in sides
    }
    whole = sum((usage for each in used.values() for usage in each), Usage())
    return result | {
        "by_cpu_seconds": _against(for_a_core)
        | {unit: {name: float(f"{rate:.4g}") for name, rate in medians(for_a_core).items()}},
        "wall_seconds": {name: [round(usage.wall, 2) for usage in each] for name, each in used.items()},
        "cpu_seconds": {name: [round(usage.cpu, 2) for usage in each] for name, each in used.items()},
        "cores_of_other_work": round(whole.others / whole.wall, 2),
        "load_average": round(os.getloadavg()[0], 1),
    }


def lowest_of(rows: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """For a benchmark of several comparisons. Its own ratio is that of the one that raycap does worst in."""
    worst = min(rows.values(), key=lambda row: row["ratio"])
    return {key: worst[key] for key in ("ratio", "spread", "verdict")} | {"rows": dict(rows)}


def _against(rates: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    others = {
        name: compared(rates["raycap"], rates[name]) for name in rates if name not in ("raycap", "peer")
    }
    return compared(rates["raycap"], rates["peer"]) | ({"against": others} if others else {})


def take_turns(sides: Mapping[str, Callable[[], float]], repeats: int, unit: str) -> dict[str, list[float]]:
    return _turns(sides, repeats, unit)[0]


def _turns(
    sides: Mapping[str, Callable[[], float]], repeats: int, unit: str
) -> tuple[dict[str, list[float]], dict[str, list[Usage]]]:
    rates: dict[str, list[float]] = {name: [] for name in sides}
    used: dict[str, list[Usage]] = {name: [] for name in sides}
    for turn in range(repeats):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            _counted.clear()
            rates[name].append(float(f"{sides[name]():.5g}"))
            used[name].append(usage := sum(_counted, Usage()))
            print(f"{name}: {rates[name][-1]} {unit}, {usage.cpu:.2f} CPU seconds", file=sys.stderr)
    return rates, used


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
