"""Computes a plan's missing results, running steps side by side where the cluster has room."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from threading import Thread

from raycap.engine.resources import Placement
from raycap.engine.runtime import Runtime
from raycap.job.plan import ON_DRIVER, Plan
from raycap.job.rejects import require_few
from raycap.progress import Progress, duration
from raycap.steps.base import Facts, Node
from raycap.steps.context import Context, OnEpoch
from raycap.training.settings import CHECKPOINT

TIMED = "timed"
"""The fact that says what a result's `seconds` cover."""
_WIND_DOWN_SECONDS = 20


@dataclass
class Executor:
    plan: Plan
    runtime: Runtime
    progress: Progress
    hold: Callable[[str], AbstractContextManager[None]] = lambda key: nullcontext()
    """Keeps a result from others who might compute it at the same time."""
    on_epoch: dict[str, OnEpoch] = field(default_factory=dict)
    side_by_side: bool = True

    def run(self) -> list[str]:
        """Returns the names of the steps that had work to do."""
        self.plan.sound()
        todo = [node for node in self.plan.nodes if self.plan.missing(node)]
        on_ray = [node for node in todo if node.step.needs()]
        placed = self.plan.placements(on_ray, self.runtime.cluster) if on_ray else {}
        for node in self.plan.nodes:
            if node not in todo:
                self._check_rejects(node)
        if stored := [node.name for node in self.plan.nodes if node not in todo]:
            self.progress.say(f"Stored already: {', '.join(stored)}")
        if self.side_by_side:
            self._schedule({node: placed.get(node, ON_DRIVER) for node in todo})
        else:
            for node in todo:
                self._compute(node, placed.get(node, ON_DRIVER))
        return [node.name for node in todo]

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
                node, error = ended.get()
                del running[node]
                if error is not None:
                    raise error
        except BaseException:
            self.runtime.cancelled.set()
            deadline = time.monotonic() + _WIND_DOWN_SECONDS
            with suppress(Empty):
                for _ in running:
                    ended.get(timeout=max(0, deadline - time.monotonic()))
            raise

    def _can_start(self, node: Node, waiting: dict[Node, Placement], running: dict[Node, Placement]) -> bool:
        if any(parent in waiting or parent in running for parent in node.parents):
            return False
        # Two steps with the same settings share their results, so the second only finds them.
        if any(node.keys & other.keys for other in running):
            return False
        busy = [placement for placement in running.values() if placement is not ON_DRIVER]
        if waiting[node] is ON_DRIVER:
            # One at a time: they share this process, and importing large libraries is not thread-safe.
            return not running
        return len(busy) == len(running) and (not busy or self.runtime.cluster.holds([*busy, waiting[node]]))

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
        )
        if placement is not ON_DRIVER:
            self.progress.say(f"{node.name}: {node.step.kind} on {placement}")
        on = "the driver" if placement is ON_DRIVER else str(placement)
        with self.hold(min(node.keys)):
            if node.fitted and not node.fitted.is_stored:
                timed, fitting = {"on": on, "resumed": node.fitted.exists(CHECKPOINT)}, time.monotonic()
                facts = node.step.fit(context) | {TIMED: timed}
                node.fitted.commit(plan.identities[node.fitted.name], facts, time.monotonic() - fitting)
                node.fitted.remove(CHECKPOINT)
            if splits := [split for split, result in node.rows.items() if not result.is_stored]:
                timed, applying = {"on": on, **_work_left(context, splits)}, time.monotonic()
                applied = node.step.apply(context, splits)
                seconds = time.monotonic() - applying
                for split, facts in applied.items():
                    result = node.rows[split]
                    result.commit(plan.identities[result.name], facts | {TIMED: timed}, seconds)
        self._check_rejects(node)
        self.progress.say(f"{node.name}: done in {duration(time.monotonic() - began)}")

    def _check_rejects(self, node: Node) -> None:
        for split, result in node.rows.items() if node.step.yields == "pixels" else ():
            images = len(self.plan.corpus.splits[split].ids)
            require_few(split, images, list(result.facts["rejects"].values()), self.plan.job.max_rejects)


def _work_left(context: Context, splits: list[str]) -> Facts:
    """The results that are applied together, and their images outside the shards that are stored already."""
    node, total, left = context.node, 0, 0
    for split in splits:
        stored = node.rows[split].names()
        missing = [shard.number for shard in node.shards(split) if shard.name not in stored]
        total += len(context.corpus.splits[split].ids)
        left += sum(len(context.shard_ids(split, number)) for number in missing)
    return {"resumed": left < total, "images": left, "results": [node.rows[split].name for split in splits]}
