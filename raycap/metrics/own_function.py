"""Scores captions with a function of the user's."""

from collections.abc import Sequence

import numpy as np

from raycap.errors import InputError
from raycap.metrics.scorer import Scorer
from raycap.plugins.loading import blamed_on, load


class OwnFunction(Scorer):
    scores_blanks = True

    def __init__(self, name: str, code: str) -> None:
        self.name, self.function = name, load(code)

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        with blamed_on(self.name):
            returned = self.function(list(captions), list(references))
        try:
            scores = np.array([float(each) for each in returned])
        except (TypeError, ValueError):
            scores = None
        if scores is None or len(scores) != len(captions) or not np.isfinite(scores).all():
            raise InputError(
                f"{self.name} must return a finite number for each of its {len(captions)} predictions, "
                f"and returned {returned!r:.80}."
            )
        return scores[None]
