"""Ensembles. They work cell by cell, so on whole matrices and on lists of a matrix's cells alike."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

Rule = Literal["union", "intersection", "at_least", "partial_intersection"]

# Weights such as 0.1 and 0.2 must reach a level of 0.3.
_ROUNDING = 1e-6


def tally(members: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """The weighted sum of the members' cells."""
    total = np.zeros(members[0].shape, np.float32)
    for member, weight in zip(members, weights, strict=True):
        if weight:
            total += member if weight == 1 else member * np.float32(weight)
    return total


def blend(scores: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """Soft voting: the weighted mean of the members' scores."""
    return tally(scores, weights) / np.float32(sum(weights))


def vote(
    chosen: Sequence[np.ndarray],
    weights: Sequence[float],
    rule: Rule,
    level: float | None,
    images: np.ndarray,
) -> np.ndarray:
    """Combine the members' choices. `images` numbers each cell's image, and a weight of 0 drops a member.

    `at_least` is AUEB's dual threshold, whose core and border add up to `level` votes or more.
    `partial_intersection` is the intersection, but `at_least` for an image where that is empty.
    """
    voters = [member for member, weight in zip(chosen, weights, strict=True) if weight]
    if rule == "union":
        return np.logical_or.reduce(voters)
    if rule == "intersection":
        return np.logical_and.reduce(voters)
    if level is None:
        raise ValueError(f"{rule} needs a level")
    enough = _reach(chosen, weights, np.float32(level * (1 - _ROUNDING)))
    if rule == "at_least":
        return enough
    core = np.logical_and.reduce(voters)
    has_core = np.bincount(images[core], minlength=images.max(initial=-1) + 1) > 0
    return np.where(has_core[images], core, enough)


def _reach(chosen: Sequence[np.ndarray], weights: Sequence[float], level: np.float32) -> np.ndarray:
    """A few whole votes are counted in bytes, which is several times as fast."""
    if max(sum(weights), level) > min(255, 8 * len(weights)) or any(weight % 1 for weight in weights):
        return tally(chosen, weights) >= level
    total = np.zeros(chosen[0].shape, np.uint8)
    for member, weight in zip(chosen, weights, strict=True):
        # NumPy adds bytes far faster than it multiplies them.
        for _ in range(int(weight)):
            total += member.view(np.uint8)
    return total >= math.ceil(level)
