"""Between lists of CUIs and image-by-concept matrices."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from raycap.corpus.columnar.unknown import partly_known, unknown_in


class Gold(NamedTuple):
    present: np.ndarray
    """(images, concepts) bool."""
    sizes: np.ndarray
    """Each image's number of gold concepts, including those that have no column."""
    unknown: np.ndarray | None = None
    """The cells that are known to be neither present nor absent, if there are any."""

    def masked(self, scores: np.ndarray) -> np.ndarray:
        """The scores, with the unknown cells below any threshold worth trying, where they cost nothing."""
        if self.unknown is None:
            return scores
        return np.where(self.unknown, 2 * scores.min(initial=0) - scores.dtype.type(1e-6), scores)


def vocabulary_of(labels: Iterable[Iterable[str]], min_count: int = 1) -> list[str]:
    counts = Counter(cui for cuis in labels for cui in cuis)
    return sorted(cui for cui, count in counts.items() if count >= min_count)


def indices_of(labels: Iterable[Collection[str]], vocabulary: Sequence[str]) -> list[list[int]]:
    """A row's unknown labels stay unknown."""
    column = {cui: index for index, cui in enumerate(vocabulary)}

    def indices(cuis: Iterable[str]) -> list[int]:
        return [column[cui] for cui in cuis if cui in column]

    return [
        partly_known(indices(cuis), indices(unknown)) if (unknown := unknown_in(cuis)) else indices(cuis)
        for cuis in labels
    ]


def counts_of(targets: Sequence[Sequence[int]], concepts: int) -> tuple[np.ndarray, np.ndarray]:
    """For each concept, how many of these rows of indices have it, and for how many it is known."""
    present, unknown = (
        np.bincount(np.fromiter(chain.from_iterable(rows), int), minlength=concepts)
        for rows in (targets, map(unknown_in, targets))
    )
    return present, len(targets) - unknown


def gold_of(labels: Sequence[Sequence[str]], vocabulary: Sequence[str]) -> Gold:
    columns, width = indices_of(labels, vocabulary), len(vocabulary)
    unknown = _marked(rows, width) if any(rows := list(map(unknown_in, columns))) else None
    return Gold(_marked(columns, width), np.array([len(cuis) for cuis in labels], dtype=np.int64), unknown)


def _marked(columns: Sequence[Collection[int]], width: int) -> np.ndarray:
    cells = np.zeros((len(columns), width), dtype=bool)
    rows = np.repeat(np.arange(len(columns)), np.fromiter(map(len, columns), int))
    cells[rows, np.fromiter(chain.from_iterable(columns), int)] = True
    return cells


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
