"""Scores a sweep's configurations in memory, where it changes only how stored scores are combined."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from raycap.concepts.cells import Cells
from raycap.concepts.matrices import gold_of, vocabulary_of, widened
from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.job.files import overridden
from raycap.job.graph import Graph, build_graph
from raycap.job.schema import validate
from raycap.job.space import Values
from raycap.metrics.concepts import SECONDARY_CONCEPTS
from raycap.steps.base import Node
from raycap.steps.combiner import Combiner
from raycap.store.shards import read_all

METRICS = ("f1", "f1_secondary")
# A mean of scores can round to just above all of them.
_MARGIN = 1e-5


@dataclass(frozen=True)
class Reach:
    """What any configuration of a sweep could read."""

    stored: list[str]
    """The nodes that no swept setting changes, and that feed those that it does."""
    lowest_score: float


def reach_of(variants: Sequence[Graph], swept: set[str], target: str, split: str) -> Reach | None:
    """None if some configuration needs more than combining. `variants` try each swept value alone."""
    forms: dict[str, list[Node]] = defaultdict(list)
    for graph in variants:
        for name, node in graph.nodes.items():
            forms[name].append(node)
    parents = {
        name: {parent.name for node in nodes for parent in node.parents} for name, nodes in forms.items()
    }
    varied = {name for name, nodes in forms.items() if nodes[0].step_name in swept}
    while more := {name for name in forms.keys() - varied if parents[name] & varied}:
        varied |= more

    needed = {target}
    while more := {parent for name in needed & varied for parent in parents[name]} - needed:
        needed |= more
    steps = [node.step for name in needed & varied for node in forms[name]]
    if not steps or not all(isinstance(step, Combiner) and step.combines_on(split) for step in steps):
        return None
    return Reach(sorted(needed - varied), min(cast(Combiner, step).lowest_score() for step in steps))


@dataclass(frozen=True)
class Board:
    """All that a trial needs. Its arrays reach the trials through Ray's object store, without a copy."""

    document: Mapping[str, Any]
    target: str
    cells: Cells
    stored: dict[str, np.ndarray]

    def score(self, values: Values) -> float:
        known = dict(self.stored)

        def value_of(node: Node) -> np.ndarray:
            if node.name not in known:
                inputs = [value_of(parent) for parent in node.parents]
                known[node.name] = cast(Combiner, node.step).combine(node, self.cells, inputs)
            return known[node.name]

        graph = build_graph(validate(overridden(self.document, values)), scored=False)
        return self.cells.f1(value_of(graph.nodes[self.target]))


def score_block(
    board: Board, block: Sequence[tuple[int, Values]], report: object
) -> list[float | InputError]:
    """A Tune trial. A configuration that is not a valid job fails alone."""
    outcomes: list[float | InputError] = []
    for _, values in block:
        try:
            outcomes.append(board.score(values))
        except InputError as error:
            outcomes.append(error)
    return outcomes


def load_cells(
    nodes: Sequence[Node], lowest_score: float, corpus: Corpus, split: str, metric: str
) -> tuple[Cells, dict[str, np.ndarray]]:
    """The cells that could be predicted, and each node's values in them. Matrices are read one by one."""
    labels = corpus.labels(split, "concepts")
    shared, cuis = set(labels), set()
    for node in nodes:
        rows = read_all(node.shards(split), only=labels)
        shared &= set(rows.ids)
        cuis.update(node.vocabulary(split) if node.step.yields == "scores" else vocabulary_of(rows.values))
    ids, vocabulary = [key for key in labels if key in shared], sorted(cuis)

    def matrix(node: Node) -> np.ndarray:
        values = read_all(node.shards(split), only=shared).take(ids).values
        if node.step.yields == "scores":
            return widened(values, node.vocabulary(split), vocabulary)
        return gold_of(values, vocabulary).present

    whole = lowest_score == -np.inf
    possible = np.full((len(ids), len(vocabulary)), whole)
    for values in map(matrix, () if whole else nodes):
        possible |= (
            values if values.dtype == bool else values >= lowest_score - _MARGIN * (1 + abs(lowest_score))
        )

    # Rejected images come last. They have no cells, and score as empty predictions.
    order = [*ids, *(key for key in labels if key not in shared)]
    truth, counted = [labels[key] for key in order], None
    if metric == "f1_secondary":
        manual = corpus.split(split).manual or {}
        truth = [sorted(SECONDARY_CONCEPTS.intersection(manual.get(key, ()))) for key in order]
        counted = np.broadcast_to([cui in SECONDARY_CONCEPTS for cui in vocabulary], possible.shape)[possible]
    gold = gold_of(truth, vocabulary)
    scored = np.ones(len(order), bool) if counted is None else gold.sizes > 0
    if not scored.any():
        raise InputError(f"No image of the {split} split counts toward {metric}.")
    fitting = gold_of([labels[key] for key in ids], vocabulary) if whole else None
    images = np.nonzero(possible)[0].astype(np.int32)
    cells = Cells(images, gold.present[: len(ids)][possible], counted, gold.sizes, scored, fitting)
    return cells, {node.name: matrix(node)[possible] for node in nodes}
