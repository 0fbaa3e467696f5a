"""Defines how a loaded caption metric is called."""

from collections.abc import Sequence

import numpy as np


class Scorer:
    """Its output has a first axis for the figures that it gives, of which most scorers have one."""

    both_empty = 1.0
    """The evaluator's score for an empty caption against an empty reference."""

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        """(figures, pairs). There is at least one pair, and no caption is blank."""
        raise NotImplementedError

    def table(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        """(figures, captions, references), for every caption against every reference. No text is blank."""
        scores = self.score([each for each in captions for _ in references], [*references] * len(captions))
        return scores.reshape(-1, len(captions), len(references))
