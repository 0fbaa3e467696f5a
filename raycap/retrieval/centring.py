"""Takes from embeddings what all radiology images share, which would otherwise make most of their cosine."""

from collections.abc import Iterable

import numpy as np


def mean_of(chunks: Iterable[np.ndarray]) -> np.ndarray:
    sums, counts = zip(*((_finite(each).sum(0, np.float64), len(each)) for each in chunks), strict=True)
    return (np.sum(sums, 0) / sum(counts)).astype(np.float32)


def centred_units(embeddings: np.ndarray, centre: np.ndarray) -> np.ndarray:
    centred = _finite(embeddings - centre)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-12)


def _finite(embeddings: np.ndarray) -> np.ndarray:
    """One overflow in an encoder must not spoil every other image's result."""
    return np.nan_to_num(embeddings.astype(np.float32), posinf=0, neginf=0)
