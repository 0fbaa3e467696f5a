"""Kernel ridge regression from an image's embedding to any numbers that are known of the training images."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from safetensors.numpy import load, save
from scipy.linalg import solve

from raycap.retrieval.centring import centred_units, mean_of
from raycap.retrieval.settings import Ridge

Chunks = Callable[[], Iterable[tuple[np.ndarray, Any]]]
"""Reads the training images anew, some at a time: their embeddings, and a sparse matrix of their targets."""

# Copies of one image among the landmarks make the equations singular.
_JITTER = 1e-6
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class KernelRidge:
    centre: np.ndarray
    landmarks: np.ndarray
    """Centred, and of length 1."""
    sharpness: np.ndarray
    weights: np.ndarray
    usual: np.ndarray
    """The targets' mean, which is the prediction for an image that is like no other."""

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        kernel = _kernel(centred_units(embeddings, self.centre), self.landmarks, float(self.sharpness))
        return self.usual + kernel @ self.weights

    def stored(self) -> bytes:
        return save(asdict(self))

    @classmethod
    def opened(cls, content: bytes) -> "KernelRidge":
        return cls(**load(content))


def _kernel(units: np.ndarray, landmarks: np.ndarray, sharpness: float) -> np.ndarray:
    return np.exp(sharpness * (units @ landmarks.T - 1))


def fit_ridge(chunks: Chunks, images: int, settings: Ridge) -> KernelRidge:
    """Exact up to `settings.landmarks` images. Past that, all are learnt from through an even sample of
    landmarks (Nyström's method), and memory does not grow with their number. NaN marks an unknown target."""
    centre = mean_of(embeddings for embeddings, _ in chunks())
    marked = np.zeros(images, bool)
    marked[np.linspace(0, images - 1, min(images, settings.landmarks)).round().astype(int)] = True
    parts, total, unknown, seen = [], 0.0, 0, 0
    for embeddings, targets in chunks():
        parts.append(centred_units(embeddings[marked[seen : seen + len(embeddings)]], centre))
        known, gaps = _parted(targets)
        total, unknown, seen = total + known.sum(0), unknown + gaps.sum(0), seen + len(embeddings)
    landmarks = np.concatenate(parts).astype(np.float64)
    usual = np.asarray(total) / np.maximum(images - np.asarray(unknown), 1)

    def kernels(lacking: int | None = None) -> Iterator[tuple[np.ndarray, Any]]:
        """Of all images, or of those for which this target is unknown. Each comes with its targets."""
        for embeddings, targets in chunks():
            chosen = np.arange(len(embeddings))
            if lacking is not None:
                chosen = chosen[np.isnan(targets[:, [lacking]].toarray()[:, 0])]
            for start in range(0, len(chosen), _ROWS_AT_ONCE):
                rows = chosen[start : start + _ROWS_AT_ONCE]
                units = centred_units(embeddings[rows], centre)
                yield _kernel(units, landmarks, settings.sharpness), targets[rows]

    left = settings.penalty * _kernel(landmarks, landmarks, settings.sharpness)
    left[np.diag_indices_from(left)] += _JITTER
    right, sums = np.zeros((len(landmarks), len(usual))), np.zeros(len(landmarks))
    for kernel, targets in kernels():
        left += kernel.T @ kernel
        right += (_parted(targets)[0].T @ kernel).T
        sums += kernel.sum(0)
    right -= np.outer(sums, usual)
    own = {}
    for column in np.flatnonzero(unknown).tolist():
        # Such a target has equations of its own, without the images for which it is unknown.
        fewer, side = left.copy(), right[:, column].copy()
        for kernel, _ in kernels(column):
            fewer -= kernel.T @ kernel
            side += kernel.sum(0) * usual[column]
        own[column] = solve(fewer, side, assume_a="pos", overwrite_a=True)
    weights = solve(left, right, assume_a="pos", overwrite_a=True)
    for column, each in own.items():
        weights[:, column] = each
    parts = [centre, landmarks, np.array(settings.sharpness), weights, usual]
    return KernelRidge(*(np.array(each, np.float32, order="C") for each in parts))


def _parted(targets: Any) -> tuple[Any, Any]:
    """The targets with 0 for each that is unknown, and a matrix that marks those."""
    known, gaps = targets.copy(), targets.copy()
    known.data, gaps.data = np.nan_to_num(targets.data), np.isnan(targets.data).astype(int)
    return known, gaps
