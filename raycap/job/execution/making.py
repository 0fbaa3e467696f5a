"""Makes the missing results of one step, or of several in one pipeline, and writes their records."""

import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Event

from raycap.engine.cluster.runtime import Runtime
from raycap.engine.failures import Cancelled
from raycap.engine.resources import Placement
from raycap.job.execution.counting import counted
from raycap.job.execution.streaming import stream
from raycap.job.plan import ON_DRIVER, Part, Plan
from raycap.job.rejects import require_few
from raycap.pipeline.runner import Runner
from raycap.progress import Progress, duration
from raycap.steps.core.contract import Context, Facts, Node, OnEpoch
from raycap.steps.core.corrections import LOST_ROWS, MADE_WITH, corrections_of
from raycap.steps.core.precisions import PRECISION, precisions_of
from raycap.steps.core.stage import StagedStep, feeds, rides
from raycap.store.checksums import Damaged
from raycap.store.leases import Lost, Seen
from raycap.store.results import PASSED, RECORD, Result, holding
from raycap.training.settings import CHECKPOINT

TIMED = "timed"
"""The fact that says what a result's `seconds` cover."""


@dataclass
class Maker:
    plan: Plan
    runtime: Runtime
    progress: Progress
    runner: Runner
    on_epoch: Mapping[str, OnEpoch]
    made: set[str] = field(default_factory=set)
    worked: set[Node] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.under_way = {node: Event() for node in self.plan.nodes}

    def compute(self, nodes: Sequence[Node], placement: Placement, on_cpus: Container[Node] = ()) -> None:
        """Several nodes are one pipeline, on the first one's workers. Those `on_cpus` do not use its GPU."""
        shown = [node for node in nodes if not rides(node)] or nodes
        began, names, bare = time.monotonic(), _names(shown), replace(placement, gpus=0)
        contexts = {node: self._context(node, bare if node in on_cpus else placement) for node in nodes}
        if placement is not ON_DRIVER:
            kinds = ", ".join(dict.fromkeys(node.step.kind for node in shown))
            self.progress.say(f"{names}: {kinds} on {placement}")
        on = "the driver" if placement is ON_DRIVER else str(placement)
        for node in nodes:
            self._complete(node, partial(_unfitted, node), partial(self._fit, contexts[node], on))
        self._complete(nodes[0], partial(self._due, nodes), partial(self._apply, contexts, on))
        for node in nodes:
            if node.keys & self.made:
                self.worked.add(node)
            self.check_rejects(node)
        self.settle()
        self.progress.say(f"{names}: done in {duration(time.monotonic() - began)}")

    def commit(self, node: Node, result: Result, facts: Facts, seconds: float) -> None:
        """It needs the lease."""
        for split in (split for split, rows in node.rows.items() if rows is result):
            facts = counted(node, split, self.plan, facts, facts[TIMED]["resumed"], self.runner.each)
        facts = facts | self._made_with(node, result)
        if "bf16" in facts:
            # An earlier attempt may have run on another device.
            facts["bf16"] |= "bf16" in facts.get(PRECISION, ())
        result.commit(self.plan.identities[result.name], facts, seconds)
        self.made.add(result.name)
        self.worked.add(node)

    def settle(self) -> None:
        """Completes the manifest of each split whose images have all been decoded."""
        for node in filter(feeds, self.plan.nodes):
            for split, rows in node.rows.items():
                if self.plan.prints and split in self.plan.undigested and rows.is_stored:
                    self.plan.prints.settle(split, self.runner.each)

    def check_rejects(self, node: Node) -> None:
        for split, result in node.rows.items() if node.step.yields == "pixels" else ():
            if result.is_stored and not self.plan.is_part:
                images = len(self.plan.corpus.splits[split].ids)
                require_few(split, images, list(result.facts["rejects"].values()), self.plan.job.max_rejects)

    def waiting(self, node: Node) -> Callable[[Seen], None]:
        return waiting_for(node.name, self.runtime, self.progress)

    def _context(self, node: Node, placement: Placement) -> Context:
        plan = self.plan
        return Context(
            node,
            plan.corpus,
            plan.job.shard_size,
            placement,
            plan.store,
            self.runtime,
            self.progress,
            self.runner,
            self.on_epoch.get(node.name),
            under_way=self.under_way[node],
            undigested=plan.undigested,
            is_part=plan.is_part,
        )

    def _due(self, nodes: Sequence[Node]) -> list[Result]:
        return [node.rows[split] for node in nodes for split in self.plan.due_splits(node)]

    def _complete(
        self, node: Node, due: Callable[[], list[Result]], make: Callable[[list[Result]], None]
    ) -> None:
        """Make what is due, under its lease. What another job has stored meanwhile is left alone."""
        while held := due():
            try:
                with holding(held, self.waiting(node)):
                    if missing := [result for result in due() if result in held]:
                        make(missing)
                return
            except Lost as error:
                self.progress.say(f"Warning: {node.name}: {error}")

    def _fit(self, context: Context, on: str, missing: list[Result]) -> None:
        (result,), began = missing, time.monotonic()
        if result.name not in self.plan.identities:
            raise Damaged(result.address, RECORD)
        timed = {"on": on, "resumed": result.exists(CHECKPOINT)}
        facts = context.node.step.fit(context) | {TIMED: timed}
        self.commit(context.node, result, facts, time.monotonic() - began)
        result.unlink(CHECKPOINT)

    def _apply(self, contexts: Mapping[Node, Context], on: str, missing: list[Result]) -> None:
        for result in missing:
            if not result.is_atomic and (damaged := result.damaged()):
                result.reopen(damaged)
        splits = {node: [split for split, each in node.rows.items() if each in missing] for node in contexts}
        splits = {node: names for node, names in splits.items() if names}
        timed = {node: {"on": on, **_work_left(contexts[node], splits[node])} for node in splits}
        head, began = next(iter(splits)), time.monotonic()
        if isinstance(step := head.step, StagedStep) and not step.stands_aside:
            fed = partial(self._context, placement=contexts[head].placement)
            made, shares = stream(
                self.plan, splits, lambda node: contexts.get(node) or fed(node), self.runner
            )
        else:
            aside = isinstance(step, StagedStep)
            applied = (
                dict.fromkeys(splits[head], Facts()) if aside else step.apply(contexts[head], splits[head])
            )
            made, shares = {(head, split): facts for split, facts in applied.items()}, {head: 1.0}
        seconds = {node: share * (time.monotonic() - began) for node, share in shares.items()}
        for part in [part for part in made if part[0] not in splits]:
            self._commit_feed(part, made.pop(part), on, seconds[part[0]])
        for (node, split), facts in made.items():
            self.commit(node, node.rows[split], facts | {TIMED: timed[node]}, seconds.get(node, 0))

    def _commit_feed(self, part: Part, facts: Facts, on: str, seconds: float) -> None:
        """Several pipelines may read the same files at once, so the lease is taken only for the record."""
        (node, split), result = part, part[0].rows[part[1]]
        images = len(self.plan.corpus.splits[split].ids)
        timed = {"on": on, "resumed": False, "images": images, "results": [result.name]}
        with holding([result], self.waiting(node)):
            if not result.is_stored:
                self.commit(node, result, facts | {PASSED: True, TIMED: timed}, seconds)
        self.check_rejects(node)

    def _made_with(self, node: Node, result: Result) -> Facts:
        corrections = [
            each for each in corrections_of(node.step) if each != LOST_ROWS or result is not node.fitted
        ]
        facts = {MADE_WITH: [each.name for each in corrections], PRECISION: precisions_of(result)}
        if len(facts[PRECISION]) > 1:
            self.progress.say(
                f"Warning: {node.name}: {result.name} was computed partly in bf16 and partly in fp32, since "
                "its workers' devices differed. Set the step's `precision` to have it computed in one."
            )
        return {name: value for name, value in facts.items() if value}


def waiting_for(name: str, runtime: Runtime, progress: Progress) -> Callable[[Seen], None]:
    """What to do while another job holds a lease: say so once, and give up if this job is cancelled."""
    told = set()

    def waiting(other: Seen) -> None:
        if runtime.cancelled.is_set():
            raise Cancelled
        if str(other) not in told:
            told.add(str(other))
            progress.say(f"{name}: waiting for {other}, which holds its lease")

    return waiting


def _names(nodes: Sequence[Node]) -> str:
    return nodes[0].name if len(nodes) == 1 else ", ".join(dict.fromkeys(node.step_name for node in nodes))


def _unfitted(node: Node) -> list[Result]:
    return [node.fitted] if node.fitted and not node.fitted.is_stored else []


def _work_left(context: Context, splits: list[str]) -> Facts:
    """The results that are applied together, and their images outside the shards that are stored already."""
    node, size, total, left = context.node, context.shard_size, 0, 0
    for split in splits:
        stored, images = node.rows[split].names(), len(context.corpus.splits[split].ids)
        total += images
        left += sum(
            min(size, images - each.number * size) for each in node.shards(split) if each.name not in stored
        )
    return {"resumed": left < total, "images": left, "results": [node.rows[split].name for split in splits]}
