"""Judges each step of a plan: its models, its place on the cluster, its memory and its disk.

Disk is checked only for a local store. A node that an autoscaler has yet to start cannot be compared with,
and a GPU without `nvidia-smi` is taken to be large enough. The estimates leave out a CPU decoder's packed
copy of its weights, a reward's own actors, and all but one image of a study's prompt. A sweep is judged by
the job's own settings, and not by each trial's.

MedCLIP, MedImageInsight, BLEURT, AlignScore and MedCAT packs are checked only when a real run loads them.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from raycap.engine.cluster.hardware import Hardware, hardware_of, this_machine
from raycap.engine.resources import Cluster, Placement
from raycap.errors import InputError
from raycap.estimating.fitting import Shortfall, gigabytes, remedy, shortfall
from raycap.estimating.missing import supplies_of
from raycap.estimating.passes import likely_plan
from raycap.files import is_local
from raycap.job.fingerprints import Fingerprints
from raycap.job.plan import Plan
from raycap.pretrained import Source
from raycap.sizing.memory import Estimate
from raycap.sizing.sizes import Sizes, Unknown
from raycap.steps.captions.vision_tokens import VisionTokens
from raycap.steps.core.contract import Node
from raycap.steps.core.training import TrainingStep
from raycap.training.settings import Training

_TOO_MANY_FOR_CPUS = 10**9


@dataclass
class Verdict:
    stored: bool
    problem: str | None
    on: str = "the driver"
    fits: bool = True
    doubtful: bool = False
    """It fits only if the estimate is too high, or the estimate leaves out a model that is missing."""
    estimate: Estimate | None = None
    passes: str | None = None
    """How a training is likely to divide a step on its GPUs."""
    notes: list[str] = field(default_factory=list)
    """Why it does not fit, or may not."""
    fix: list[str] = field(default_factory=list)
    """Assignments for `--set`, with which it fits."""


class Assessment:
    def __init__(
        self, plan: Plan, splits: Mapping[Node, set[str]], prints: Fingerprints, cluster: Cluster
    ) -> None:
        """`splits` are those whose rows the job needs of each step."""
        self.plan, self.cluster = plan, cluster
        self.verdicts = {
            node: Verdict(node not in plan.problems and not plan.missing(node), plan.problems.get(node))
            for node in plan.nodes
        }
        stored = {node for node, verdict in self.verdicts.items() if verdict.stored}
        self.supplies = supplies_of(plan.nodes, prints, stored)
        usable = {node.name: self._usable_models(node) for node in plan.nodes}
        images = {node.name: self._images(node, splits[node]) for node in plan.nodes}
        self.sizes = Sizes(plan.corpus, plan.job.shard_size, usable, images)
        self.disk = 0
        """What the steps so far will add to the store."""
        for node in plan.nodes:
            self._judge(node)

    @cached_property
    def hardware(self) -> list[Hardware] | None:
        return hardware_of(self.cluster)

    @cached_property
    def free_disk(self) -> int | None:
        """None for a store that is not on a disk of this machine."""
        if not is_local(self.plan.store.fs):
            return None
        folder = Path(self.plan.store.path)
        return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free

    def estimate(self, node: Node, placement: Placement) -> tuple[Estimate | None, str | None]:
        """With the passes that it is for, if the step will fit them to its GPUs."""
        step, nodes = node.step, (placement.gpus and self.hardware) or ()
        cards = [each.gpu_memory for each in nodes if each.room(placement)]

        def trained(settings: Training) -> Estimate:
            changed = replace(node, step=step.model_copy(update={"train": settings}))
            if (found := changed.step.estimate(changed, placement, self.sizes)) is None:
                raise Unknown
            return found

        try:
            memory = placement.gpus * min(filter(None, cards), default=0)
            if not (memory and isinstance(step, TrainingStep) and step.sizes_passes(node, self.sizes)):
                return step.estimate(node, placement, self.sizes), None
            plan, found = likely_plan(step.train, placement.workers, memory, trained)
        except Unknown:
            return None, None
        return found, plan.described(step.train, placement.workers)

    def _usable_models(self, node: Node) -> dict[str, Source]:
        """Also notes the step's own problem, which goes before its wait for another."""
        verdict, models = self.verdicts[node], self.supplies.models[node]
        wrong = (
            [] if verdict.stored else node.step.model_faults(models) or node.step.checkpoint_faults(models)
        )
        lacks = [] if verdict.problem else [str(each) for each in self.supplies.lacks.get(node, ())]
        if wrong or lacks:
            verdict.problem = "\n".join(wrong or lacks[:1])
        elif not verdict.problem and not verdict.stored:
            held = (each.name for each in node.parents if self.verdicts[each].problem)
            verdict.problem = next((f"waits for {name}" for name in held), None)
        return {} if wrong else models

    def _images(self, node: Node, splits: set[str]) -> int:
        corpus = self.plan.corpus
        to_do = (split for split in splits if split not in node.rows or not node.rows[split].is_stored)
        stored = (split for split in to_do if (node, split) not in self.plan.may_pass)
        return sum(len(corpus.splits[split].ids) for split in stored if split in corpus.splits)

    def _judge(self, node: Node) -> None:
        verdict = self.verdicts[node]
        try:
            placement = self.plan.place(node, self.cluster)
        except InputError as error:
            verdict.fits, verdict.on = False, str(error)
            return
        verdict.on = str(placement) if node.step.needs() else verdict.on
        if verdict.stored:
            return
        try:
            found, verdict.passes = self.estimate(node, placement)
        except Exception as error:  # Any model's own code runs here, and some cannot without weights.
            verdict.notes.append(f"It has no estimate: {str(error).partition(chr(10))[0]}")
            return
        if found is None:
            return
        verdict.estimate = found
        lack = self._shortfall(found, placement)
        verdict.doubtful = bool(lack) or node in self.supplies.lacks
        if lack:
            verdict.fits = not lack.is_plain
            verdict.fix = self._fix(node, placement)
            advice = "" if verdict.fix else " It needs larger nodes or a smaller model."
            verdict.notes.append(
                f"It {'does' if lack.is_plain else 'may'} not fit: it needs {lack.said}.{advice}"
            )
        weights = found.weights.total if found.weights else 0
        if isinstance(node.step, TrainingStep) and not placement.gpus and weights > _TOO_MANY_FOR_CPUS:
            verdict.notes.append(
                f"It trains on CPUs, with {weights / 1e9:.1f} billion weights. `raycap bench` can time that."
            )
        self._judge_disk(node, found)

    def _shortfall(self, found: Estimate, placement: Placement) -> Shortfall | None:
        nodes = self.hardware if placement.workers else [this_machine()]
        return shortfall(found, placement, nodes or ())

    def _fix(self, node: Node, placement: Placement) -> list[str]:
        def fits(changed: Node) -> bool:
            placed = self.plan.place(changed, self.cluster)
            found, _ = self.estimate(changed, placed)
            return found is not None and not self._shortfall(found, placed)

        return [_assignment(node, *change) for change in remedy(node, placement, fits) or ()]

    def _judge_disk(self, node: Node, found: Estimate) -> None:
        """A step that is refused takes nothing from those after it."""
        verdict = self.verdicts[node]
        written = sum(entry.size for each in self.plan.missing(node) for entry in each.files().values())
        left, peak = max(0, found.disk - written), max(0, found.disk + found.checkpoints - written)
        if self.free_disk is None or not peak or self.disk + peak <= self.free_disk:
            self.disk += left
            return
        verdict.fits = False
        verdict.notes.append(
            f"It does not fit: it needs about {gigabytes(peak)} in the store, whose disk will have "
            f"{gigabytes(self.free_disk - self.disk)} free. --store can name a larger one."
        )
        if isinstance(node.step, VisionTokens):
            verdict.fix.append(_assignment(node, "store", False))


def _assignment(node: Node, path: str, value: object) -> str:
    return f"{node.step_name}.{path}={value if isinstance(value, str) else json.dumps(value)}"
