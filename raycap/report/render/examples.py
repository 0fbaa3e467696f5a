"""Chooses a task's examples, and marks where prediction and gold agree."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from raycap.explain.regions import Region
from raycap.report.render.pictures import Picture
from raycap.retrieval.neighbours import Neighbour

EACH_END = 4
_TYPICAL = 2
_CONCEPTS = 20
_CHARACTERS = 500
_WORD = re.compile(r"(\w+)")


class Piece(NamedTuple):
    """A word or a concept."""

    text: str
    shared: bool


class Example(NamedTuple):
    id: str
    score: float | None
    picture: Picture
    gold: list[Piece] | None
    predicted: list[Piece]
    neighbours: list[tuple[Neighbour, Picture]]
    regions: list[Region]


class Gallery(NamedTuple):
    task: str
    step: str
    split: str
    metric: str | None
    groups: dict[str, list[Example]]
    neighbours_from: str | None
    regions_from: str | None


def choose(gold: Mapping[str, Sequence[str]], scores: np.ndarray) -> dict[str, list[str]]:
    """`scores` are in the order of `gold`. No image comes twice.

    Among equal scores, gold that has not been shown goes first, and then the longest, which shows the most.
    """
    ids, seen = list(gold), Counter[Hashable]()

    def place(row: int) -> tuple[float, int, int]:
        label = gold[ids[row]]
        seen[alike := (scores[row], label if isinstance(label, str) else frozenset(label))] += 1
        return -scores[row], seen[alike], -len(label)

    counted = sorted(np.flatnonzero(np.isfinite(scores)).tolist(), key=place)
    best = counted[: min(EACH_END, -(-len(counted) // 2))]
    rest = counted[len(best) :]
    worst = sorted(rest, key=lambda row: scores[row])[:EACH_END]
    rest = [row for row in rest if row not in worst]
    middle = max(0, len(rest) - _TYPICAL) // 2
    groups = {"Best": best, "Near the median": rest[middle : middle + _TYPICAL], "Worst": worst}
    return {title: [ids[row] for row in rows] for title, rows in groups.items() if rows}


def clipped(text: str, length: int = _CHARACTERS) -> str:
    return text if len(text) <= length else f"{text[: length - 1].rstrip()}…"


def words(text: str, other: str) -> list[Piece]:
    theirs, parts = set(_WORD.findall(other.lower())), _WORD.split(clipped(text))
    shared = [part.lower() in theirs for part in parts]
    # Words are at the odd places. The gap between two shared ones joins them into a phrase.
    for place in range(2, len(parts) - 1, 2):
        shared[place] = len(parts[place]) <= 2 and shared[place - 1] and shared[place + 1]
    runs = groupby(zip(parts, shared, strict=True), key=lambda pair: pair[1])
    return [Piece(joined, both) for both, run in runs if (joined := "".join(part for part, _ in run))]


def concepts(cuis: Sequence[str], other: Sequence[str], names: Mapping[str, str]) -> list[Piece]:
    pieces = [Piece(clipped(names.get(cui, cui), 80), cui in other) for cui in cuis[:_CONCEPTS]]
    return pieces + ([Piece(f"and {len(cuis) - _CONCEPTS} more", False)] if cuis[_CONCEPTS:] else [])
