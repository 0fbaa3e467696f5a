"""A threshold for each concept, by coordinate ascent on samples-averaged F1."""

import numpy as np

from raycap.concepts.thresholds import TIE, best_cut, best_threshold, checked, row_counts, threshold_taking
from raycap.metrics.concept_f1 import f1_from_counts

_LEAST_DEPTH = 32
_DEPTH_FOR_EACH_POSITIVE = 8


def per_label_thresholds(
    scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None = None, start: float | None = None
) -> np.ndarray:
    """Starts from the best global threshold, or `start`, and ends when no single threshold can improve.

    It takes what `best_threshold` takes. A threshold may move up or down.
    """
    scores, gold, sizes = checked(scores, gold, sizes)
    first = scores.dtype.type(best_threshold(scores, gold, sizes) if start is None else start)
    thresholds, chosen = np.full(scores.shape[1], first), scores >= first
    images = _Images(row_counts(chosen & gold), row_counts(chosen), sizes)
    image, concept = np.divmod(np.flatnonzero(gold), gold.shape[1])
    positives = np.split(
        image[np.argsort(concept, kind="stable")], np.cumsum(np.bincount(concept, minlength=gold.shape[1]))
    )
    columns = [
        _Column(own, rows, first, sizes) for own, rows in zip(_transposed(scores), positives, strict=False)
    ]
    moved: set[int] = set()
    while improved := [index for index in _promising(columns, images) if columns[index].improve(images)]:
        moved.update(improved)
    for index in moved:
        thresholds[index] = columns[index].threshold()
    return thresholds


class _Images:
    """Each image's correct and predicted concepts under the current thresholds."""

    def __init__(self, hits: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> None:
        self.hits, self.counts, self.sizes = hits, counts, sizes

    def gains(self, rows: np.ndarray, correct: np.ndarray, taken: np.ndarray) -> np.ndarray:
        """What each of these cells adds to its image's F1, all other cells staying as they are."""
        hits, counts, sizes = self.hits[rows] - (correct & taken), self.counts[rows] - taken, self.sizes[rows]
        return 2 * (hits + correct) / (counts + sizes + 1) - f1_from_counts(hits, counts, sizes)


class _Column:
    """One concept's images from the highest score down. A threshold takes the first `taken` of them.

    Only the top of the column is sorted, and more of it whenever a better cut could lie further down.
    """

    def __init__(
        self, scores: np.ndarray, positives: np.ndarray, threshold: float, sizes: np.ndarray
    ) -> None:
        self.scores, self.positives, self.sizes = scores, positives, sizes
        self.taken = int(np.count_nonzero(scores >= threshold))
        self._sort(self.taken + _LEAST_DEPTH + _DEPTH_FOR_EACH_POSITIVE * len(positives))

    def _sort(self, depth: int) -> None:
        place = max(len(self.scores) - depth, 0)
        lowest = np.partition(self.scores, place)[place]
        (rows,) = (self.scores >= lowest).nonzero()
        self.rows = rows[self.scores[rows].argsort()[::-1]]
        gold = np.zeros(len(self.scores), bool)
        gold[self.positives] = True
        self.values, self.correct = self.scores[self.rows], gold[self.rows]
        # Further down, a gold image with g concepts can add at most 2 / (g + 1), and any other nothing.
        below = self.positives[self.scores[self.positives] < lowest]
        self.most_below = float((2 / (self.sizes[below] + 1)).sum())

    def improve(self, images: _Images) -> bool:
        """Move to this concept's best cut, if that gains. One cumulative sum gives every cut."""
        while True:
            gains = images.gains(self.rows, self.correct, np.arange(len(self.rows)) < self.taken)
            best, total = best_cut(self.values, gains)
            if gains.sum() + self.most_below <= total + TIE or not self.most_below:
                break
            self._sort(3 * len(self.rows))
        if total <= gains[: self.taken].sum() + TIE:
            return False
        changed, sign = slice(*sorted((best, self.taken))), 1 if best > self.taken else -1
        images.hits[self.rows[changed]] += sign * self.correct[changed]
        images.counts[self.rows[changed]] += sign
        self.taken = best
        return True

    def threshold(self) -> float:
        lowest = self.values[self.taken - 1] if self.taken else np.inf
        return threshold_taking(lowest, self.values if self.taken < len(self.values) else self.scores)


def _promising(columns: list[_Column], images: _Images) -> list[int]:
    """The columns that might gain by moving. Screening them all at once spares most a visit."""
    lengths, taken = np.array([(len(column.rows), column.taken) for column in columns]).T
    starts = np.cumsum(lengths) - lengths
    rows, correct = (
        np.concatenate([getattr(column, name) for column in columns]) for name in ("rows", "correct")
    )
    gains = images.gains(rows, correct, np.arange(len(rows)) < np.repeat(starts + taken, lengths))
    totals = np.concatenate([[0.0], np.cumsum(gains)])
    deeper = totals[starts + lengths] + [column.most_below for column in columns]
    reachable = np.maximum(np.maximum.reduceat(totals[:-1], starts), deeper)
    return np.flatnonzero(reachable > totals[starts + taken] + TIE / 2).tolist()


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """Copied in bands, which stay in the cache."""
    copy = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 128):
        copy[:, start : start + 128] = matrix[start : start + 128].T
    return copy
