"""Between lists of CUIs and image-by-concept matrices."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np


class Gold(NamedTuple):
    present: np.ndarray
    """(images, concepts) bool."""
    sizes: np.ndarray
    """Each image's number of gold concepts, including those that have no column."""


def vocabulary_of(labels: Iterable[Iterable[str]], min_count: int = 1) -> list[str]:
    counts = Counter(cui for cuis in labels for cui in cuis)
    return sorted(cui for cui, count in counts.items() if count >= min_count)


def indices_of(labels: Iterable[Iterable[str]], vocabulary: Sequence[str]) -> list[list[int]]:
    column = {cui: index for index, cui in enumerate(vocabulary)}
    return [[column[cui] for cui in cuis if cui in column] for cuis in labels]


def gold_of(labels: Sequence[Sequence[str]], vocabulary: Sequence[str]) -> Gold:
    present = np.zeros((len(labels), len(vocabulary)), dtype=bool)
    columns = indices_of(labels, vocabulary)
    rows = np.repeat(np.arange(len(labels)), np.fromiter(map(len, columns), int))
    present[rows, np.fromiter(chain.from_iterable(columns), int)] = True
    return Gold(present, np.array([len(cuis) for cuis in labels], dtype=np.int64))


def concept_lists(chosen: np.ndarray, scores: np.ndarray, vocabulary: Sequence[str]) -> list[list[str]]:
    """Each image's chosen concepts, highest score first."""
    rows, columns = np.divmod(np.flatnonzero(chosen), max(1, chosen.shape[1]))
    cuis = [vocabulary[column] for column in columns[np.lexsort((-scores[rows, columns], rows))].tolist()]
    return [
        cuis[start:end] for start, end in pairwise(np.searchsorted(rows, range(len(chosen) + 1)).tolist())
    ]


def widened(scores: np.ndarray, own: Sequence[str], vocabulary: Sequence[str]) -> np.ndarray:
    """The scores with a column for each concept of `vocabulary`. One that the model lacks scores 0."""
    if list(own) == list(vocabulary):
        return scores
    wide = np.zeros((len(scores), len(vocabulary)), scores.dtype)
    wide[:, indices_of([own], vocabulary)[0]] = scores
    return wide
