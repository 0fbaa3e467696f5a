"""The peers of `thresholds`, in NumPy. They share no code with raycap."""

from collections.abc import Iterable

import numpy as np


def _f1(hits: np.ndarray, total: np.ndarray) -> np.ndarray:
    return np.where(total > 0, 2 * hits / np.maximum(total, 1), 1.0)


def by_cumulative_sums(scores: np.ndarray, gold: np.ndarray, start: float) -> np.ndarray:
    """Sorts each concept once, and moves one threshold at a time until none gains. Returns the choices."""
    columns, truth = np.ascontiguousarray(scores.T), np.ascontiguousarray(gold.T)
    orders, taken = np.argsort(-columns, 1), (columns >= start).sum(1)
    hits, total = ((scores >= start) & gold).sum(1), (scores >= start).sum(1) + gold.sum(1)
    # No cut below the last gold image can gain, and none can part equal scores.
    sorted_columns = []
    for values, correct, order, count in zip(columns, truth, orders, taken, strict=True):
        correct, values = correct[order], values[order]
        depth = max(count, np.flatnonzero(correct).max(initial=0) + 1)
        ties = np.flatnonzero(values[: depth + 1][:-1] == values[1 : depth + 1]) + 1
        sorted_columns.append((order[:depth], correct[:depth], ties))
    moved = True
    while moved:
        moved = False
        for concept, (rows, correct, ties) in enumerate(sorted_columns):
            own = np.arange(len(rows)) < taken[concept]
            other_hits, other_total = hits[rows] - (own & correct), total[rows] - own
            gains = 2 * (other_hits + correct) / (other_total + 1) - _f1(other_hits, other_total)
            sums = np.concatenate([[0], gains.cumsum()])
            sums[ties] = -np.inf
            if sums[best := sums.argmax()] > sums[taken[concept]] + 1e-9:
                own, taken[concept], moved = np.arange(len(rows)) < best, best, True
                hits[rows], total[rows] = other_hits + (own & correct), other_total + own
    chosen = np.zeros(columns.shape, bool)
    for row, order, count in zip(chosen, orders, taken, strict=True):
        row[order[:count]] = True
    return chosen.T


class PublishedPass:
    """The paper's pass at its cheapest: a candidate updates one image's F1, then takes the mean."""

    def __init__(self, scores: np.ndarray, gold: np.ndarray, chosen: np.ndarray) -> None:
        self.scores, self.gold, self.chosen = scores, gold, chosen
        self.hits, self.total = (chosen & gold).sum(1), chosen.sum(1) + gold.sum(1)

    def best_f1(self, labels: Iterable[int]) -> float:
        return max(map(self._sweep, labels))

    def _sweep(self, label: int) -> float:
        scores, gold, chosen = self.scores[:, label], self.gold[:, label], self.chosen[:, label]
        hits, total = self.hits - (chosen & gold), self.total - chosen
        f1 = _f1(hits, total)
        flipped, best = 2 * (hits + gold) / (total + 1), f1.mean()
        for image in np.argsort(-scores).tolist():
            f1[image] = flipped[image]
            best = max(best, f1.mean())
        return float(best)
