"""Has a run learn what its training images look like, and flag the images that are unlike them."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.job.graph import Graph
from raycap.job.plan import Targets, demand
from raycap.job.run_record import FAMILIAR, RUN
from raycap.novelty.familiar import Familiar
from raycap.progress import Progress
from raycap.steps.core.contract import Node
from raycap.steps.core.stage import feeds
from raycap.steps.kinds import textures_step
from raycap.store.shards import read_all

FEWEST = {"train": 50, "valid": 10}
_SAMPLE = 4096


def with_textures(graph: Graph, targets: Targets, corpus: Corpus, progress: Progress) -> Targets:
    """A whole job's targets. They gain the textures if a submitted step learns from images."""
    wanted = demand(graph, targets)
    behind = (each for node in graph.submitted.values() for each in node.lineage())
    if not (pixels := next((each for each in behind if feeds(each) and "train" in wanted[each]), None)):
        return targets
    if any(name not in corpus.splits or len(corpus.splits[name].ids) < FEWEST[name] for name in FEWEST):
        progress.say(
            "Note: this run will not flag images that are unlike its training images. That takes "
            f"{FEWEST['train']} in train and {FEWEST['valid']} in valid."
        )
        return targets
    return {**targets, _added(graph, pixels): [*FEWEST, *wanted[pixels] & {"test"}]}


def learn(graph: Graph, corpus: Corpus, false_flags: float) -> None:
    """Call it once the textures are stored. It is too quick to be worth a stored result of its own."""
    if node := graph.textures:
        # In a final fit, train holds the valid images too.
        train, valid = _sample(node, corpus, "train", set(corpus.splits["valid"].ids)), _sample(node, corpus)
        if train and len(valid) > 1:
            graph.familiar = Familiar.learnt(train, valid, false_flags)


def record_of(graph: Graph) -> dict[str, Any]:
    """For run.json."""
    if not (graph.textures and graph.familiar):
        return {}
    return {FAMILIAR: {"pixels": graph.textures.input("images").name, **graph.familiar.as_record()}}


def add_flag(graph: Graph, record: Mapping[str, Any]) -> list[Node]:
    """Has a pinned graph flag images as its run did. Returns the step that it adds, if the run had one."""
    if FAMILIAR not in record:
        return []
    try:
        pixels, graph.familiar = (
            graph.nodes[record[FAMILIAR]["pixels"]],
            Familiar.from_record(record[FAMILIAR]),
        )
    except (LookupError, TypeError, ValueError):
        raise InputError(f"'{FAMILIAR}' in {RUN} is damaged. Running its job again writes it anew.") from None
    return [_added(graph, pixels)]


def _added(graph: Graph, pixels: Node) -> Node:
    node = Node(f"{pixels.name}:textures", textures_step(pixels.name), {"images": [pixels]})
    graph.nodes[node.name] = node
    return node


def _sample(node: Node, corpus: Corpus, split: str = "valid", but: Container[str] = ()) -> list[np.ndarray]:
    """From shards all over the split, since neighbouring IDs are often of one kind."""
    shards = node.shards(split)[:: max(1, len(corpus.splits[split].ids) // _SAMPLE)]
    rows = dict(zip(*read_all(shards), strict=True))
    return [row for key, row in rows.items() if key not in but] or list(rows.values())
