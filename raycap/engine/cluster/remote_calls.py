"""Calls a function on other nodes."""

from collections.abc import Callable
from typing import TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raycap.engine.failures import explain
from raycap.engine.resources import Placement

T = TypeVar("T")

_MOST_HOSTS = 16
_ANSWER_SECONDS = 60


def other_hosts() -> dict[str, str]:
    """The address and ID of a node on each of some other machines that can run steps."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    hosts = {node["NodeManagerAddress"]: node["NodeID"] for node in nodes}
    hosts.pop(ray.util.get_node_ip_address(), None)
    return dict(list(hosts.items())[:_MOST_HOSTS])


def on_other_hosts(ask: Callable[[], T]) -> dict[str, T]:
    """Each machine's answer. One that is slow, or is just leaving, gives none."""
    asked = {
        ray.remote(lambda: ask())
        .options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
        .remote(): host
        for host, node in other_hosts().items()
    }
    answers = {}
    for call in ray.wait(list(asked), num_returns=len(asked), timeout=_ANSWER_SECONDS)[0] if asked else ():
        try:
            answers[asked[call]] = ray.get(call)
        except ray.exceptions.RayError:
            continue
    return answers


def on_a_worker(work: Callable[[], T], placement: Placement) -> T:
    task = ray.remote(lambda: work()).options(num_cpus=placement.cpus, num_gpus=placement.gpus)
    try:
        result: T = ray.get(task.remote())
    except ray.exceptions.RayError as error:
        raise explain(error, "A worker") from error
    return result
