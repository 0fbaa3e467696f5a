"""The cells of an image-by-concept matrix that some configuration of an ensemble could predict."""

from dataclasses import dataclass

import numpy as np

from raycap.concepts.matrices import Gold
from raycap.metrics.concept_f1 import f1_from_counts


@dataclass(frozen=True)
class Cells:
    """With ordinary thresholds they are under 1% of the matrix, which is what makes a sweep cheap."""

    images: np.ndarray
    """Each cell's row."""
    correct: np.ndarray
    counted: np.ndarray | None
    """Which cells the metric counts, if not all."""
    sizes: np.ndarray
    """The number of gold concepts of each image, including images that have no cell."""
    scored: np.ndarray
    """Which images the metric counts."""
    concepts: int
    tuning: dict[str, tuple[slice, Gold]]
    """The rows and gold of each split that a threshold is fitted to."""

    def as_matrix(self, values: np.ndarray) -> np.ndarray:
        """For steps that asked for every cell."""
        return values.reshape(-1, self.concepts)

    def f1(self, chosen: np.ndarray) -> float:
        taken = np.flatnonzero(chosen if self.counted is None else chosen & self.counted)
        images, count = self.images[taken], len(self.sizes)
        hits = np.bincount(images[self.correct[taken]], minlength=count)
        return float(
            f1_from_counts(hits, np.bincount(images, minlength=count), self.sizes)[self.scored].mean()
        )
