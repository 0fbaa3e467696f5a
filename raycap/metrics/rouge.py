"""ROUGE-1 and ROUGE-L, after the challenge's preprocessing. They equal rouge-score's, without stemming."""

import re
import string
from collections.abc import Sequence

import numpy as np

from raycap.metrics.overlap import Overlap, f_measure
from raycap.metrics.scorer import Scorer

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_DIGITS = re.compile(r"\d+")
_WORD = re.compile(r"[a-z]+")

Occurrence = str | tuple[str, int]


def preprocess(caption: str) -> str:
    return _DIGITS.sub("number", caption.lower()).translate(_NO_PUNCTUATION)


def words_of(caption: str) -> list[str]:
    return _WORD.findall(preprocess(caption))


def occurrences_of(caption: str) -> frozenset[Occurrence]:
    """A word's repeats are numbered, so the intersection of two sets is ROUGE's clipped count."""
    counts: dict[str, int] = {}
    items: list[Occurrence] = []
    for word in words_of(caption):
        counts[word] = count = counts.get(word, 0) + 1
        items.append(word if count == 1 else (word, count))
    return frozenset(items)


def _common_length(one: Sequence[str], other: Sequence[str]) -> int:
    """The longest common subsequence. One integer holds a row of the usual table, a bit for each word."""
    places: dict[str, int] = {}
    for index, word in enumerate(one):
        places[word] = places.get(word, 0) | 1 << index
    row = full = (1 << len(one)) - 1
    for word in other:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & full
    return len(one) - row.bit_count()


class Rouge1(Overlap):
    def __init__(self) -> None:
        super().__init__(occurrences_of)


class RougeL(Scorer):
    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        words = {text: words_of(text) for text in {*captions, *references}}
        pairs = ((words[own], words[true]) for own, true in zip(captions, references, strict=True))
        counts = np.array([(_common_length(own, true), len(own), len(true)) for own, true in pairs])
        return f_measure(*counts.reshape(-1, 3).T)[None]


def rouge1(predicted: Sequence[str], gold: Sequence[str]) -> np.ndarray:
    return _with_empty(Rouge1(), predicted, gold)


def rouge_l(predicted: Sequence[str], gold: Sequence[str]) -> np.ndarray:
    return _with_empty(RougeL(), predicted, gold)


def _with_empty(scorer: Scorer, predicted: Sequence[str], gold: Sequence[str]) -> np.ndarray:
    empty = [not (caption or reference) for caption, reference in zip(predicted, gold, strict=True)]
    return np.where(empty, scorer.both_empty, scorer.score(predicted, gold)[0])
