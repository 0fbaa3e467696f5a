"""`findings_f1`: how far two texts report the same findings."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

import numpy as np

from raycap.metrics.findings.reader import FindingReader, Statement
from raycap.metrics.overlap import REMEMBERED_TEXTS
from raycap.metrics.scorer import Scorer


class FindingsF1(Scorer):
    """A finding that is denied counts as one that is not mentioned. Two texts that report none agree."""

    def __init__(self, findings: Iterable[str]) -> None:
        read = FindingReader(findings)
        self.reported_in = lru_cache(REMEMBERED_TEXTS)(lambda text: _reported(read(text)))

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        pairs = zip(map(self.reported_in, captions), map(self.reported_in, references), strict=True)
        return np.array([[_f1(own, true) for own, true in pairs]])


def _reported(statements: Collection[Statement]) -> list[Statement]:
    """An impression often repeats a finding with no side, or with a doubt. The fuller statement stands."""
    stated = [each for each in statements if each.certainty != "absent"]
    sided = {each.finding for each in stated if each.side}
    sure = {(each.finding, each.side) for each in stated if each.certainty == "present"}
    return [
        each
        for each in stated
        if (each.side or each.finding not in sided)
        and (each.certainty == "present" or (each.finding, each.side) not in sure)
    ]


def _f1(own: Sequence[Statement], true: Sequence[Statement]) -> float:
    if not (own and true):
        return float(not own and not true)
    credits = [[_credit(each, other) for other in true] for each in own]
    precision = sum(map(max, credits)) / len(own)
    recall = sum(map(max, zip(*credits, strict=True))) / len(true)
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def _credit(one: Statement, other: Statement) -> float:
    """Nothing for another finding or the other side. Each way in which one says less halves it."""
    shorter, longer = sorted((one.finding, other.finding), key=len)
    is_a_kind = f" {longer}".endswith(f" {shorter}") or longer.startswith(f"{shorter} of ")
    if not is_a_kind or {one.side, other.side} == {"left", "right"}:
        return 0.0
    return float(0.5 ** sum(own != true for own, true in zip(one, other, strict=True)))
