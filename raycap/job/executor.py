"""Computes a plan's missing results, running steps side by side where the cluster has room."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TypeVar

from raycap.engine import local
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Cluster, Machine, Placement
from raycap.job.execution.increments import Increments
from raycap.job.execution.making import Maker
from raycap.job.execution.preflight import require_reachable_models, require_whole_models
from raycap.job.execution.repair import Mender
from raycap.job.plan import ON_DRIVER, Plan
from raycap.pipeline.fuse import Fusing
from raycap.pipeline.room import Room, loaded_by
from raycap.pipeline.runner import Runner
from raycap.pretrained import Source
from raycap.progress import Progress
from raycap.steps.core.contract import Node, OnEpoch
from raycap.steps.core.stage import rides
from raycap.store.checksums import Damaged

T = TypeVar("T")
Turn = tuple[Node, ...]
"""One step, or several that run as a pipeline."""

_WIND_DOWN_SECONDS = 20
_LOOK_SECONDS = 1


@dataclass
class Executor:
    plan: Plan
    runtime: Runtime
    progress: Progress
    on_epoch: dict[str, OnEpoch] = field(default_factory=dict)
    side_by_side: bool = True
    runner: Runner | None = None
    claim: Callable[[set[str]], None] = lambda results: None
    """Is told of the results that it reads or makes on the way to the plan's own."""
    trains_on: Cluster | None = None
    """The part of the cluster that a sweep's trial was given, if it trains in its own process."""

    def __post_init__(self) -> None:
        self.runner = self._runner = self.runner or Runner(self.runtime)
        self._room, self.each = Room(self.runtime), self._runner.each
        self._maker = Maker(self.plan, self.runtime, self.progress, self.runner, self.on_epoch)
        self._mender = Mender(self.plan, self.progress, self._maker.waiting)
        self._trains_long = False

    @property
    def computed(self) -> list[str]:
        """The steps that had work to do. One that another job did meanwhile had none."""
        return [node.name for node in self.plan.nodes if node in self._maker.worked and not rides(node)]

    def run(self) -> list[str]:
        """Returns `computed`. The GPUs' workers last until then."""
        with closing(self._runner):
            return self._run()

    def _run(self) -> list[str]:
        plan = self.plan.sound()
        plan.verdicts.keep(plan.store)
        self._mender.inspect()
        todo = [node for node in plan.nodes if plan.missing(node)]
        # A sweep's trials and a finished run use models that have been loaded before.
        is_first = self.side_by_side and not plan.is_part
        if is_first and all(node.fit.name in plan.identities for node in plan.nodes if node.fitted):
            require_whole_models(todo, self.runtime)
        placed = self._placed(todo)
        if is_first and self.runtime.has_ray and not self.runtime.is_own_machine:
            require_reachable_models(placed)
        for node in plan.nodes:
            if node not in todo:
                self._maker.check_rejects(node)
        if stored := [node.name for node in plan.nodes if node.keys and node not in todo and not rides(node)]:
            self.progress.say(f"Stored already: {', '.join(stored)}")
        for node in todo:
            for why in sorted(plan.corrected.get(node, ())):
                self.progress.say(
                    f"{node.name} is computed again, with all that is built on it, because {why}."
                )
        if self.side_by_side:
            if plan.prints and not plan.is_part:
                increments = Increments(plan, plan.prints, self._maker, self.claim)
                increments.reuse(lambda part: self.reading(partial(self._run_part, part)))
            self._schedule({node: placed[node] for node in todo if plan.is_due(node)})
        else:
            for node in todo:
                self._alone(node)
        return self.computed

    def _run_part(self, part: Plan) -> None:
        try:
            replace(self, plan=part)._run()
        except Damaged:
            # It may lie in a fit or its pool, which only this plan can mend, and then the work goes on.
            self.runtime.cancelled.clear()
            raise

    def reading(self, work: Callable[[], T], reader: Node | None = None) -> T:
        """Do something that reads the plan's results, and compute again whatever it finds damaged."""
        while True:
            try:
                return work()
            except Damaged as damage:
                owner = self._mender.mend(damage, reader)
            if owner is not reader:
                with closing(self._runner):
                    self._alone(owner)

    def _alone(self, node: Node) -> None:
        if self.plan.is_due(node):
            for parent in node.parents:
                self._alone(parent)
            self.reading(partial(self._maker.compute, [node], self._placed([node])[node]), node)

    def _cluster(self) -> Cluster:
        """Ray is not started until a step repays it."""
        if self.runtime.can_do_without_ray(self.plan.job.device):
            self.runtime.hush()
            return Cluster((Machine(local.cores(), 0),))
        return self.runtime.cluster

    def _placed(self, nodes: list[Node]) -> dict[Node, Placement]:
        on_workers = [node for node in nodes if node.step.needs()]
        placed = self.plan.placements(on_workers, self._cluster()) if on_workers else {}
        if self.trains_on:
            placed |= self.plan.placements(filter(_trains, nodes), self.trains_on)
        return {node: placed.get(node, ON_DRIVER) for node in nodes}

    def _schedule(self, waiting: dict[Node, Placement]) -> None:
        running: dict[Turn, Placement] = {}
        ended: SimpleQueue[tuple[Turn, BaseException | None]] = SimpleQueue()

        def work(turn: Turn, placement: Placement, on_cpus: set[Node]) -> None:
            began = time.monotonic()
            try:
                self._maker.compute(turn, placement, on_cpus)
                self._trains_long |= _trains(turn[0]) and time.monotonic() - began > local.REPAYS_SECONDS
                ended.put((turn, None))
            except BaseException as error:
                ended.put((turn, error))

        try:
            while waiting or running:
                while ended.empty() and (turn := self._next(waiting, running)):
                    if self.runtime.is_alone and self._trains_beside_others(turn[0], waiting):
                        self.runtime.start()
                    running[turn] = waiting[turn[0]]
                    on_cpus = {node for node in turn if not waiting.pop(node).gpus}
                    self._runner.ahead = _models_for_gpus(waiting)
                    # Until Ray is up, steps take turns on this thread, from which alone they can start it.
                    if self.runtime.is_alone:
                        work(turn, running[turn], on_cpus)
                    else:
                        Thread(target=work, args=(turn, running[turn], on_cpus), daemon=True).start()
                try:
                    turn, error = ended.get(timeout=_LOOK_SECONDS)
                except Empty:
                    continue
                del running[turn]
                if isinstance(error, Damaged):
                    self._mender.mend(error, turn[0])
                    busy = {node for each in running for node in each}
                    waiting = self._placed(
                        [n for n in self.plan.nodes if n not in busy and self.plan.is_due(n)]
                    )
                elif error is not None:
                    raise error
        except BaseException:
            self.runtime.cancelled.set()
            deadline = time.monotonic() + _WIND_DOWN_SECONDS
            with suppress(Empty):
                for _ in running:
                    ended.get(timeout=max(0, deadline - time.monotonic()))
            raise

    def _next(self, waiting: dict[Node, Placement], running: dict[Turn, Placement]) -> Turn:
        busy = [node for turn in running for node in turn]
        due, taken = {*waiting, *busy}, {key for node in busy for key in node.keys}

        def is_ready(node: Node) -> bool:
            # Beyond its parents, a step may read an earlier one, which is due again if it was damaged.
            # Two steps with the same settings share their results, so the second only finds them.
            is_free = due.isdisjoint(node.parents) and taken.isdisjoint(node.keys)
            return is_free and due.isdisjoint(node.lineage()[:-1])

        fusing, incomplete = Fusing(waiting, due, self.plan.passes_to, self._room.holds), list[Node]()
        for node in sorted(waiting, key=lambda each: waiting[each] is not ON_DRIVER):
            if (
                is_ready(node)
                and not fusing.awaits_a_ride(node)
                and self._has_room(node, waiting[node], running)
            ):
                siblings = fusing.siblings(node)
                heads = [node, *filter(is_ready, siblings)]
                if len(heads) > len(siblings):
                    return tuple(fusing.pipeline_from(heads))
                incomplete = incomplete or heads
        # A step waits for its siblings only while other work can bring them nearer.
        return tuple(fusing.pipeline_from(incomplete)) if incomplete and not running else ()

    def _has_room(self, node: Node, placement: Placement, running: dict[Turn, Placement]) -> bool:
        on_driver = [turn[0] for turn in running if running[turn] is ON_DRIVER]
        busy = {turn[0]: each for turn, each in running.items() if each is not ON_DRIVER}
        # Steps share this process, and two threads cannot safely import torch and transformers at once.
        if placement is ON_DRIVER:
            done_importing = all(self._maker.under_way[each].is_set() for each in busy)
            return not on_driver and (done_importing or not node.step.may_import_torch())
        if any(each.step.may_import_torch() for each in on_driver):
            return False
        return not busy or self._cluster().holds([*busy.values(), placement])

    def _trains_beside_others(self, node: Node, waiting: dict[Node, Placement]) -> bool:
        """Whether Ray would repay its start. Small models from scratch are first tried here."""
        if not (_trains(node) and (self._trains_long or any(each.models for each in node.lineage()))):
            return False
        others = (each for each in waiting if _trains(each) and node not in each.lineage())
        return any(self._cluster().holds([waiting[node], waiting[each]]) for each in others)


def _models_for_gpus(waiting: dict[Node, Placement]) -> list[Source]:
    """Those of the next step that takes a GPU."""
    node = next((each for each in waiting if waiting[each].gpus), None)
    return [source for each in loaded_by(node) for source in each.models.values()] if node else []


def _trains(node: Node) -> bool:
    needs = node.step.needs()
    return needs is not None and needs[0] == "training"
