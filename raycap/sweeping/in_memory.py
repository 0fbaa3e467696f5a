"""Scores a sweep's configurations in memory, where it changes only how stored scores are combined."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import numpy as np

from raycap.concepts.cells import Cells
from raycap.concepts.matrices import gold_of, vocabulary_of, widened
from raycap.corpus.corpus import Corpus, natural
from raycap.errors import InputError
from raycap.job.graph import Graph, build_graph
from raycap.job.spec.files import overridden
from raycap.job.spec.schema import validate
from raycap.metrics.concept_f1 import SECONDARY_CONCEPTS
from raycap.steps.core.combiner import Combiner
from raycap.steps.core.contract import Node
from raycap.store.shards import read_all
from raycap.sweeping.space import Values

METRICS = ("f1", "f1_secondary")
# A mean of scores can round to just above all of them.
_MARGIN = 1e-5


@dataclass(frozen=True)
class Reach:
    """What any configuration of a sweep could read."""

    stored: list[str]
    """The nodes that no swept setting changes, and that feed those that it does."""
    lowest_score: float
    tuning_splits: list[str]


def _sources(node: Node) -> list[Node]:
    return [parent for parent in node.parents if parent.step.applies]


def reached_by(swept: set[str], graphs: Sequence[Graph]) -> set[str]:
    """The nodes that are one of the swept steps, or are built on one, in any of these graphs."""
    return {
        name
        for graph in graphs
        for name, node in graph.nodes.items()
        if any(each.step_name in swept for each in node.lineage())
    }


def reach_of(variants: Sequence[Graph], swept: set[str], target: str) -> Reach | None:
    """None if some configuration needs more than combining. `variants` try each swept value alone."""
    forms: dict[str, list[Node]] = defaultdict(list)
    for graph in variants:
        for name, node in graph.nodes.items():
            forms[name].append(node)
    parents = {
        name: {parent.name for node in nodes for parent in _sources(node)} for name, nodes in forms.items()
    }
    varied = reached_by(swept, variants)
    while more := {name for name in forms.keys() - varied if parents[name] & varied}:
        varied |= more

    needed = {target}
    while more := {parent for name in needed & varied for parent in parents[name]} - needed:
        needed |= more
    steps = [node.step for name in needed & varied for node in forms[name]]
    if not steps or not all(isinstance(step, Combiner) and step.combines() for step in steps):
        return None
    combiners = cast(list[Combiner], steps)
    tuning = sorted({split for step in combiners if (split := step.tuning_split())})
    return Reach(sorted(needed - varied), min(step.lowest_score() for step in combiners), tuning)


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
                inputs = [value_of(parent) for parent in _sources(node)]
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
    nodes: Sequence[Node], reach: Reach, corpus: Corpus, split: str, metric: str
) -> tuple[Cells, dict[str, np.ndarray]] | None:
    """The cells that could be predicted, and each node's values in them. Matrices are read one by one.

    None if a concept that one model lacks cannot be scored 0 for it, because its scores go below that.
    """
    labels = {name: corpus.labels(name, "concepts") for name in dict.fromkeys([split, *reach.tuning_splits])}
    ids, vocabulary, comparable = _common_ground(nodes, labels)
    if not comparable:
        return None

    def matrix(node: Node) -> np.ndarray:
        parts = [read_all(node.shards(name), only=labels[name]).take(ids[name]).values for name in labels]
        if node.step.yields == "scores":
            return widened(np.concatenate(parts), node.vocabulary(split), vocabulary)
        return gold_of([*chain(*parts)], vocabulary).present

    rows, lowest = sum(map(len, ids.values())), reach.lowest_score
    possible = np.full((rows, len(vocabulary)), lowest == -np.inf)
    for values in map(matrix, () if lowest == -np.inf else nodes):
        possible |= values if values.dtype == bool else values >= lowest - _MARGIN * (1 + abs(lowest))

    # The scored split comes first. Its rejected images come last: they have no cells, and so predict nothing.
    truth, counted = labels[split], None
    if metric == "f1_secondary":
        manual = corpus.split(split).manual or {}
        truth = {key: sorted(SECONDARY_CONCEPTS.intersection(manual.get(key, ()))) for key in truth}
        counted = np.broadcast_to([cui in SECONDARY_CONCEPTS for cui in vocabulary], possible.shape)[possible]
    rejected, others = sorted(truth.keys() - set(ids[split])), rows - len(ids[split])
    gold = gold_of(
        [*map(truth.__getitem__, ids[split]), *[[]] * others, *map(truth.__getitem__, rejected)], vocabulary
    )
    scored = np.ones(len(gold.sizes), bool) if counted is None else gold.sizes > 0
    scored[len(ids[split]) : rows] = False
    if not scored.any():
        raise InputError(f"No image of the {split} split counts toward {metric}.")

    tuning, start = {}, 0
    for name, keys in ids.items():
        if name in reach.tuning_splits:
            tuning[name] = (
                slice(start, start + len(keys)),
                gold_of([labels[name][key] for key in keys], vocabulary),
            )
        start += len(keys)
    images = (np.flatnonzero(possible) // len(vocabulary)).astype(np.int32)
    cells = Cells(images, gold.present[:rows][possible], counted, gold.sizes, scored, len(vocabulary), tuning)
    return cells, {node.name: matrix(node)[possible] for node in nodes}


def _common_ground(
    nodes: Sequence[Node], labels: Mapping[str, Mapping[str, Any]]
) -> tuple[dict[str, list[str]], list[str], bool]:
    """The labelled images that every node has, all the nodes' concepts, and whether 0 can fill in."""
    ids, cuis, signed = {}, set(), []
    for split, labelled in labels.items():
        ids[split] = sorted(labelled, key=natural)
        for node in nodes:
            rows = read_all(node.shards(split), only=labelled)
            ids[split] = list(filter(set(rows.ids).__contains__, ids[split]))
            own = node.vocabulary(split) if node.step.yields == "scores" else vocabulary_of(rows.values)
            cuis.update(own)
            if node.step.yields == "scores" and np.min(rows.values, initial=0) < 0:
                signed.append(own)
        if not ids[split]:
            raise InputError(f"No image of the {split} split is both readable and labelled.")
    return ids, sorted(cuis), all(len(own) == len(cuis) for own in signed)
