"""Calls a function on other nodes."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raycap.engine.cluster.autoscaling import machine_of
from raycap.engine.cluster.lost_nodes import Shortage
from raycap.engine.failures import explain
from raycap.engine.resources import Machine, Placement
from raycap.errors import RaycapError
from raycap.plugins.loading import with_code

T = TypeVar("T")

_MOST_HOSTS = 16
_ANSWER_SECONDS = 60


class RayNode(NamedTuple):
    id: str
    host: str
    name: str
    """The host's address, with the start of the ID where a host has several nodes."""
    machine: Machine


def alive_nodes() -> list[RayNode]:
    nodes = [
        (node["NodeID"], node["NodeManagerAddress"], node["Resources"])
        for node in ray.nodes()
        if node["Alive"]
    ]
    counts = Counter(host for _, host, _ in nodes)
    return [
        RayNode(key, host, host if counts[host] == 1 else f"{host}/{key[:6]}", machine_of(resources))
        for key, host, resources in nodes
    ]


def on_nodes(
    ask: Callable[[], T], nodes: Sequence[RayNode], seconds: float = _ANSWER_SECONDS, with_gpus: bool = False
) -> dict[RayNode, T | RaycapError]:
    """Each node's answer, or why it gave none. `with_gpus` waits for all of a node's GPUs, and takes them."""
    # A process that has opened a GPU keeps memory on it, so it ends with its call.
    task = ray.remote(max_calls=int(with_gpus), max_retries=0)(lambda: ask())
    calls = {
        node: task.options(
            num_cpus=0,
            num_gpus=node.machine.gpus if with_gpus else 0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        ).remote()
        for node in nodes
    }
    late = ray.wait(list(calls.values()), num_returns=len(calls), timeout=seconds)[1] if calls else []
    answers: dict[RayNode, T | RaycapError] = {}
    for node, call in calls.items():
        if call in late:
            ray.cancel(call, force=True)
            busy = " Other work may hold its GPUs." if with_gpus and node.machine.gpus else ""
            answers[node] = NoAnswer(f"The node gave no answer in {seconds:g} seconds.{busy}")
            continue
        try:
            answers[node] = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            answers[node] = explain(error, "It")
        except ray.exceptions.RayError as error:
            answers[node] = NoAnswer(str(explain(error, "Its process")))
    return answers


class NoAnswer(RaycapError):
    """The node is slow or busy, or is just leaving."""


def granted_gpus() -> int:
    """How many GPUs Ray has given to the task that asks."""
    return len(ray.get_gpu_ids())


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
    return next(_answers([work], placement))


def on_free_cores(works: Sequence[Callable[[], T]]) -> Iterator[T]:
    """Each on a core of its own. The answers come in their order."""
    return _answers(works, Placement(1, 1, 0))


def _answers(works: Sequence[Callable[[], T]], placement: Placement) -> Iterator[T]:
    task = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus)(lambda work: work())
    calls, shortage = deque(task.remote(with_code(work)) for work in works), Shortage(placement)
    try:
        while calls:
            if ray.wait([calls[0]], timeout=1)[0]:
                yield ray.get(calls.popleft())
            elif shortage.has_lasted():
                raise shortage.error()
    except ray.exceptions.RayError as error:
        raise explain(error, "A worker") from error
    finally:
        for call in calls if ray.is_initialized() else ():
            ray.cancel(call)


def on_a_worker_group(work: Callable[[], T], placement: Placement, scratch: str, seconds: float) -> list[T]:
    """Each worker's answer, from inside one torch process group."""
    from ray.util.queue import Queue

    from raycap.engine.train import train_on_workers

    answers, deadline = Queue(actor_options={"num_cpus": 0}), time.monotonic() + seconds

    def watch(_: object) -> None:
        if time.monotonic() > deadline:
            raise NoAnswer(
                f"{placement} did not finish in {seconds:g} seconds. Other work may hold the cluster, "
                "or a firewall may keep the workers apart."
            )

    try:
        train_on_workers(lambda _: answers.put(work()), placement, scratch, 0, watch)
        return list(answers.get_nowait_batch(placement.workers))
    finally:
        answers.shutdown()
