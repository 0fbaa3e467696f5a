"""`blend`: weighted soft voting, the mean of several steps' scores."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from raycap.concepts.cells import Cells
from raycap.concepts.matrices import widened
from raycap.concepts.votes import blend
from raycap.steps.core.combiner import Ensemble
from raycap.steps.core.contract import Compute, Context, Facts, Input, Node, streamed
from raycap.steps.core.row_mapping import map_rows


class Blend(Ensemble):
    kind = "blend"
    yields = "scores"

    of: Annotated[list[str], Input("scores")] = Field(min_length=1)
    """The steps whose scores are averaged."""

    def combine(self, node: Node, cells: Cells, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return blend(inputs, self.weights_of(node))

    @streamed
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        members = context.node.inputs["of"]
        vocabularies = [member.vocabulary(splits[0]) for member in members]
        vocabulary = sorted(set().union(*vocabularies))
        build = partial(_blender, vocabularies, vocabulary, self.weights_of(context.node))
        return map_rows(context, splits, members, build, facts={"vocabulary": vocabulary})


def _blender(vocabularies: list[list[str]], vocabulary: list[str], weights: list[float]) -> Compute:
    return lambda ids, *scores: blend(
        [widened(*member, vocabulary) for member in zip(scores, vocabularies, strict=True)], weights
    )
