"""Per-label thresholds to convergence, against one pass that recomputes the mean F1 for each candidate."""

import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.scores import CONCEPTS, IMAGES, synthetic_scores
from benchmarks.timing import timed
from raycap.concepts import best_threshold, per_label_thresholds
from raycap.concepts.thresholds import mean_f1

SAMPLED_LABELS = 25
REPEATS = 3


class Peer:
    """The paper's pass at its cheapest: a candidate updates one image's F1, then takes the mean."""

    def __init__(self, scores: np.ndarray, gold: np.ndarray, thresholds: np.ndarray) -> None:
        self.scores, self.gold, self.chosen = scores, gold, scores >= thresholds
        self.hits, self.total = (self.chosen & gold).sum(1), self.chosen.sum(1) + gold.sum(1)

    def best_f1(self, labels: Iterable[int]) -> float:
        return max(map(self._sweep, labels))

    def _sweep(self, label: int) -> float:
        scores, gold, chosen = self.scores[:, label], self.gold[:, label], self.chosen[:, label]
        hits, total = self.hits - (chosen & gold), self.total - chosen
        f1 = np.where(total > 0, 2 * hits / np.maximum(total, 1), 1.0)
        flipped, best = 2 * (hits + gold) / (total + 1), f1.mean()
        for image in np.argsort(-scores).tolist():
            f1[image] = flipped[image]
            best = max(best, f1.mean())
        return float(best)


def measure() -> dict[str, Any]:
    gold, (scores,) = synthetic_scores(1)
    common = best_threshold(scores, gold)
    labels = np.linspace(0, CONCEPTS - 1, SAMPLED_LABELS).astype(int)
    ours, theirs = [], []
    for _ in range(REPEATS):
        seconds, thresholds = timed(per_label_thresholds, scores, gold)
        ours.append(seconds)
        seconds, peers_best = timed(Peer(scores, gold, thresholds).best_f1, labels)
        theirs.append(seconds * CONCEPTS / SAMPLED_LABELS)
    reached = mean_f1(scores >= thresholds, gold)
    return {
        "ratio": round(statistics.median(theirs) / statistics.median(ours), 1),
        "raycap_seconds_to_converge": round(statistics.median(ours), 2),
        "peer_seconds_for_one_pass": round(statistics.median(theirs), 1),
        "peer_labels_timed": SAMPLED_LABELS,
        "peer_finds_no_better": peers_best <= reached + 1e-12,
        "shape": [IMAGES, CONCEPTS],
        "concepts_per_image": round(float(gold.sum(1).mean()), 2),
        "f1_global": round(mean_f1(scores >= common, gold), 4),
        "f1_per_label": round(reached, 4),
    }
