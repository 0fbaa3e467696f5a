"""Synthetic score matrices of the size of AUEB's validation split."""

from collections.abc import Iterator

import numpy as np

IMAGES, CONCEPTS = 9_736, 2_479


def synthetic_scores(members: int) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """Gold and each member's scores. As in ROCOv2, an image has about three concepts from a long tail."""
    rng = np.random.default_rng(0)
    rank = np.arange(1, CONCEPTS + 1, dtype=np.float32)
    # Common concepts, such as the modality, are also the easiest to see.
    spread = 1.2 + 7 / np.sqrt(rank)
    logits = rng.standard_normal((IMAGES, CONCEPTS), np.float32) * spread - (
        2.0 + 0.98 * np.log(rank) + spread * 0.45
    )
    gold = rng.logistic(size=logits.shape) < logits

    def member() -> np.ndarray:
        return 1 / (1 + np.exp(-logits - 0.7 * rng.standard_normal(logits.shape, np.float32)))

    return gold, (member() for _ in range(members))
