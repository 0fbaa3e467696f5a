"""The global threshold that maximises samples-averaged F1.

`scores` and `gold` are (images, concepts). `sizes` gives each image's number of gold concepts where
some have no column, and is otherwise the row sums of `gold`.
"""

from collections.abc import Sequence

import numpy as np

from raycap.errors import InputError
from raycap.metrics.concept_f1 import f1_from_counts

# A change in summed F1 below this is rounding error, and counts as a tie.
TIE = 1e-9


def row_counts(cells: np.ndarray) -> np.ndarray:
    """The true cells in each row. They are few, and finding them is faster than summing."""
    return np.bincount(np.flatnonzero(cells) // cells.shape[1], minlength=len(cells))


def mean_f1(chosen: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None = None) -> float:
    sizes = row_counts(gold) if sizes is None else sizes
    return float(f1_from_counts(row_counts(chosen & gold), row_counts(chosen), sizes).mean())


def f1_curve(
    scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray, thresholds: Sequence[float]
) -> list[float]:
    """`mean_f1` at each of the rising `thresholds`. From the highest down, each adds only its own cells."""
    cuts, flat = np.asarray(thresholds, scores.dtype), scores.ravel()
    cells = np.flatnonzero(flat >= cuts[0])
    reached = (np.searchsorted(cuts, flat[cells], "right") - 1).astype(np.min_scalar_type(len(cuts)))
    ends = np.cumsum(np.bincount(reached, minlength=len(cuts)))
    (hits, counts), curve = np.zeros((2, len(scores)), np.int64), []
    for added in reversed(np.split(cells[np.argsort(reached, kind="stable")], ends[:-1])):
        counts += np.bincount(rows := added // scores.shape[1], minlength=len(scores))
        hits += np.bincount(rows[gold.take(added)], minlength=len(scores))
        curve.append(float(f1_from_counts(hits, counts, sizes).mean()))
    return curve[::-1]


def best_threshold(scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None = None) -> float:
    """The exact best global threshold, midway between two scores. The highest wins a tie."""
    scores, gold, sizes = checked(scores, gold, sizes)
    cells = _contenders(scores, gold, sizes)
    rows, values, correct = cells // scores.shape[1], scores.ravel()[cells], gold.ravel()[cells]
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
    return threshold_taking(values[taken - 1] if taken else np.inf, values if taken < len(values) else scores)


def macro_f1_thresholds(scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
    """For each concept, the threshold of its own best F1. One that no image has gets the global threshold."""
    scores, gold, sizes = checked(scores, gold, sizes)
    thresholds = np.full(scores.shape[1], best_threshold(scores, gold, sizes))
    for column in np.flatnonzero(gold.any(axis=0)):
        # An image's F1 is over its concepts, as a concept's is over its images.
        thresholds[column] = best_threshold(scores[None, :, column], gold[None, :, column])
    return thresholds


def sensitive_thresholds(
    scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray | None, sensitivity: float
) -> np.ndarray:
    """For each concept, the threshold that takes the fewest images and should reach this sensitivity.

    One that finds k of n positives here is expected to find k / (n + 1) of new ones. A concept that no image
    has gets the global threshold.
    """
    scores, gold, sizes = checked(scores, gold, sizes)
    thresholds = np.full(scores.shape[1], best_threshold(scores, gold, sizes))
    for column in np.flatnonzero(gold.any(axis=0)):
        positives = np.sort(scores[gold[:, column], column])
        found = int(np.clip(np.ceil(sensitivity * (len(positives) + 1) - TIE), 1, len(positives)))
        thresholds[column] = threshold_taking(positives[-found], scores[:, column])
    return thresholds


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
    scores, gold = np.asarray(scores, order="C"), np.asarray(gold, order="C")
    if scores.ndim != 2 or scores.shape != gold.shape or not scores.size:
        raise InputError(f"scores {scores.shape} and gold {gold.shape} must both be images by concepts.")
    if gold.dtype != bool and not np.isin(gold, (0, 1)).all():
        raise InputError("gold must hold only true and false, or 1 and 0.")
    if scores.dtype.kind != "f":
        scores = scores.astype(np.float64)
    if not np.isfinite([scores.min(), scores.max()]).all():
        raise InputError("scores must not hold NaN or infinity.")
    gold = gold.astype(bool, copy=False)
    return scores, gold, row_counts(gold) if sizes is None else np.asarray(sizes)


def _contenders(scores: np.ndarray, gold: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The flat places of the cells that the best threshold could take, which spares sorting the rest."""
    width, positives = scores.shape[1], np.flatnonzero(gold)
    if not len(positives):
        return positives
    found, reached = np.bincount(positives // width, minlength=len(scores)), 0.0
    # A lower threshold keeps every mistake, so at best it adds each missing gold concept. Once even that
    # falls short of an F1 already reached, no lower threshold can win.
    for threshold in np.quantile(scores.ravel()[positives], [0.6, 0.35, 0.2, 0.05, 0], method="lower"):
        cells = np.flatnonzero(scores >= threshold)
        hits, counts = (
            np.bincount(each // width, minlength=len(scores)) for each in (cells[gold.ravel()[cells]], cells)
        )
        reached = max(reached, f1_from_counts(hits, counts, sizes).mean())
        if f1_from_counts(found, counts + found - hits, sizes).mean() < reached - TIE:
            break
    return cells


def likeliest(scores: np.ndarray) -> np.ndarray:
    """Marks each image's highest score, or the first of several."""
    return np.arange(scores.shape[1]) == scores.argmax(1)[:, None]


def with_likeliest_on_top(scores: np.ndarray) -> np.ndarray:
    """Each image's likeliest concept then reaches any threshold that another one does."""
    return np.where(likeliest(scores), scores.max(initial=1), scores)
