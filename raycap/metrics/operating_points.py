"""How a step's decisions do on each label, as a diagnostic test is judged, and how its scores would."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from raycap.corpus.columnar.unknown import unknown_in
from raycap.metrics.by_label import Columns, auroc
from raycap.metrics.concept_f1 import Sets
from raycap.metrics.intervals import bounded_interval, wilson_interval

CURVES = 100
"""So many of the commonest labels get curves."""
_ROC_POINTS = 64
_BINS = 10


class _Label(NamedTuple):
    """One label, on the images whose gold knows it."""

    name: str
    true: np.ndarray
    chosen: np.ndarray
    scores: np.ndarray | None
    patients: np.ndarray | None


def operating_points(
    predicted: Sets,
    gold: Sets,
    scores: Columns | None = None,
    patients: np.ndarray | None = None,
) -> dict[str, dict[str, Any]]:
    """For each label that the gold has or that is predicted. None stands for 0 divided by 0.

    With `scores`, a label also has its `roc` and `calibration` curves, where they are defined.
    """
    support = Counter(label for labels in gold for label in labels)
    drawn, table = set(sorted(support, key=lambda label: (-support[label], label))[:CURVES]), {}
    for label in _labels(predicted, gold, scores, patients):
        table[label.name] = _figures(label)
        if label.scores is not None and label.name in drawn:
            table[label.name] |= {
                "roc": roc_curve(label.scores, label.true),
                "calibration": calibration_curve(label.scores, label.true),
            }
    return table


def auroc_intervals(scores: Columns, gold: Sets, patients: np.ndarray) -> dict[str, list[float] | None]:
    """By patient, for each label that has scores. None unless each class has two patients."""
    return {
        label.name: _auroc_interval(label.scores, label.true, label.patients)
        for label in _labels([()] * len(gold), gold, scores, patients)
        if label.scores is not None and label.patients is not None
    }


def _auroc_interval(scores: np.ndarray, true: np.ndarray, patients: np.ndarray) -> list[float] | None:
    count, rarer = min(((len(np.unique(patients[side])), side) for side in (true, ~true)), key=itemgetter(0))
    if count < 2:
        return None
    shares = auroc(scores, true)
    # A perfect ranking proves no more than the patients of the rarer class can.
    is_perfect = np.isclose(shares.mean(), [0, 1], rtol=0, atol=1e-9).any()
    return (
        bounded_interval(shares[rarer], patients[rarer]) if is_perfect else bounded_interval(shares, patients)
    )


def roc_curve(scores: np.ndarray, true: np.ndarray) -> dict[str, list[float]] | None:
    """A point for each distinct score, or some of them, spread evenly along the curve."""
    if true.all() or not true.any():
        return None
    ranks = np.unique(scores, return_inverse=True)[1]
    counts = (np.append(0, np.bincount(ranks, side)[::-1].cumsum()) for side in (~true, true))
    across, up = (each / each[-1] for each in counts)
    if len(up) > _ROC_POINTS:
        kept = np.unique(np.searchsorted(across + up, np.linspace(0, 2, _ROC_POINTS)))
        across, up = across[kept], up[kept]
    return {"false_positive_rate": across.tolist(), "sensitivity": up.tolist()}


def calibration_curve(scores: np.ndarray, true: np.ndarray) -> dict[str, list[float]] | None:
    """The mean score and the share of positives in each tenth from 0 to 1 that has images.

    None if the scores are no probabilities. An image that could not be read has none, and is left out.
    """
    is_read = np.isfinite(scores)
    scores, true = scores[is_read], true[is_read]
    if not len(scores) or scores.min() < 0 or scores.max() > 1:
        return None
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], scores)
    counts = np.bincount(bins)
    predicted, observed = (
        np.bincount(bins, each)[counts > 0] / counts[counts > 0] for each in (scores, true)
    )
    return {
        "predicted": predicted.tolist(),
        "observed": observed.tolist(),
        "images": counts[counts > 0].tolist(),
    }


def _figures(label: _Label) -> dict[str, Any]:
    true, chosen, patients = label.true, label.chosen, label.patients
    is_right = true == chosen
    among = {"sensitivity": true, "specificity": ~true, "ppv": chosen, "npv": ~chosen}
    return {
        "positives": int(true.sum()),
        "negatives": int((~true).sum()),
        **{name: float(is_right[rows].mean()) if rows.any() else None for name, rows in among.items()},
        "intervals": {
            name: wilson_interval(is_right[rows], None if patients is None else patients[rows])
            for name, rows in among.items()
        },
    }


def _labels(
    predicted: Sets, gold: Sets, scores: Columns | None, patients: np.ndarray | None
) -> Iterator[_Label]:
    sides = _rows(gold), _rows(predicted), _rows(map(unknown_in, gold))
    for name in sorted(sides[0].keys() | sides[1].keys()):
        true, chosen, unknown = (np.bincount(each[name], minlength=len(gold)) > 0 for each in sides)
        if (true | chosen)[known := ~unknown].any():
            own = scores[name][known] if scores and name in scores else None
            yield _Label(name, true[known], chosen[known], own, None if patients is None else patients[known])


def _rows(sets: Iterable[Collection[str]]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, labels in enumerate(sets):
        for label in labels:
            rows[label].append(row)
    return rows
