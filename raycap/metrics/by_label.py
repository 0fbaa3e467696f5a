"""Metrics that are taken label by label: macro and micro F1, AUROC and average precision.

Each is given as a number for each image whose mean is the metric: the metric plus that image's first-order
influence on it. So intervals and paired tests can treat it as they do any mean.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from raycap.metrics.concept_f1 import Sets

Columns = Mapping[str, np.ndarray]
"""By label, each image's score."""

_Z = 1.959964


def macro_f1(predicted: Sets, gold: Sets) -> np.ndarray:
    """Over the labels that the gold has. NaN if it has none."""
    own, true = _rows_by_label(predicted), _rows_by_label(gold)
    # Only the images that have a label, or get it, move its F1, so no matrix is needed.
    influences, total = np.zeros(len(gold)), 0.0
    for label in sorted(true):
        chosen = own.get(label, set())
        hits, size = list(chosen & true[label]), len(chosen) + len(true[label])
        total += (score := 2 * len(hits) / size)
        np.add.at(influences, [*chosen, *true[label]], -score / size)
        influences[hits] += 2 / size
    return (total + influences * len(gold)) / len(true) if true else influences + np.nan


def micro_f1(predicted: Sets, gold: Sets) -> np.ndarray:
    pairs = [(set(own), set(true)) for own, true in zip(predicted, gold, strict=True)]
    sizes = np.array([len(own) + len(true) for own, true in pairs])
    hits = np.array([len(own & true) for own, true in pairs])
    return _f1(hits, sizes) if sizes.any() else np.full(len(gold), np.nan)


def macro_auroc(scores: Columns, gold: Sets) -> np.ndarray:
    return _mean((auroc(*pair) for pair in _rankable(scores, gold)), len(gold))


def macro_average_precision(scores: Columns, gold: Sets) -> np.ndarray:
    return _mean((average_precision(*pair) for pair in _rankable(scores, gold)), len(gold))


def auroc(scores: np.ndarray, true: np.ndarray) -> np.ndarray:
    """A tie counts as a half. The influences are DeLong's."""
    ranks, positives, negatives = _ranked(scores, true)
    below = (np.cumsum(negatives) - negatives / 2) / negatives.sum()
    above = 1 - (np.cumsum(positives) - positives / 2) / positives.sum()
    area, share = below @ positives / positives.sum(), true.mean()
    return np.asarray(
        area + np.where(true, (below[ranks] - area) / share, (above[ranks] - area) / (1 - share))
    )


def average_precision(scores: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The mean precision at the score of each positive image, with no interpolation."""
    ranks, positives, negatives = _ranked(scores, true)
    hits, chosen = (np.cumsum(each[::-1])[::-1] for each in (positives, positives + negatives))
    precision = hits / chosen
    mean = precision @ positives / positives.sum()
    lowered, raised = np.cumsum(positives * precision / chosen), np.cumsum(positives / chosen)
    return np.asarray(mean + (true * (precision - mean + raised)[ranks] - lowered[ranks]) / true.mean())


def label_table(predicted: Sets, gold: Sets, scores: Columns | None) -> dict[str, dict[str, Any]]:
    """The figures of each label that the gold has or that is predicted. None stands for 0 divided by 0."""
    own, true, table = _rows_by_label(predicted), _rows_by_label(gold), {}
    for label in sorted(own.keys() | true.keys()):
        rows, given = true.get(label, set()), own.get(label, set())
        hits, chosen, support = len(given & rows), len(given), len(rows)
        table[label] = {
            "support": support,
            "precision": hits / chosen if chosen else None,
            "recall": hits / support if support else None,
            "f1": 2 * hits / (chosen + support),
        } | _of_ranking((scores or {}).get(label), rows)
    return table


def ranked_in(table: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The labels of a `label_table` over which AUROC and average precision are averaged."""
    return [label for label, figures in table.items() if figures["auroc"] is not None]


def _of_ranking(scores: np.ndarray | None, rows: set[int]) -> dict[str, Any]:
    if scores is None or len(rows) in (0, len(scores)):
        return dict.fromkeys(("auroc", "auroc_interval", "average_precision"))
    true = _flags(rows, len(scores))
    shares, interval = auroc(scores, true), None
    area = float(np.clip(shares.mean(), 0, 1))
    if 1 < true.sum() < len(true) - 1:
        variance = sum(shares[side].var(ddof=1) * side.sum() for side in (true, ~true)) / len(true) ** 2
        interval = np.clip(area + _Z * np.sqrt(variance) * np.array([-1, 1]), 0, 1).tolist()
    mean_precision = float(np.clip(average_precision(scores, true).mean(), 0, 1))
    return {"auroc": area, "auroc_interval": interval, "average_precision": mean_precision}


def _f1(hits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    score = 2 * hits.sum() / sizes.sum()
    return np.asarray(score + (2 * hits - score * sizes) / sizes.mean())


def _mean(shares: Iterator[np.ndarray], images: int) -> np.ndarray:
    total, count = np.zeros(images), 0
    for each in shares:
        total, count = total + each, count + 1
    return total / count if count else total + np.nan


def _rows_by_label(sets: Sequence[Collection[str]]) -> dict[str, set[int]]:
    rows: dict[str, set[int]] = {}
    for row, own in enumerate(sets):
        for label in own:
            rows.setdefault(label, set()).add(row)
    return rows


def _flags(rows: set[int], images: int) -> np.ndarray:
    return np.bincount(list(rows), minlength=images) > 0


def _rankable(scores: Columns, gold: Sets) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The labels that the model has scores for, and that some images have and others lack."""
    for label, rows in sorted(_rows_by_label(gold).items()):
        if label in scores and len(rows) < len(gold):
            yield scores[label], _flags(rows, len(gold))


def _ranked(scores: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each image's place among the distinct scores, lowest first, and the images of each class at each."""
    ranks = np.unique(scores, return_inverse=True)[1]
    return ranks, np.bincount(ranks, true), np.bincount(ranks, ~true)
