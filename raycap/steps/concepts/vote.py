"""`vote`: AUEB's ensembles of predicted concept sets. A vote can be a member of another."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Annotated

import numpy as np
from pydantic import Field

from raycap.concepts.cells import Cells
from raycap.concepts.matrices import concept_lists, gold_of, vocabulary_of
from raycap.concepts.votes import Rule, tally, vote
from raycap.errors import InputError
from raycap.steps.core.combiner import Ensemble
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.stage import Compute, Site, Stage


class Vote(Ensemble):
    kind = "vote"
    yields = "concepts"

    of: Annotated[list[str], Input("concepts")] = Field(min_length=1)
    """The steps whose concepts are the votes."""
    rule: Rule = "at_least"
    """Keep a concept with any vote (`union`), all votes (`intersection`) or `level` votes (`at_least`).
    `partial_intersection` asks for all, or for `level` in an image where no concept has all."""
    level: float | None = Field(None, gt=0)
    """The votes that a concept needs, under `at_least` and `partial_intersection`."""

    def check(self, node: Node) -> None:
        super().check(node)
        if self.rule in ("at_least", "partial_intersection"):
            if self.level is None:
                raise InputError(f"the rule {self.rule} needs a `level`, the number of votes")
            if not self.weights and self.level > len(node.inputs["of"]):
                raise InputError(f"{len(node.inputs['of'])} members can never reach the level {self.level:g}")

    def combine(self, node: Node, cells: Cells, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return vote(inputs, self.weights_of(node), self.rule, self.level, cells.images)

    def ranks(self, node: Node, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return tally(inputs, self.weights_of(node))

    def stage(self, site: Site) -> Stage:
        return Stage(site.node.inputs["of"], partial(self._voter, self.weights_of(site.node)))

    def _voter(self, weights: list[float]) -> Compute:
        def compute(ids: list[str], *members: list[list[str]]) -> list[list[str]]:
            vocabulary = vocabulary_of(chain(*members))
            chosen = [gold_of(member, vocabulary).present for member in members]
            images = np.broadcast_to(np.arange(len(ids))[:, None], chosen[0].shape)
            elected = vote(chosen, weights, self.rule, self.level, images)
            return concept_lists(elected, tally(chosen, weights), vocabulary)

        return compute
