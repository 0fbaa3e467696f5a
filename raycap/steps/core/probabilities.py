"""Keeps the scores of the chosen concepts alone, so that the others need not be stored."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from raycap.corpus.submissions import concepts_of
from raycap.steps.core.contract import Compute, Context, Facts, Input, Node, RayStep, streamed
from raycap.steps.core.row_mapping import map_rows


class Probabilities(RayStep):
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

    @streamed
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        node = context.node
        columns = [columns_of(each, splits[0]) for each in node.inputs["scores"]]
        return map_rows(context, splits, node.parents, partial(_look_up, columns))


def scores_behind(node: Node) -> list[Node]:
    """The steps whose scores these concepts were chosen by: one for a threshold, and several for a vote."""
    if node.step.yields == "scores":
        return [node]
    parents = node.parents if node.step.yields == "concepts" else []
    return list(dict.fromkeys(each for parent in parents for each in scores_behind(parent)))


def columns_of(scores: Node, split: str) -> dict[str, int]:
    return {cui: column for column, cui in enumerate(scores.vocabulary(split))}


def mean_score(cui: str, columns: Sequence[Mapping[str, int]], rows: Sequence[Any]) -> float:
    """Of one image in several steps. As in a blend, a step that lacks the concept gives 0."""
    return sum(float(row[each[cui]]) for each, row in zip(columns, rows, strict=True) if cui in each) / len(
        rows
    )


def _look_up(columns: Sequence[Mapping[str, int]]) -> Compute:
    return lambda ids, concepts, *scores: [
        [repr(mean_score(cui, columns, rows)) for cui in concepts_of(chosen)]
        for chosen, *rows in zip(concepts, *scores, strict=True)
    ]
