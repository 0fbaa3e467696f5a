"""How much memory the cluster's nodes and their GPUs have. It takes no GPU, and imports no torch."""

import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from raycap.engine import ray_internals
from raycap.engine.resources import Cluster, Machine, Placement


class Hardware(NamedTuple):
    name: str
    machine: Machine
    memory: int
    gpu_memory: int | None
    """Of its largest GPU, where the driver tells."""

    def room(self, placement: Placement) -> int:
        """How many such workers its CPUs and GPUs hold."""
        return self.machine.room(placement.cpus, placement.gpus)


def this_machine() -> Hardware:
    return Hardware("driver", Machine(0, 0), *_sizes())


def hardware_of(cluster: Cluster) -> list[Hardware] | None:
    """None if a kind of node that the cluster counts on is not up, or does not answer."""
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        return None
    from raycap.engine.cluster.remote_calls import alive_nodes, on_nodes

    answers = on_nodes(_sizes, alive_nodes())
    sizes = {node: answer for node, answer in answers.items() if not isinstance(answer, Exception)}
    found = [Hardware(node.name, node.machine, *answer) for node, answer in sizes.items()]
    if cluster.limits is None:
        return found if sorted(each.machine for each in found) == sorted(cluster.machines) else None
    # The nodes that an autoscaler will start are like those of their type that are up.
    like = {each.machine: each for each in found}
    if not like.keys() >= set(cluster.machines):
        return None
    return [like[each]._replace(name=str(number)) for number, each in enumerate(cluster.machines)]


def _sizes() -> tuple[int, int | None]:
    """A container's limit counts, where it has one."""
    memory, query = (
        int(ray_internals.find("memory")()),
        ["--query-gpu=memory.total", "--format=csv,noheader,nounits"],
    )
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        listed = subprocess.run(["nvidia-smi", *query], capture_output=True, check=True, timeout=30).stdout
        return memory, max(map(int, listed.split())) * 2**20
    return memory, None
