"""Reads the stored inputs of a sweep once, and keeps the cells that some configuration could predict."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from raycap.concepts.cells import Cells
from raycap.concepts.matrices import gold_of, vocabulary_of, widened
from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.metrics.concept_f1 import SECONDARY_CONCEPTS
from raycap.steps.core.contract import Node
from raycap.store.shards import Rows
from raycap.sweeping.in_memory.reach import Reach

# A mean of scores can round to just above all of them.
_MARGIN = 1e-5

_Labels = Mapping[str, Mapping[str, Any]]


def load_cells(
    nodes: Sequence[Node], reach: Reach, corpus: Corpus, split: str, metric: str
) -> tuple[Cells, dict[str, np.ndarray]] | None:
    """The cells, image by image, and each node's values in them. One shard of each node is held at a time.

    None if a concept that one model lacks cannot be scored 0 for it, because its scores go below that.
    """
    labels = {name: corpus.labels(name, "concepts") for name in dict.fromkeys([split, *reach.tuning_splits])}
    own = {node: node.vocabulary(split) for node in nodes if node.step.yields == "scores"}
    listed = {
        node: {name: [shard.read() for shard in node.shards(name)] for name in labels}
        for node in nodes
        if node not in own
    }
    named = (rows.values for splits in listed.values() for rows in chain(*splits.values()))
    vocabulary = vocabulary_of([*own.values(), *chain(*named)])
    lowest = reach.lowest_score - _MARGIN * (1 + min(abs(reach.lowest_score), 1e30))

    def shards(node: Node, name: str) -> Iterator[Rows]:
        return iter(listed[node][name]) if node in listed else (shard.read() for shard in node.shards(name))

    def matrix(node: Node, rows: Rows, keys: list[str]) -> np.ndarray:
        values = (rows if rows.ids == keys else rows.take(keys)).values
        return widened(values, own[node], vocabulary) if node in own else gold_of(values, vocabulary).present

    ids: dict[str, list[str]] = {name: [] for name in labels}
    places, kept = [], []
    for name, labelled in labels.items():
        for parts in zip(*(shards(node, name) for node in nodes), strict=True):
            shared = set.intersection(*(set(rows.ids) for rows in parts))
            if not (keys := [key for key in parts[0].ids if key in shared and key in labelled]):
                continue
            matrices = [matrix(node, rows, keys) for node, rows in zip(nodes, parts, strict=True)]
            possible = np.full(matrices[0].shape, reach.lowest_score == -np.inf)
            for node, values in zip(nodes, matrices, strict=True):
                if node in own and len(own[node]) < len(vocabulary) and values.min() < 0:
                    return None
                possible |= values >= lowest if node in own else values
            found = np.flatnonzero(possible)
            places.append(found + sum(map(len, ids.values())) * len(vocabulary))
            kept.append([values.take(found) for values in matrices])
            ids[name] += keys
        if not ids[name]:
            raise InputError(f"No image of the {name} split is both readable and labelled.")

    stored = {node.name: np.concatenate([each[at] for each in kept]) for at, node in enumerate(nodes)}
    truth = labels[split]
    if metric == "f1_secondary":
        manual = corpus.split(split).manual or {}
        truth = {key: sorted(SECONDARY_CONCEPTS.intersection(manual.get(key, ()))) for key in truth}
    cells = _cells(
        np.concatenate(places), vocabulary, ids, truth, _tuning(reach, ids, labels, vocabulary), metric
    )
    if not cells.scored.any():
        raise InputError(f"No image of the {split} split counts toward {metric}.")
    return cells, stored


def _tuning(
    reach: Reach, ids: Mapping[str, list[str]], labels: _Labels, vocabulary: list[str]
) -> dict[str, Any]:
    tuning, start = {}, 0
    for name, keys in ids.items():
        if name in reach.tuning_splits:
            gold = gold_of([labels[name][key] for key in keys], vocabulary)
            tuning[name] = slice(start, start + len(keys)), gold
        start += len(keys)
    return tuning


def _cells(
    places: np.ndarray,
    vocabulary: list[str],
    ids: Mapping[str, list[str]],
    truth: Mapping[str, Any],
    tuning: dict[str, Any],
    metric: str,
) -> Cells:
    """The scored split comes first. Its rejected images come last, with no cells: they predict nothing."""
    read, rows = next(iter(ids.values())), sum(map(len, ids.values()))
    rejected = sorted(truth.keys() - set(read))
    lists: list[Any] = [
        *map(truth.__getitem__, read),
        *[[]] * (rows - len(read)),
        *map(truth.__getitem__, rejected),
    ]
    gold, counted = gold_of(lists, vocabulary), None
    scored = np.ones(len(lists), bool)
    if metric == "f1_secondary":
        counted = np.array([cui in SECONDARY_CONCEPTS for cui in vocabulary], bool)[places % len(vocabulary)]
        scored = gold.sizes > 0
    elif gold.unknown is not None:
        counted = ~gold.unknown.take(places)
    scored[len(read) : rows] = False
    images = (places // len(vocabulary)).astype(np.int32)
    return Cells(images, gold.present.take(places), counted, gold.sizes, scored, len(vocabulary), tuning)
