"""Works out whether a sweep can be scored in memory, and what it would read.

A trial's score equals that of a real run, except that an image which any member lacks counts as unreadable
for all. A threshold that is searched on a `split` step, or imported logits with differing concepts, need
ordinary trials.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from raycap.job.graph import Graph
from raycap.steps.core.combiner import Combiner
from raycap.steps.core.contract import Node

METRICS = ("f1", "f1_secondary")


@dataclass(frozen=True)
class Reach:
    """What any configuration of a sweep could read."""

    stored: list[str]
    """The nodes that no swept setting changes, and that feed those that it does."""
    lowest_score: float
    tuning_splits: list[str]


def sources(node: Node) -> list[Node]:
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
        name: {parent.name for node in nodes for parent in sources(node)} for name, nodes in forms.items()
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
