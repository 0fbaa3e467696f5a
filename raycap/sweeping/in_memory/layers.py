"""The F1 of many choices of cells at once."""

from collections.abc import Sequence

import numpy as np

from raycap.concepts.cells import Cells
from raycap.metrics.concept_f1 import f1_from_counts


class Layers:
    """Lays cells out in layers: every image's first cell, then every second one, and so on.

    The images with the most cells come first, so each layer belongs to the first so many images, and counting
    for each image is adding a few long vectors of bytes. A table gives the F1 of each pair of counts.
    """

    def __init__(self, cells: Cells) -> None:
        """`cells` lie image by image, with at most 255 in each."""
        # An image scores 0 under any choice if none of its cells is right, unless it has no concept.
        can_score = np.isin(np.arange(len(cells.sizes)), cells.images[cells.correct]) | (cells.sizes == 0)
        kept = np.flatnonzero((can_score & cells.scored)[cells.images])
        counts = np.bincount(owners := cells.images[kept], minlength=len(cells.sizes))
        images = np.argsort(-counts, kind="stable")
        depths = np.arange(len(kept)) - (np.cumsum(counts) - counts)[owners]
        self.order = kept[np.lexsort((np.argsort(images)[owners], depths))]
        """The cells that bear on the score, as `f1` takes them."""
        self.lengths, self.scored = np.bincount(depths).tolist(), int(cells.scored.sum())
        self.counted = None if cells.counted is None else cells.counted[self.order]
        self.correct = cells.correct[self.order]

        self.width = int((counts + cells.sizes).max()) + 2
        hits, totals = np.divmod(np.arange(self.width * (len(self.lengths) + 1)), self.width)
        self.table = f1_from_counts(hits, totals, np.zeros_like(totals))
        # An image that is not scored has a concept that it never finds, and so adds nothing.
        self.sizes = np.where(cells.scored, cells.sizes, 1)[images].astype(np.min_scalar_type(len(hits)))

    def f1(self, choices: Sequence[np.ndarray]) -> list[float]:
        chosen = np.array(choices)
        if self.counted is not None:
            chosen &= self.counted
        places = self._counts(chosen) + self.sizes
        chosen &= self.correct
        places += self._counts(chosen) * self.sizes.dtype.type(self.width)
        return [float(self.table.take(row).sum()) / self.scored for row in places]

    def _counts(self, chosen: np.ndarray) -> np.ndarray:
        counts, start = np.zeros((len(chosen), len(self.sizes)), np.uint8), 0
        for length in self.lengths:
            counts[:, :length] += chosen.view(np.uint8)[:, start : start + length]
            start += length
        return counts
