"""Chooses the steps that run as one stream, and works through their missing shards."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from raycap.engine.mapper import LazyItems
from raycap.engine.resources import Placement
from raycap.job.plan import Part, Plan
from raycap.steps.core.contract import Context, Facts, Feed, Node, Stage
from raycap.steps.core.row_mapping import require_written
from raycap.steps.core.stream import Passed, Stream, StreamWork
from raycap.store.results import PASSED
from raycap.store.shards import Shard

MOST_MODELS = 32
"""A worker holds all the models of its stream."""


def siblings_of(node: Node, waiting: Mapping[Node, Placement]) -> list[Node]:
    """The other steps that decode the same images or load the same model, on workers of the same size."""

    def key(each: Node) -> object:
        needs = each.step.needs()
        # A step that asks for a number of workers is meant to run beside others.
        return each.step.streams and needs and needs[1].workers is None and each.step.shares(each)

    if not (own := key(node)):
        return []
    alike = (each for each in waiting if each is not node and waiting[each] == waiting[node])
    return [each for each in alike if key(each) == own][: MOST_MODELS - 1]


def stream_from(heads: Sequence[Node], waiting: Collection[Node], due: Collection[Node]) -> list[Node]:
    """The heads, with the light steps that can take their rows at once. `waiting` is in the plan's order."""
    stream: list[Node] = []
    keys: set[str] = set()

    def follows(node: Node) -> bool:
        is_ready = all(each in stream or each is node or each not in due for each in node.lineage())
        return is_ready and (node.fitted is None or node.fitted.is_stored)

    for node in dict.fromkeys(
        [*heads, *(each for each in waiting if each.step.follows and each.step.streams)]
    ):
        joins = node in heads or (heads[0].step.streams and any(each in stream for each in node.parents))
        # Two steps with the same settings share their results, so the second only finds them.
        if joins and keys.isdisjoint(node.keys) and (node in heads or follows(node)):
            stream.append(node)
            keys |= node.keys
    return stream


class Streaming:
    """`splits` has each step after its inputs, with the splits whose results are leased for it."""

    def __init__(
        self, plan: Plan, splits: Mapping[Node, Sequence[str]], context: Callable[[Node], Context]
    ) -> None:
        self.plan, self.splits, self.context = plan, splits, context
        self.parts = [(node, split) for node, names in splits.items() for split in names]
        self.kept = {part for part in self.parts if not self._passes(part)}
        self.stages: dict[Node, Stage] = {}
        fed = dict.fromkeys((each, split) for node, split in self.parts for each in plan.fed(node, split))
        self.feeds: dict[Node, Feed] = {node: node.step.feed(context(node)) for node, _ in fed}
        self.fed = set(fed)
        self.unrecorded = [(node, split) for node, split in fed if not node.rows[split].is_stored]

    def run(self) -> tuple[dict[Part, Facts], dict[Node, float]]:
        """Returns what each record should say, and each step's share of the time."""
        try:
            facts = self._collect_stages()
            seconds = self._work()
        finally:
            for node in self.splits:
                node.promised = None
        for node, split in self.kept:
            require_written(self.context(node), [split])
        shares = {node: seconds[node.name] / (seconds.total() or 1) for node in (*self.feeds, *self.splits)}
        return {
            part: facts[part] | ({} if part in self.kept else {PASSED: True}) for part in self.parts
        }, shares

    def feed_facts(self) -> dict[Part, Facts]:
        return {
            (node, split): {"rejects": node.rows[split].noted_rejects()} for node, split in self.unrecorded
        }

    def _passes(self, part: Part) -> bool:
        readers, split = self.plan.may_pass.get(part), part[1]
        return readers is not None and all(
            (each, split) in self.parts or not self.plan.lacks(each, split) for each in readers
        )

    def _collect_stages(self) -> dict[Part, Facts]:
        facts: dict[Part, Facts] = {}
        for node, splits in self.splits.items():
            handed: list[Stage] = []
            applied = node.step.apply(replace(self.context(node), on_stage=handed.append), splits)
            (self.stages[node],) = handed
            facts |= {(node, split): each for split, each in applied.items()}
        return facts

    def _work(self) -> Counter[str]:
        head, splits = next(iter(self.splits)), dict.fromkeys(split for _, split in self.parts)
        context, seconds = self.context(head), Counter[str]()
        shards = [shard for split in splits for shard in self._missing_shards(split)]
        total = sum(len(self.plan.corpus.splits[split].ids) for split in splits)
        done = total - sum(self._images(split, number) for split, number, *_ in shards)
        used = {node for _, _, nodes, _ in shards for node in nodes}
        stream = Stream(
            {node.name: feed.mapper for node, feed in self.feeds.items()},
            {node.name: stage for node, stage in self.stages.items() if node in used},
            context.shard_size,
        )
        with context.counting(total) as meter:

            def on_shard(passed: Passed) -> None:
                nonlocal done
                seconds.update(passed.seconds)
                meter.update(done := done + passed.images)
                context.stop_if_cancelled()

            context.runner.map(stream, LazyItems(self._item, shards), context.placement, on_shard)
        return seconds

    def _missing_shards(self, split: str) -> list[tuple[str, int, tuple[Node, ...], tuple[Node, ...]]]:
        """Each with the steps to compute for it, and the feeds that have left no note of it."""
        nodes = [node for node, each in self.parts if each == split]
        feeds = [node for node, each in self.unrecorded if each == split]
        stored, found = {node: node.rows[split].names() for node in (*nodes, *feeds)}, []
        for number in range(nodes[0].shard_counts[split]):
            wanted: set[Node] = set()
            computed: list[Node] = []
            for node in reversed(nodes):
                is_wanted = node in wanted or (node, split) in self.kept
                if is_wanted and _shard(node, split, number).name not in stored[node]:
                    computed.insert(0, node)
                    wanted.update(self.stages[node].inputs)
            unnoted = [each for each in feeds if _shard(each, split, number).rejects_name not in stored[each]]
            if computed or unnoted:
                found.append((split, number, tuple(computed), tuple(unnoted)))
        return found

    def _item(self, split: str, number: int, computed: Sequence[Node], unnoted: Sequence[Node]) -> StreamWork:
        read = {each for node in computed for each in self.stages[node].inputs}.difference(computed)
        fed = {node for node in (*read, *unnoted) if (node, split) in self.fed}
        return StreamWork(
            {node.name: _shard(node, split, number) for node in read - fed},
            {
                node.name: self.feeds[node].item(split, _shard(node, split, number), node in unnoted)
                for node in fed
            },
            {node.name: _shard(node, split, number) for node in computed},
            frozenset(node.name for node in computed if (node, split) in self.kept),
            self._images(split, number),
        )

    def _images(self, split: str, number: int) -> int:
        size = self.plan.job.shard_size
        return min(size, len(self.plan.corpus.splits[split].ids) - number * size)


def _shard(node: Node, split: str, number: int) -> Shard:
    return Shard(node.rows[split], number, node.has_text)
