"""Metrics that are taken label by label: macro and micro F1, AUROC and average precision.

Each is given as a number for each image whose mean is the metric: the metric plus that image's first-order
influence on it. So intervals and paired tests can treat it as they do any mean. An image counts
for a label only if its gold knows that label.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from raycap.corpus.columnar.unknown import unknown_in
from raycap.metrics.concept_f1 import Sets, counts_of, known_only
from raycap.metrics.intervals import Z

Columns = Mapping[str, np.ndarray]
"""By label, each image's score."""


def macro_f1(predicted: Sets, gold: Sets) -> np.ndarray:
    """Over the labels that the gold has. NaN if it has none."""
    own, true = _rows_by_label(known_only(predicted, gold)), _rows_by_label(gold)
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
    hits, chosen, true = counts_of(predicted, gold)
    return _f1(hits, sizes) if (sizes := chosen + true).any() else np.full(len(gold), np.nan)


def macro_auroc(scores: Columns, gold: Sets) -> np.ndarray:
    return _mean(_of_each_label(auroc, scores, gold), len(gold))


def macro_average_precision(scores: Columns, gold: Sets) -> np.ndarray:
    return _mean(_of_each_label(average_precision, scores, gold), len(gold))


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
    own, true, table = _rows_by_label(known_only(predicted, gold)), _rows_by_label(gold), {}
    unknown = _rows_by_label(map(unknown_in, gold))
    for label in sorted(own.keys() | true.keys()):
        rows, given = true.get(label, set()), own.get(label, set())
        hits, chosen, support = len(given & rows), len(given), len(rows)
        table[label] = {
            "support": support,
            "precision": hits / chosen if chosen else None,
            "recall": hits / support if support else None,
            "f1": 2 * hits / (chosen + support),
        } | _of_ranking((scores or {}).get(label), rows, unknown.get(label, set()))
        table[label] |= {"unknown": len(unknown.get(label, ()))} if unknown else {}
    return table


def ranked_in(table: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The labels of a `label_table` over which AUROC and average precision are averaged."""
    return [label for label, figures in table.items() if figures["auroc"] is not None]


def _of_ranking(scores: np.ndarray | None, rows: set[int], unknown: set[int]) -> dict[str, Any]:
    if scores is None or len(rows) in (0, len(scores) - len(unknown)):
        return dict.fromkeys(("auroc", "auroc_interval", "average_precision"))
    known = ~_flags(unknown, len(scores))
    scores, true = scores[known], _flags(rows, len(scores))[known]
    shares, interval = auroc(scores, true), None
    area = float(np.clip(shares.mean(), 0, 1))
    if 1 < true.sum() < len(true) - 1:
        variance = sum(shares[side].var(ddof=1) * side.sum() for side in (true, ~true)) / len(true) ** 2
        interval = np.clip(area + Z * np.sqrt(variance) * np.array([-1, 1]), 0, 1).tolist()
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


def _rows_by_label(sets: Iterable[Collection[str]]) -> dict[str, set[int]]:
    rows: dict[str, set[int]] = {}
    for row, own in enumerate(sets):
        for label in own:
            rows.setdefault(label, set()).add(row)
    return rows


def _flags(rows: set[int], images: int) -> np.ndarray:
    return np.bincount(list(rows), minlength=images) > 0


def _of_each_label(
    metric: Callable[[np.ndarray, np.ndarray], np.ndarray], scores: Columns, gold: Sets
) -> Iterator[np.ndarray]:
    """For the labels that the model scores, and that some images have and others are known to lack."""
    unknown = _rows_by_label(map(unknown_in, gold))
    for label, rows in sorted(_rows_by_label(gold).items()):
        if label in scores and len(rows) < len(gold) - len(unknown.get(label, ())):
            known = ~_flags(unknown.get(label, set()), len(gold))
            own = metric(scores[label][known], _flags(rows, len(gold))[known])
            # The other images have no influence, so these have all the more.
            shares = np.full(len(gold), own.mean())
            shares[known] += (own - own.mean()) / known.mean()
            yield shares


def _ranked(scores: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each image's place among the distinct scores, lowest first, and the images of each class at each."""
    ranks = np.unique(scores, return_inverse=True)[1]
    return ranks, np.bincount(ranks, true), np.bincount(ranks, ~true)
