"""`expected_f1`: for each image, the concept set of best expected F1. It needs no labels.

It takes the scores for independent probabilities. After `kernel_ridge`, a `threshold` does better, because
the ridge's noise in hundreds of rare concepts adds up to concepts that are not there.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from raycap.concepts.cells import Cells
from raycap.concepts.expected import best_expected_sets
from raycap.concepts.matrices import concept_lists
from raycap.errors import InputError
from raycap.steps.core.combiner import Combiner
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.stage import Compute, Site, Stage


class ExpectedF1(Combiner):
    kind = "expected_f1"
    yields = "concepts"

    scores: Annotated[str, Input("scores")]
    """The step that gives each concept's probability."""
    power: float = Field(1.0, gt=0)
    """Scores are first raised to this power, which calibrates a model that is too sure or not sure enough."""
    most: int = Field(20, ge=1, le=100)
    """The most concepts to predict for an image."""

    def lowest_score(self) -> float:
        return -np.inf

    def combine(self, node: Node, cells: Cells, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return self._choose(cells.as_matrix(inputs[0])).ravel()

    def stage(self, site: Site) -> Stage:
        source = site.node.input("scores")
        return Stage([source], partial(self._chooser, site.vocabulary(source)))

    def _chooser(self, vocabulary: list[str]) -> Compute:
        return lambda ids, scores: concept_lists(self._choose(scores), scores, vocabulary)

    def _choose(self, scores: np.ndarray) -> np.ndarray:
        if scores.min() < 0 or scores.max() > 1 + 1e-5:
            raise InputError(
                f"expected_f1 needs probabilities, and '{self.scores}' has scores outside 0 to 1."
            )
        return best_expected_sets(scores**self.power, self.most)
