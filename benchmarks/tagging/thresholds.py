"""Per-label thresholds to convergence, against sorted cumulative sums in NumPy.

Both are function calls that start from the best global threshold. `published` is one pass of the paper's
method, timed on a few concepts and scaled to all.
"""

from typing import Any

import numpy as np

from benchmarks.common.timing import TURNS, in_turns, timed
from benchmarks.peers.threshold_loops import PublishedPass, by_cumulative_sums
from benchmarks.tagging.scores import CONCEPTS, IMAGES, synthetic_scores
from raycap.concepts import best_threshold, per_label_thresholds
from raycap.concepts.thresholds import mean_f1

SAMPLED_LABELS = 8


def measure(repeats: int = TURNS) -> dict[str, Any]:
    gold, (scores,) = synthetic_scores(1)
    common, labels = best_threshold(scores, gold), np.linspace(0, CONCEPTS - 1, SAMPLED_LABELS).astype(int)
    reached = {"global": mean_f1(scores >= common, gold)}
    published = PublishedPass(scores, gold, scores >= per_label_thresholds(scores, gold))

    def ours() -> float:
        seconds, thresholds = timed(per_label_thresholds, scores, gold, start=common)
        reached["raycap"] = mean_f1(scores >= thresholds, gold)
        return CONCEPTS / seconds

    def theirs() -> float:
        seconds, chosen = timed(by_cumulative_sums, scores, gold, common)
        reached["peer"] = mean_f1(chosen, gold)
        return CONCEPTS / seconds

    def one_pass() -> float:
        seconds, reached["published, from raycap's thresholds"] = timed(published.best_f1, labels)
        return SAMPLED_LABELS / seconds

    result = in_turns({"raycap": ours, "peer": theirs, "published": one_pass}, repeats, "concepts_per_second")
    # The sides visit the concepts in other orders, and so may end at other local optima.
    if reached["raycap"] < max(reached.values()) - 1e-4:
        raise AssertionError(f"A peer reaches a better F1: {reached}.")
    return result | {
        "peer": "sorted cumulative sums in NumPy",
        "f1": {name: round(each, 5) for name, each in reached.items()},
        "model": f"synthetic scores, {IMAGES:,} images by {CONCEPTS:,} concepts",
    }
