"""Keeps the scores of the chosen concepts alone, so that the others need not be stored."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from raycap.corpus.submissions import concepts_of
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.stage import Compute, Site, Stage, StagedStep


class Probabilities(StagedStep):
    """`raycap predict` adds it to a job. No job file names it."""

    kind = "probabilities"
    yields = "probabilities"
    work = "tasks"
    follows = True

    concepts: Annotated[str, Input("concepts")]
    scores: Annotated[list[str], Input("scores")]

    @staticmethod
    def of(concepts: Node, scores: list[Node]) -> Node:
        step = Probabilities(
            use=Probabilities.kind, concepts=concepts.name, scores=[each.name for each in scores]
        )
        return Node(f"{concepts.name}:probabilities", step, {"concepts": [concepts], "scores": scores})

    def stage(self, site: Site) -> Stage:
        columns = [columns_of(site.vocabulary(each)) for each in site.node.inputs["scores"]]
        return Stage(site.node.parents, partial(_look_up, columns))


def scores_behind(node: Node) -> list[Node]:
    """The steps whose scores these concepts were chosen by: one for a threshold, and several for a vote."""
    if node.step.yields == "scores":
        return [node]
    parents = node.parents if node.step.yields == "concepts" else []
    return list(dict.fromkeys(each for parent in parents for each in scores_behind(parent)))


def columns_of(vocabulary: Sequence[str]) -> dict[str, int]:
    return {cui: column for column, cui in enumerate(vocabulary)}


def mean_scores(
    cuis: Sequence[str], columns: Sequence[Mapping[str, int]], rows: Sequence[Any]
) -> list[float]:
    """Of one image in several steps. As in a blend, a step that lacks a concept gives 0."""
    pairs = zip(columns, rows, strict=True)
    first, *others = ([row.item(own[cui]) if cui in own else 0.0 for cui in cuis] for own, row in pairs)
    return [sum(each) / len(rows) for each in zip(first, *others, strict=True)] if others else first


def _look_up(columns: Sequence[Mapping[str, int]]) -> Compute:
    return lambda ids, concepts, *scores: [
        list(map(repr, mean_scores(concepts_of(chosen), columns, rows)))
        for chosen, *rows in zip(concepts, *scores, strict=True)
    ]
