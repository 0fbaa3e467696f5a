"""Computes a plan's missing results, running steps side by side where the cluster has room."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import TypeVar

from raycap.engine.cluster.runtime import Cancelled, Runtime
from raycap.engine.resources import Placement
from raycap.job.plan import ON_DRIVER, Plan
from raycap.job.rejects import require_few
from raycap.job.repair import Mender
from raycap.progress import Progress, duration
from raycap.steps.core.contract import Context, Facts, Node, OnEpoch
from raycap.steps.core.corrections import MADE_WITH
from raycap.steps.core.precisions import PRECISION, precisions_of
from raycap.steps.core.runners import Runner
from raycap.store.checksums import Damaged
from raycap.store.leases import Lost, Seen
from raycap.store.results import RECORD, Result, holding
from raycap.training.settings import CHECKPOINT

T = TypeVar("T")

TIMED = "timed"
"""The fact that says what a result's `seconds` cover."""
_WIND_DOWN_SECONDS = 20
_LOOK_SECONDS = 1


@dataclass
class Executor:
    plan: Plan
    runtime: Runtime
    progress: Progress
    on_epoch: dict[str, OnEpoch] = field(default_factory=dict)
    side_by_side: bool = True
    runner: Runner = field(default_factory=Runner)

    def __post_init__(self) -> None:
        self._mender = Mender(self.plan, self.progress, self._waiting)
        self._made: set[str] = set()
        self._worked: set[Node] = set()
        self._under_way = {node: Event() for node in self.plan.nodes}

    @property
    def computed(self) -> list[str]:
        """The steps that had work to do. One that another job did meanwhile had none."""
        return [node.name for node in self.plan.nodes if node in self._worked]

    def run(self) -> list[str]:
        """Returns `computed`."""
        self.plan.sound()
        self.plan.verdicts.keep(self.plan.store)
        self._mender.inspect()
        todo = [node for node in self.plan.nodes if self.plan.missing(node)]
        placed = self._placed(todo)
        for node in self.plan.nodes:
            if node not in todo:
                self._check_rejects(node)
        if stored := [node.name for node in self.plan.nodes if node not in todo]:
            self.progress.say(f"Stored already: {', '.join(stored)}")
        for node in todo:
            for why in sorted(self.plan.corrected.get(node, ())):
                self.progress.say(
                    f"{node.name} is computed again, with all that is built on it, because {why}."
                )
        if self.side_by_side:
            self._schedule(placed)
        else:
            for node in todo:
                self._alone(node)
        return self.computed

    def reading(self, work: Callable[[], T], reader: Node | None = None) -> T:
        """Do something that reads the plan's results, and compute again whatever it finds damaged."""
        while True:
            try:
                return work()
            except Damaged as damage:
                owner = self._mender.mend(damage, reader)
            if owner is not reader:
                self._alone(owner)

    def _alone(self, node: Node) -> None:
        if self.plan.missing(node):
            self.reading(partial(self._compute, node, self._placed([node])[node]), node)

    def _placed(self, nodes: list[Node]) -> dict[Node, Placement]:
        on_ray = [node for node in nodes if node.step.needs()]
        placed = self.plan.placements(on_ray, self.runtime.cluster) if on_ray else {}
        return {node: placed.get(node, ON_DRIVER) for node in nodes}

    def _schedule(self, waiting: dict[Node, Placement]) -> None:
        running: dict[Node, Placement] = {}
        ended: SimpleQueue[tuple[Node, BaseException | None]] = SimpleQueue()

        def work(node: Node, placement: Placement) -> None:
            try:
                self._compute(node, placement)
                ended.put((node, None))
            except BaseException as error:
                ended.put((node, error))

        try:
            while waiting or running:
                for node in sorted(waiting, key=lambda each: waiting[each] is not ON_DRIVER):
                    if self._can_start(node, waiting, running):
                        running[node] = waiting.pop(node)
                        Thread(target=work, args=(node, running[node]), daemon=True).start()
                try:
                    node, error = ended.get(timeout=_LOOK_SECONDS)
                except Empty:
                    continue
                placement = running.pop(node)
                if isinstance(error, Damaged):
                    owner = self._mender.mend(error, node)
                    waiting |= {node: placement} | self._placed([owner] if self.plan.missing(owner) else [])
                elif error is not None:
                    raise error
        except BaseException:
            self.runtime.cancelled.set()
            deadline = time.monotonic() + _WIND_DOWN_SECONDS
            with suppress(Empty):
                for _ in running:
                    ended.get(timeout=max(0, deadline - time.monotonic()))
            raise

    def _can_start(self, node: Node, waiting: dict[Node, Placement], running: dict[Node, Placement]) -> bool:
        def is_due(other: Node) -> bool:
            return other is not node and (other in waiting or other in running)

        # Beyond its parents, a step may read an earlier one, which is due again if it was damaged.
        if any(map(is_due, node.parents)) or any(map(is_due, node.lineage())):
            return False
        # Two steps with the same settings share their results, so the second only finds them.
        if any(node.keys & other.keys for other in running):
            return False
        on_driver = [other for other in running if running[other] is ON_DRIVER]
        busy = {other: placement for other, placement in running.items() if placement is not ON_DRIVER}
        # Steps share this process, and two threads cannot safely import torch and transformers at once.
        if waiting[node] is ON_DRIVER:
            done_importing = all(self._under_way[each].is_set() for each in busy)
            return not on_driver and (done_importing or not node.step.may_import_torch())
        if any(each.step.may_import_torch() for each in on_driver):
            return False
        return not busy or self.runtime.cluster.holds([*busy.values(), waiting[node]])

    def _compute(self, node: Node, placement: Placement) -> None:
        plan, began = self.plan, time.monotonic()
        context = Context(
            node,
            plan.corpus,
            plan.job.shard_size,
            placement,
            plan.store,
            self.runtime,
            self.progress,
            self.on_epoch.get(node.name),
            runner=self.runner,
            under_way=self._under_way[node],
        )
        if placement is not ON_DRIVER:
            self.progress.say(f"{node.name}: {node.step.kind} on {placement}")
        on = "the driver" if placement is ON_DRIVER else str(placement)
        self._complete(node, [node.fitted] if node.fitted else [], partial(self._fit, context, on))
        self._complete(node, list(node.rows.values()), partial(self._apply, context, on))
        if node.keys & self._made:
            self._worked.add(node)
        self._check_rejects(node)
        self.progress.say(f"{node.name}: done in {duration(time.monotonic() - began)}")

    def _complete(self, node: Node, results: list[Result], make: Callable[[list[Result]], None]) -> None:
        """Make what is not stored, under its lease. What another job has stored meanwhile is left alone."""
        while missing := [result for result in results if not result.is_stored]:
            try:
                with holding(missing, self._waiting(node)):
                    if missing := [result for result in missing if not result.is_stored]:
                        make(missing)
                        self._made |= {result.name for result in missing}
                return
            except Lost as error:
                self.progress.say(f"Warning: {node.name}: {error}")

    def _waiting(self, node: Node) -> Callable[[Seen], None]:
        return waiting_for(node.name, self.runtime, self.progress)

    def _fit(self, context: Context, on: str, missing: list[Result]) -> None:
        (result,), began = missing, time.monotonic()
        if result.name not in self.plan.identities:
            raise Damaged(result.address, RECORD)
        timed = {"on": on, "resumed": result.exists(CHECKPOINT)}
        facts = context.node.step.fit(context) | self._made_with(context.node, result) | {TIMED: timed}
        result.commit(self.plan.identities[result.name], facts, time.monotonic() - began)
        result.unlink(CHECKPOINT)

    def _apply(self, context: Context, on: str, missing: list[Result]) -> None:
        node = context.node
        for result in missing:
            if not result.is_atomic and (damaged := result.damaged()):
                result.reopen(damaged)
        splits = [split for split, result in node.rows.items() if result in missing]
        timed, began = {"on": on, **_work_left(context, splits)}, time.monotonic()
        applied = node.step.apply(context, splits)
        seconds = time.monotonic() - began
        for split, facts in applied.items():
            result = node.rows[split]
            result.commit(
                self.plan.identities[result.name],
                facts | self._made_with(node, result) | {TIMED: timed},
                seconds,
            )

    def _made_with(self, node: Node, result: Result) -> Facts:
        facts = {MADE_WITH: [each.name for each in node.step.corrections], PRECISION: precisions_of(result)}
        if len(facts[PRECISION]) > 1:
            self.progress.say(
                f"Warning: {node.name}: {result.name} was computed partly in bf16 and partly in fp32, since "
                "its workers' devices differed. Set the step's `precision` to have it computed in one."
            )
        return {name: value for name, value in facts.items() if value}

    def _check_rejects(self, node: Node) -> None:
        for split, result in node.rows.items() if node.step.yields == "pixels" else ():
            images = len(self.plan.corpus.splits[split].ids)
            require_few(split, images, list(result.facts["rejects"].values()), self.plan.job.max_rejects)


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


def _work_left(context: Context, splits: list[str]) -> Facts:
    """The results that are applied together, and their images outside the shards that are stored already."""
    node, total, left = context.node, 0, 0
    for split in splits:
        stored = node.rows[split].names()
        missing = [shard.number for shard in node.shards(split) if shard.name not in stored]
        total += len(context.corpus.splits[split].ids)
        left += sum(len(context.shard_ids(split, number)) for number in missing)
    return {"resumed": left < total, "images": left, "results": [node.rows[split].name for split in splits]}
