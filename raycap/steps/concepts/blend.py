"""`blend`: weighted soft voting, the mean of several steps' scores.

A concept that a member does not know scores 0 for that member.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from raycap.concepts.cells import Cells
from raycap.concepts.matrices import widened
from raycap.concepts.votes import blend
from raycap.steps.core.combiner import Ensemble
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.stage import Compute, Site, Stage


class Blend(Ensemble):
    kind = "blend"
    yields = "scores"

    of: Annotated[list[str], Input("scores")] = Field(min_length=1)
    """The steps whose scores are averaged."""

    def combine(self, node: Node, cells: Cells, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return blend(inputs, self.weights_of(node))

    def stage(self, site: Site) -> Stage:
        members = site.node.inputs["of"]
        vocabularies = list(map(site.vocabulary, members))
        vocabulary = sorted(set().union(*vocabularies))
        load = partial(_blender, vocabularies, vocabulary, self.weights_of(site.node))
        return Stage(members, load, facts={"vocabulary": vocabulary})


def _blender(vocabularies: list[list[str]], vocabulary: list[str], weights: list[float]) -> Compute:
    return lambda ids, *scores: blend(
        [widened(*member, vocabulary) for member in zip(scores, vocabularies, strict=True)], weights
    )
