"""Thresholds that maximise samples-averaged F1.

`scores` and `gold` are (images, concepts). `sizes` gives each image's number of gold concepts where
some have no column, and is otherwise the row sums of `gold`.
"""

import numpy as np

from raycap.errors import InputError
from raycap.metrics.concepts import f1_from_counts

# A change in summed F1 below this is rounding error, and counts as a tie.
TIE = 1e-9


def mean_f1(chosen: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None = None) -> float:
    sizes = gold.sum(1) if sizes is None else sizes
    return float(f1_from_counts((chosen & gold).sum(1), chosen.sum(1), sizes).mean())


def best_threshold(scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None = None) -> float:
    """The exact best global threshold, midway between two scores. The highest wins a tie."""
    scores, gold, sizes = checked(scores, gold, sizes)
    rows, columns = np.nonzero(scores >= _floor(scores, gold, sizes))
    values, correct = scores[rows, columns], gold[rows, columns]
    order = np.argsort(-values, kind="stable")
    rows, values, correct = rows[order], values[order], correct[order]

    # Lowering the threshold adds one cell at a time, and each changes only its own image's F1.
    by_image = np.argsort(rows, kind="stable")
    image, right = rows[by_image], correct[by_image]
    first = np.searchsorted(image, image)
    count = np.arange(len(image)) - first + 1
    running = np.cumsum(right)
    hits = running - (running - right)[first]
    gains = np.empty(len(image))
    gains[by_image] = f1_from_counts(hits, count, sizes[image]) - f1_from_counts(
        hits - right, count - 1, sizes[image]
    )
    taken, _ = best_cut(values, gains)
    return threshold_taking(values[taken - 1] if taken else np.inf, scores)


def per_label_thresholds(
    scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None = None, start: float | None = None
) -> np.ndarray:
    """Coordinate ascent from the best global threshold, or `start`, until no single threshold can improve."""
    scores, gold, sizes = checked(scores, gold, sizes)
    first = best_threshold(scores, gold, sizes) if start is None else start
    thresholds = np.full(scores.shape[1], first, dtype=scores.dtype)
    chosen = scores >= thresholds
    hits, counts = (chosen & gold).sum(1), chosen.sum(1)
    columns = [_Column(*pair, first) for pair in zip(_transposed(scores), _transposed(gold), strict=True)]
    moved = True
    while moved:
        moved = False
        for index, column in enumerate(columns):
            if column.improve(hits, counts, sizes):
                thresholds[index], moved = column.threshold(), True
    return thresholds


class _Column:
    """One concept's images from the highest score down. A threshold takes the first `taken` of them."""

    def __init__(self, scores: np.ndarray, gold: np.ndarray, threshold: float) -> None:
        self.scores = scores
        # Below the lowest-scoring gold image, a lower threshold only adds mistakes.
        rows = np.flatnonzero(scores >= min(scores[gold].min(initial=np.inf), scores.dtype.type(threshold)))
        self.rows = rows[np.argsort(-scores[rows])].astype(np.int32)
        self.values, self.correct = scores[self.rows], gold[self.rows]
        self.taken = int((self.values >= scores.dtype.type(threshold)).sum())

    def improve(self, hits: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> bool:
        """Move to this concept's best cut if that gains, and update each image's hits and counts."""
        rows, taken = self.rows, self.taken
        others_hit, others, size = hits[rows], counts[rows], sizes[rows]
        others_hit[:taken] -= self.correct[:taken]
        others[:taken] -= 1
        gains = f1_from_counts(others_hit + self.correct, others + 1, size) - f1_from_counts(
            others_hit, others, size
        )
        best, total = best_cut(self.values, gains)
        if total <= gains[:taken].sum() + TIE:
            return False
        changed, sign = slice(min(best, taken), max(best, taken)), 1 if best > taken else -1
        hits[rows[changed]] += sign * self.correct[changed]
        counts[rows[changed]] += sign
        self.taken = best
        return True

    def threshold(self) -> float:
        return threshold_taking(self.values[self.taken - 1] if self.taken else np.inf, self.scores)


def best_cut(values: np.ndarray, gains: np.ndarray) -> tuple[int, float]:
    """How many of the descending `values` to take, never parting equal ones, and their summed gain."""
    totals = np.concatenate([[0.0], np.cumsum(gains)])
    totals[1:-1][values[:-1] == values[1:]] = -np.inf
    taken = int(np.argmax(totals >= totals.max() - TIE))
    return taken, float(totals[taken])


def threshold_taking(lowest: float, scores: np.ndarray) -> float:
    """A threshold that takes the scores from `lowest` up and no others. Infinity takes none."""
    below = scores.max(where=scores < lowest, initial=-np.inf)
    if np.isinf(below):
        return float(lowest)
    just_above = np.nextafter(below, scores.dtype.type(np.inf))
    # Where nothing is taken, the gap runs up to 1, the ceiling of a probability.
    ceiling = max(1.0, float(just_above)) if np.isinf(lowest) else float(lowest)
    return float(max(scores.dtype.type((float(below) + ceiling) / 2), just_above))


def checked(
    scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scores, gold = np.asarray(scores), np.asarray(gold)
    if scores.ndim != 2 or scores.shape != gold.shape or not scores.size:
        raise InputError(f"scores {scores.shape} and gold {gold.shape} must both be images by concepts.")
    if gold.dtype != bool and not np.isin(gold, (0, 1)).all():
        raise InputError("gold must hold only true and false, or 1 and 0.")
    if scores.dtype.kind != "f":
        scores = scores.astype(np.float64)
    if not np.isfinite(scores).all():
        raise InputError("scores must not hold NaN or infinity.")
    gold = gold.astype(bool, copy=False)
    return scores, gold, gold.sum(1) if sizes is None else np.asarray(sizes)


def _floor(scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray) -> float:
    """A score below which the best threshold cannot lie, which spares sorting most of the matrix."""
    floor = scores[gold].min(initial=np.inf)
    # A lower threshold keeps every mistake, so at best it adds each missing gold concept. Once even that
    # falls short of an F1 already reached, no lower threshold can win.
    found, reached = gold.sum(1), 0.0
    for threshold in np.quantile(scores[gold], [0.6, 0.3, 0.15, 0.05], method="lower") if gold.any() else ():
        chosen = scores >= threshold
        hits, counts = (chosen & gold).sum(1), chosen.sum(1)
        reached = max(reached, f1_from_counts(hits, counts, sizes).mean())
        if f1_from_counts(found, counts + found - hits, sizes).mean() < reached - TIE:
            return float(threshold)
    return float(floor)


def _transposed(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrix.T)
