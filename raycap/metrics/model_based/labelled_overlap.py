"""The F1 of what a model finds in two texts."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from raycap.metrics.overlap import REMEMBERED_TEXTS, f_measure
from raycap.metrics.scorer import Scorer


class LabelledOverlap(Scorer):
    """Each text is read once, however often it is scored, as a reference is against a group of samples."""

    def __init__(
        self, label: Callable[[Sequence[str]], Sequence[frozenset[Hashable]]], if_both_have_none: float
    ) -> None:
        self.label, self.if_both_have_none = label, if_both_have_none
        self.found: dict[str, frozenset[Hashable]] = {}

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        if len(self.found) > REMEMBERED_TEXTS:
            self.found.clear()
        if new := sorted({*captions, *references} - self.found.keys()):
            self.found.update(zip(new, self.label(new), strict=True))
        pairs = ((self.found[own], self.found[true]) for own, true in zip(captions, references, strict=True))
        hits, predicted, gold = np.array([(len(own & true), len(own), len(true)) for own, true in pairs]).T
        return np.where(predicted + gold > 0, f_measure(hits, predicted, gold), self.if_both_have_none)[None]
