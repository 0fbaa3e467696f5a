"""Chooses the steps that run as one pipeline, so that they share a decode and store nothing between them.

Ensemble members, `embed` steps, and `caption` steps with one model run together. Thresholds, votes and blends
join the steps before them once they are fitted. Explanations, `rewrite`, chat steps and models of unknown
size run alone, as does a step that sets `resources.workers`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from raycap.engine.resources import Placement, Resources
from raycap.pipeline.room import loads_a_network
from raycap.steps.core.contract import Node
from raycap.steps.core.stage import StagedStep, feeds, follows, rides, streams

MOST_MODELS = 32
"""A worker holds all the models of its pipeline."""


@dataclass
class Fusing:
    waiting: Mapping[Node, Placement]
    """The steps that have yet to start, each after its inputs."""
    due: Collection[Node]
    """Those, and the ones that are running."""
    readers: Callable[[Node], Collection[Node]]
    """For a step whose rows need not be stored, the steps that read them."""
    fit_together: Callable[[Sequence[Node], Placement], bool]

    def siblings(self, node: Node) -> list[Node]:
        """The other steps of its kind that decode the same images or load the same model."""

        def key(each: Node) -> object:
            field = each.step.shares if isinstance(each.step, StagedStep) and _is_free(each) else None
            return field and (each.step.kind, each.input(field), self.waiting[each])

        alike = (each for each in self.waiting if each is not node and key(node) and key(each) == key(node))
        return list(alike)[: MOST_MODELS - 1]

    def awaits_a_ride(self, node: Node) -> bool:
        others = (each for each in self.waiting if streams(each) and not rides(each))
        return rides(node) and any(map(partial(_share_an_input, node), others))

    def pipeline_from(self, heads: Sequence[Node]) -> list[Node]:
        """The heads, with all that can run beside them or take their rows at once."""
        if not streams(heads[0]):
            return list(heads)
        joined, placement = [heads[0]], self.waiting[heads[0]]
        for head in heads[1:]:
            joined += [head] * _is_new(head, joined)
        size = 0
        while size < (size := len(joined)):
            for node in self.waiting:
                if (
                    node not in joined
                    and self._can_join(node, joined)
                    and self._gains(node, joined, placement)
                ):
                    joined.append(node)
                if node in joined and node.step.yields == "tokens":
                    joined += self._up_to_readers(node, joined, placement)
        return sorted(joined, key=lambda node: (node is not heads[0], list(self.waiting).index(node)))

    def _can_join(self, node: Node, joined: Sequence[Node]) -> bool:
        is_ready = all(each in joined or each not in self.due for each in node.lineage()[:-1])
        is_fitted = node.fitted is None or node.fitted.is_stored
        return streams(node) and is_ready and _is_new(node, joined) and is_fitted

    def _gains(self, node: Node, joined: Sequence[Node], placement: Placement) -> bool:
        if rides(node):
            return any(map(partial(_share_an_input, node), joined))
        if follows(node):
            decoded = {parent for each in joined for parent in each.parents if feeds(parent)}
            return any(each in joined or each in decoded for each in node.parents)
        # A CPU's worker gains little from another model, and would lose its threads to the slowest.
        if not (
            placement.gpus and self.waiting[node] == placement and _is_free(node) and _is_free(joined[0])
        ):
            return False
        near = {*joined, *(parent for each in joined for parent in each.parents if parent.step.applies)}
        return not near.isdisjoint(node.parents) and self._has_room([*joined, node], placement)

    def _up_to_readers(self, tokens: Node, joined: Sequence[Node], placement: Placement) -> list[Node]:
        """Tokens are so large that steps for CPUs join too, such as retrieval, if then none are stored."""
        needed = {each for reader in self.readers(tokens) for each in reader.lineage()}
        more: list[Node] = []
        for node in (each for each in self.waiting if each in needed and each not in joined):
            is_placed = self.waiting[node] == placement or (
                not self.waiting[node].gpus and _makes_do(node, placement)
            )
            if not (is_placed and self._can_join(node, [*joined, *more])):
                return []
            more.append(node)
        return more if more and self._has_room([*joined, *more], placement) else []

    def _has_room(self, nodes: Sequence[Node], placement: Placement) -> bool:
        models = [node for node in nodes if not (follows(node) or rides(node))]
        return len(models) <= MOST_MODELS and self.fit_together(models, placement)


def _share_an_input(one: Node, other: Node) -> bool:
    return not set(one.parents).isdisjoint(other.parents)


def _is_free(node: Node) -> bool:
    """A step that asks for a number of workers is meant to run beside others."""
    needs = node.step.needs()
    return streams(node) and needs is not None and needs[1].workers is None


def _makes_do(node: Node, placement: Placement) -> bool:
    """Whether a step for CPUs can run on these workers' cores. A network cannot on a GPU worker's one."""
    _, asked = node.step.needs() or (None, Resources())
    is_open = asked.workers is None and asked.cpus is None
    return is_open and not (placement.gpus and loads_a_network(node))


def _is_new(node: Node, joined: Sequence[Node]) -> bool:
    """Two steps with the same settings share their results, so the second only finds them."""
    return all(each.keys.isdisjoint(node.keys) for each in joined)
