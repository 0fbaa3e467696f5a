"""Copes with lost nodes: keeps state off them, waits a while for others, and then goes on with fewer."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from raycap.engine.resources import Cluster, Machine, Placement
from raycap.errors import InputError, RaycapError

NODE_WAIT = "RAYCAP_NODE_WAIT_SECONDS"
_DEFAULT_WAIT_SECONDS = 900
_LOOK_SECONDS = 2

_log = logging.getLogger(__name__)
# Sets of nodes that one wait has not seen grow, so that each later step does not wait again.
_settled: set[frozenset[str]] = set()


def beside_caller(actor: type) -> Any:
    """An actor class that takes no CPU and runs on the caller's node, so that it lasts as long."""
    return ray.remote(num_cpus=0, label_selector=callers_node())(actor)


def callers_node() -> dict[str, str]:
    """As a label selector."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


class Shortage:
    """Times how long the living nodes have been too few for a placement. Busy nodes count as enough."""

    def __init__(self, placement: Placement) -> None:
        self.placement, self.patience = placement, _patience()
        self.looked = -float("inf")
        self.since: float | None = None
        self.nodes: frozenset[str] = frozenset()
        self.room = placement.workers
        """How many of the workers fit."""

    def has_lasted(self) -> bool:
        """Looks at the cluster, if it has not just done so."""
        if time.monotonic() - self.looked >= _LOOK_SECONDS:
            self._look()
        if self.since is None:
            return False
        if time.monotonic() - self.since >= self.patience:
            _settled.add(self.nodes)
            return True
        return self.room > 0 and self.nodes in _settled

    def error(self) -> RaycapError:
        least = replace(self.placement, workers=1)
        return RaycapError(
            f"For {self.patience:g} seconds the cluster has had no room for {least}. Finished work is kept: "
            f"add nodes and run the same command again. {NODE_WAIT} sets this wait."
        )

    def _look(self) -> None:
        alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        cluster = Cluster(tuple(Machine(each.get("CPU", 0), each.get("GPU", 0)) for each in alive.values()))
        self.looked, self.nodes = time.monotonic(), frozenset(alive)
        self.room = _room(cluster, self.placement)
        if self.room == self.placement.workers:
            self.since = None
        elif self.since is None:
            self.since = self.looked
            if not self.room or self.nodes not in _settled:
                _log.warning(
                    f"Waiting up to {self.patience:g} seconds for nodes: the work needs {self.placement}, "
                    f"and the cluster has {cluster}."
                )


def await_room(wanted: Placement, tick: Callable[[], None]) -> Placement:
    """`wanted` once the cluster has the nodes for it, or after the wait as many of its workers as fit."""
    shortage, demand = Shortage(wanted), None
    try:
        while not shortage.has_lasted() and shortage.room < wanted.workers:
            # An autoscaler adds nodes only for work that is pending.
            demand = demand or ray.util.placement_group(
                [{"CPU": wanted.cpus, "GPU": wanted.gpus}] * wanted.workers
            )
            tick()
            time.sleep(_LOOK_SECONDS / 4)
    finally:
        if demand is not None and ray.is_initialized():
            ray.util.remove_placement_group(demand)
    if not shortage.room:
        raise shortage.error()
    if shortage.room < wanted.workers:
        _log.warning(f"Going on with {shortage.room} of {wanted.workers} workers.")
    return replace(wanted, workers=shortage.room)


def _room(cluster: Cluster, placement: Placement) -> int:
    if placement.helpers:
        if not cluster.holds([placement.helpers]):
            return 0
        cluster = cluster.without(placement.helpers)
    counts = range(placement.workers, 0, -1)
    return next((n for n in counts if cluster.holds([Placement(n, placement.cpus, placement.gpus)])), 0)


def _patience() -> float:
    given = os.environ.get(NODE_WAIT) or _DEFAULT_WAIT_SECONDS
    try:
        if (seconds := float(given)) >= 0:
            return seconds
    except ValueError:
        pass
    raise InputError(f"{NODE_WAIT} is a number of seconds, not '{given}'.")
