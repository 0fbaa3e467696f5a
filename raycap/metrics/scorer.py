"""Defines how a loaded caption metric is called."""

from collections.abc import Sequence

import numpy as np


class Scorer:
    """Its output has a first axis for the figures that it gives, of which most scorers have one."""

    both_empty = 1.0
    """The evaluator's score for an empty caption against an empty reference."""
    scores_blanks = False
    """Whether it is asked about blank captions too. Otherwise they score 0."""
    size: int | None = None
    """For one that reads images, the side to decode them to."""

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        """(figures, pairs). There is at least one pair, and no caption is blank."""
        raise NotImplementedError

    def match(self, captions: Sequence[str], pixels: np.ndarray) -> np.ndarray:
        """In place of `score`, for a metric that needs the images."""
        raise NotImplementedError

    def weigh_by(self, references: Sequence[str]) -> None:
        """Take the words' weights from these captions, if the metric has any."""

    def table(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        """(figures, captions, references), for every caption against every reference. No text is blank."""
        scores = self.score([each for each in captions for _ in references], [*references] * len(captions))
        return scores.reshape(-1, len(captions), len(references))
