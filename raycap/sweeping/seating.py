"""What a trial takes of the cluster, if it works in its own process, which stays warm for the next trial.

Otherwise a trial starts workers for each of its steps, which import their libraries anew.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from raycap.engine.cluster.hardware import hardware_of
from raycap.engine.resources import Cluster, Placement
from raycap.errors import InputError
from raycap.estimating.assessment import Assessment
from raycap.job.spec.schema import Sweep
from raycap.steps.core.contract import Node
from raycap.steps.core.training import TrainingStep
from raycap.sweeping import space
from raycap.sweeping.experiment import Experiment

_SHARES = (0.25, 0.5)
# A trial on a shared GPU has room for twice its estimate, and one with its own GPU for a quarter more.
_MARGIN_IF_SHARED, _MARGIN = 2, 1.25
# Estimating takes seconds, so fewer trials than this for each GPU simply take turns.
_TRIALS_TO_SHARE = 8


@dataclass(frozen=True)
class Seating:
    experiment: Experiment
    settings: Sweep
    placed: Mapping[Node, Placement]
    """A trial's steps, as a run would place them."""
    cluster: Cluster

    def for_decoding(self) -> Placement:
        placed = self.placed.values()
        return Placement(1, max(each.cpus for each in placed), max(each.gpus for each in placed))

    def for_training(self, trials: int) -> Placement | None:
        """None where one worker would be too small for a trial, or would leave GPUs idle."""
        trainings = [each for node, each in self.placed.items() if isinstance(node.step, TrainingStep)]
        if not trainings or not self._fits_one_process():
            return None
        seat, is_narrow = self.for_decoding(), all(each.workers == 1 for each in trainings)
        cards = sum(machine.gpus for machine in self.cluster.machines)
        if seat.gpus < 1 or trials < (_TRIALS_TO_SHARE if is_narrow else 1) * cards:
            return seat if is_narrow else None
        need = self._share_needed(seat)
        for share in _SHARES:
            if _MARGIN_IF_SHARED * need <= share and trials >= cards / share:
                return replace(seat, gpus=share)
        return seat if is_narrow or _MARGIN * need <= 1 else None

    def _fits_one_process(self) -> bool:
        """Not if a step has helpers, names several workers, or decodes image files on every core."""
        asked = [needs[1] for node in self.placed if (needs := node.step.needs())]
        return (
            sum(node.step.decodes_text for node in self.placed) <= 1
            and all((each.workers or 1) == 1 for each in asked)
            and not any(each.helpers or node.step.yields == "pixels" for node, each in self.placed.items())
            and not any("resources" in path.split(".") for path in self.settings.space)
        )

    def _share_needed(self, seat: Placement) -> float:
        """Of the smallest GPU, by the dry run's estimate. It is infinite if that cannot be known.

        What each swept setting adds at its worst is multiplied, since a trial may combine them.
        """
        cards = [each.gpu_memory or 0 for each in hardware_of(self.cluster) or () if each.room(seat)]
        if not (card := min(cards, default=0)):
            return float("inf")
        need = own = self._peak({}, seat)
        for path, dimension in self.settings.space.items() if own < card else ():
            need *= max([own, *self._peaks(path, dimension, seat)]) / own
        return need / card

    def _peaks(self, path: str, dimension: space.Dimension, seat: Placement) -> Iterator[float]:
        for value in space.extremes(dimension):
            with suppress(InputError):  # Such a trial fails before it takes any memory.
                yield self._peak({path: value}, seat)

    def _peak(self, values: space.Values, seat: Placement) -> float:
        plan = self.experiment.plan(values)
        assessment = Assessment(plan, defaultdict(set), self.experiment.prints, self.cluster)
        nodes = [node for node in plan.nodes if node.name in self.experiment.varied and node.step.needs()]
        peak = 1.0
        for node in (each for each in nodes if plan.place(each, self.cluster).gpus):
            try:
                found, _ = assessment.estimate(node, seat)
            except Exception:  # Any model's own code runs here, and some cannot without weights.
                found = None
            peak = max(peak, found.gpu.total if found else float("inf"))
        return peak
