"""Platt scaling: for each label, a logistic curve from its score to the chance that it is present."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from raycap.concepts.matrices import Gold

_LEAST_SLOPE = 0.01
_LEAST_MARGIN = 1e-30
_MOST_CELLS = 2**21


class Curve(NamedTuple):
    slope: float
    intercept: float


def margin_of(scores: np.ndarray) -> float:
    """How far a score of exactly 0 or 1 is moved inward, so that it has a logit. 0 for unbounded scores.

    It is half the least gap that any other score leaves, which keeps the order and makes no outlier.
    """
    if scores.min() < 0 or scores.max() > 1:
        return 0.0
    gaps = np.minimum(scores, 1 - scores)
    return max(float(gaps.min(where=gaps > 0, initial=0.5)) / 2, _LEAST_MARGIN)


def logits_of(scores: np.ndarray, margin: float) -> np.ndarray:
    """Without a margin, the scores stand for logits already."""
    scores = scores.astype(np.float64)
    return np.clip(logit(scores.clip(0, 1)), logit(margin), -logit(margin)) if margin else scores


def calibrated(scores: np.ndarray, curves: Sequence[Curve], margin: float) -> np.ndarray:
    slopes, intercepts = np.array(curves).T
    return np.asarray(expit(slopes * logits_of(scores, margin) + intercepts), np.float32)


def fit_curves(scores: np.ndarray, gold: Gold, margin: float, min_images: int) -> tuple[list[Curve], Curve]:
    """Each label's curve, and the one of all labels together. Unknown cells are left out.

    A label with fewer than `min_images` images on either side takes the common slope, and one with none on a
    side takes the whole common curve.
    """
    known = np.ones_like(gold.present) if gold.unknown is None else ~gold.unknown
    rows = slice(None, None, -(-scores.size // _MOST_CELLS))
    common = fit_curve(logits_of(scores[rows][known[rows]], margin), gold.present[rows][known[rows]])
    curves = []
    for own, present, sure in zip(scores.T, gold.present.T, known.T, strict=True):
        rarer = min((true := present[sure]).sum(), (~true).sum())
        slope = None if rarer >= min_images else common.slope
        curves.append(fit_curve(logits_of(own[sure], margin), true, slope) if rarer else common)
    return curves, common


def fit_curve(logits: np.ndarray, true: np.ndarray, slope: float | None = None) -> Curve:
    """Platt's smoothed targets keep the curve finite where the classes do not overlap.

    The slope stays above 0, so the curve never reverses the order of the images.
    """
    positives, negatives = int(true.sum()), int((~true).sum())
    targets = np.where(true, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    centre, spread = (logits.mean(), logits.std() or 1.0) if len(logits) else (0.0, 1.0)
    standard = (logits - centre) / spread

    def loss(curve: np.ndarray) -> tuple[float, np.ndarray]:
        line = curve[0] * standard + curve[1]
        errors = expit(line) - targets
        return float((1 - targets) @ line - log_expit(line).sum()), np.array(
            [errors @ standard, errors.sum()]
        )

    least, most = (_LEAST_SLOPE, None) if slope is None else (slope * spread, slope * spread)
    start = [least, np.log((positives + 1) / (negatives + 1))]
    found = minimize(
        loss, start, jac=True, method="L-BFGS-B", bounds=[(least, most), (None, None)], tol=1e-12
    ).x
    return Curve(float(found[0] / spread), float(found[1] - found[0] * centre / spread))
