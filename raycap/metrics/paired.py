"""Whether two systems differ by more than the luck of which patients were drawn."""

from typing import Any

import numpy as np

from raycap.metrics.intervals import bootstrap_interval, by_patient

FLIPS = 10_000
_SIGNS_AT_ONCE = 2**22


def paired_test(a: np.ndarray, b: np.ndarray, patients: np.ndarray | None = None) -> dict[str, Any]:
    """`a` and `b` score the same images. NaN marks one that does not count, and None a lack of any.

    `patients` has a number for each image's patient, whose images are then drawn and swapped together.
    """
    counted = ~(np.isnan(a) | np.isnan(b))
    if not counted.any():
        return dict.fromkeys(("a", "b", "difference", "interval", "p_value")) | {
            "images": 0,
            "patients": None,
        }
    differences = b[counted] - a[counted]
    patients = None if patients is None else patients[counted]
    sums = differences if patients is None else by_patient(differences, patients)[0]
    return {
        "a": float(a[counted].mean()),
        "b": float(b[counted].mean()),
        "difference": float(differences.mean()),
        "interval": bootstrap_interval(differences, patients),
        "p_value": p_value(sums),
        "images": len(differences),
        "patients": None if patients is None else len(sums),
    }


def p_value(differences: np.ndarray) -> float:
    """Two-sided, by swapping the systems in each difference: in every way for few, or else at random."""
    moved = differences[differences != 0]
    observed = abs(moved.sum()) - 1e-9 * np.abs(moved).sum()

    def as_large(swaps: np.ndarray) -> int:
        return int((np.abs(moved.sum() - 2 * (swaps @ moved)) >= observed).sum())

    if (ways := 2 ** len(moved)) <= FLIPS:
        return as_large(np.arange(ways)[:, None] >> np.arange(len(moved)) & 1) / ways
    rng, size = np.random.default_rng(0), max(1, _SIGNS_AT_ONCE // len(moved))
    blocks = (min(size, FLIPS - start) for start in range(0, FLIPS, size))
    hits = sum(as_large(rng.integers(0, 2, (rows, len(moved)), dtype=bool)) for rows in blocks)
    return (hits + 1) / (FLIPS + 1)
