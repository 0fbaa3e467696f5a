"""Sets a fast path beside its plain reference, for the result and for the time."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch

from raycap.checkup.findings import Finding

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_WARM_UPS, _REPEATS = 2, 3
# Below this, a fast path is slower by more than the noise of so short a timing.
_SLOWER = 0.8


def seconds_of(work: Callable[[], object]) -> float:
    """The median, once kernels are compiled and graphs recorded."""
    times = []
    for _ in range(_WARM_UPS + _REPEATS):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return median(times[_WARM_UPS:])


def relative_error(found: Any, expected: Any) -> float:
    found, expected = (
        (each if torch.is_tensor(each) else torch.from_numpy(np.asarray(each))).float()
        for each in (found, expected)
    )
    return float((found - expected).norm() / expected.norm())


def compared(fast: Callable[[], Any], plain: Callable[[], Any], reference: str, tolerance: float) -> Finding:
    """The results are those of warm calls, which is when a graph is replayed."""
    fast_seconds, plain_seconds = seconds_of(fast), seconds_of(plain)
    error, speed_up = relative_error(fast(), plain()), plain_seconds / fast_seconds
    figures = {
        "error": error if np.isfinite(error) else None,
        "tolerance": tolerance,
        "seconds": fast_seconds,
        "plain_seconds": plain_seconds,
        "speed_up": speed_up,
    }
    if not error <= tolerance:
        return Finding("failed", f"differs from {reference} by {error:.1e}, above {tolerance:.0e}", figures)
    detail = f"{speed_up:.2f}x the speed of {reference}, error {error:.1e}"
    return Finding("ok" if speed_up >= _SLOWER else "warning", detail, figures)
