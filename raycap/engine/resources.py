"""What a step asks for, and whether a cluster can give it."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import Field, field_validator

from raycap.errors import InputError
from raycap.settings import Settings

DeviceName = Literal["auto", "cpu", "cuda"]
Work = Literal["tasks", "inference", "training"]

# Each CPU actor holds a copy of its model, so a large node gets a few actors with several cores each.
CPU_ACTORS_PER_NODE = 4
_MOST_CPUS_OF_A_GPU = 4.0
# KubeRay writes "no limit" as 2**31 - 1 nodes.
UNLIMITED_ABOVE = 1000


class Resources(Settings):
    """Whatever is left out is chosen to fill the cluster."""

    workers: int | None = Field(None, ge=1)
    """How many workers the step runs on. By default, as many as fit."""
    cpus: float | None = Field(None, gt=0)
    """The CPUs of each worker."""
    gpus: float | None = Field(None, ge=0, le=1)
    """Each worker's share of a GPU. 0 keeps the step on CPUs."""

    @field_validator("cpus")
    @classmethod
    def _whole_above_one(cls, cpus: float | None) -> float | None:
        if cpus is not None and cpus > 1 and cpus % 1:
            raise ValueError("above 1, give a whole number of CPUs")
        return cpus


class Machine(NamedTuple):
    cpus: float
    gpus: float

    def room(self, cpus: float, gpus: float) -> int:
        """For workers of this size."""
        return _room(self, cpus, gpus)


class NodeType(NamedTuple):
    machine: Machine
    most: int


@dataclass(frozen=True)
class Limits:
    """What an autoscaler may start beside the head: so many nodes of each type, and `most` in all."""

    head: Machine
    types: tuple[NodeType, ...]
    most: int = sys.maxsize

    def room(self, cpus: float, gpus: float) -> int:
        """For workers of this size, on the choice of nodes that suits them best."""
        room, left = _room(self.head, cpus, gpus), self.most
        for machine, most in sorted(self.types, key=lambda each: -_room(each.machine, cpus, gpus)):
            count = min(most, left)
            room, left = room + count * _room(machine, cpus, gpus), left - count
        return room

    def grown(self, alive: Sequence[Machine]) -> tuple[Machine, ...]:
        """The nodes that open settings fill, GPU nodes first. A type with no limit counts as it stands."""
        workers: list[Machine] = []
        for machine, most in sorted(self.types, key=lambda each: each.machine[::-1], reverse=True):
            count = min(most, self.most - len(workers))
            workers += [machine] * (count if count <= UNLIMITED_ABOVE else max(1, alive.count(machine)))
        return self.head, *workers


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: float
    gpus: float
    helpers: "Placement | None" = None

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    def __str__(self) -> str:
        own = f"{self.workers} x {self.cpus:g} CPU" + (f" + {self.gpus:g} GPU" if self.gpus else "")
        return f"{own}, and actors on {self.helpers}" if self.helpers else own


@dataclass(frozen=True)
class Cluster:
    machines: tuple[Machine, ...]
    limits: Limits | None = None
    """Set where it autoscales. `machines` is then the cluster once it has grown."""

    @classmethod
    def of(cls, alive: Sequence[Machine], limits: Limits | None) -> "Cluster":
        grown = limits.grown(alive) if limits else ()
        # Nodes that were joined by hand can take a cluster beyond its autoscaler's limits.
        return cls(max(grown, tuple(alive), key=lambda machines: _totals(machines)[::-1]), limits)

    @property
    def cpus(self) -> float:
        return sum(machine.cpus for machine in self.machines)

    @property
    def spares_gpu_nodes(self) -> bool:
        """Whether work on CPUs keeps to nodes without GPUs, and so does not start the dear ones."""
        return self.limits is not None and any(each.cpus and not each.gpus for each in self.machines)

    def __str__(self) -> str:
        (cpus, gpus), count = _totals(self.machines), len(self.machines)
        size = f"{cpus:g} CPUs and {gpus:g} GPUs on {count} node{'s' * (count > 1)}"
        if self.limits is None:
            return size
        return f"{size}, and more on demand" if self._unlimited() else f"{size} once it has scaled up"

    def place(
        self, work: Work, asked: Resources, device: DeviceName = "auto", most: int | None = None
    ) -> Placement:
        """Settle what was left open, with at most `most` workers. Refuses what can never be scheduled."""
        has_gpus = any(machine.gpus for machine in self.machines)
        on_gpu = work != "tasks" and device != "cpu" and asked.gpus != 0
        gpus = (asked.gpus or 1.0) if on_gpu and (has_gpus or device == "cuda" or asked.gpus) else 0.0
        workers = asked.workers or (1 if work == "training" and not gpus else None)
        cpus = asked.cpus or (self._cpus_of_a_gpu() if work == "training" and gpus == 1 else None)
        cpus = cpus or (1.0 if gpus or work == "tasks" else self._cpu_share(workers))
        room = fill = sum(_room(machine, cpus, gpus) for machine in self.machines)
        if self.limits:
            room = max(room, self.limits.room(cpus, gpus))
        if self.spares_gpu_nodes:
            fill = sum(_room(machine, cpus, gpus) for machine in self.machines if not machine.gpus) or fill
        placement = Placement(workers or max(1, min(fill, most or fill)), cpus, gpus)
        if placement.workers > room:
            raise InputError(f"needs {placement}, and the cluster has {self}")
        if work == "training" and placement.workers > 1 and 0 < gpus < 1:
            raise InputError("training workers cannot share a GPU")
        return placement

    def holds(self, placements: Sequence[Placement]) -> bool:
        """Whether all of these can run at once."""
        free, parts = self, [part for each in placements for part in (each, each.helpers) if part]
        for part in sorted(parts, key=lambda each: (each.gpus, each.cpus), reverse=True):
            if part.workers > sum(_room(machine, part.cpus, part.gpus) for machine in free.machines):
                return False
            free = free.without(part)
        return True

    def without(self, placement: Placement) -> "Cluster":
        """What is free once these workers run."""
        left, machines = placement.workers, []
        for machine in self.machines:
            taken = min(left, _room(machine, placement.cpus, placement.gpus))
            machines.append(
                Machine(machine.cpus - taken * placement.cpus, machine.gpus - taken * placement.gpus)
            )
            left -= taken
        endless = self._unlimited()
        return Cluster(tuple(machines), Limits(Machine(0, 0), endless) if endless else None)

    def _unlimited(self) -> tuple[NodeType, ...]:
        if self.limits is None or self.limits.most <= UNLIMITED_ABOVE:
            return ()
        return tuple(each for each in self.limits.types if each.most > UNLIMITED_ABOVE)

    def _cpus_of_a_gpu(self) -> float:
        """For a training worker's reading and collating. Half of a node's are left to other steps."""
        shares = [machine.cpus // (2 * machine.gpus) for machine in self.machines if machine.gpus]
        return max(1.0, min(_MOST_CPUS_OF_A_GPU, *shares)) if shares else 1.0

    def _cpu_share(self, workers: int | None) -> float:
        sizes = [machine.cpus for machine in self.machines if machine.cpus] or [1]
        per_node = math.ceil(workers / len(sizes)) if workers else CPU_ACTORS_PER_NODE
        return max(1.0, min(sizes) // per_node)


def _totals(machines: Sequence[Machine]) -> Machine:
    return Machine(sum(each.cpus for each in machines), sum(each.gpus for each in machines))


def _room(machine: Machine, cpus: float, gpus: float) -> int:
    by_cpu = int(machine.cpus / cpus + 1e-6)
    if not gpus:
        return by_cpu
    # A share never spans two GPUs.
    whole, part = divmod(machine.gpus + 1e-6, 1)
    return min(by_cpu, int(whole) * int(1 / gpus + 1e-6) + int(part / gpus))
