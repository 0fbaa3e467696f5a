"""Finds the node types and limits of a cluster's autoscaler. Ray has no one place that tells them."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from raycap.engine import ray_internals
from raycap.engine.resources import Limits, Machine, NodeType
from raycap.errors import InputError
from raycap.files import reading

CONFIG_VARIABLE = "RAYCAP_AUTOSCALING_CONFIG"
_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_notes = ray_internals.HeadNotes()


def machine_of(resources: Mapping[str, float]) -> Machine:
    return Machine(resources.get("CPU", 0), resources.get("GPU", 0))


def autoscaler_limits() -> Limits | None:
    """None where the cluster has a fixed size, or where the driver's node cannot know."""
    context = ray.get_runtime_context()
    key = f"raycap-limits-{context.get_job_id()}"
    if ray_internals.is_worker():
        # A sweep's trials place steps too, and go by what their driver has found.
        if not (stored := _notes.get(key)):
            return None
        head, types, most = json.loads(stored)
        return Limits(Machine(*head), tuple(NodeType(Machine(*kind), count) for kind, count in types), most)
    if ray_internals.started_own_head():
        # This process has started its Ray, whatever cluster the machine belongs to.
        return None
    named = os.environ.get(CONFIG_VARIABLE)
    if (
        limits := _of_file(named)
        if named
        else _of_launcher(context.gcs_address) or _reported() or _of_kuberay()
    ):
        _notes.put(key, json.dumps([limits.head, limits.types, limits.most]))
    return limits


def limits_of(config: Mapping[str, Any]) -> Limits | None:
    """`config` is a file of Ray's cluster launcher, or a KubeRay RayCluster."""
    if config.get("kind") == "RayCluster":
        if not config["spec"].get("enableInTreeAutoscaling"):
            return None
        # A suspended group starts no pods. The other two values are Kubernetes' defaults.
        groups = [
            {"minReplicas": 0, "maxReplicas": 2**31 - 1, **group}
            for group in config["spec"].get("workerGroupSpecs", [])
            if not group.get("suspend")
        ]
        types = ray_internals.kuberay_node_types({**config["spec"], "workerGroupSpecs": groups})
        config = {"available_node_types": types, "head_node_type": "headgroup", "max_workers": sys.maxsize}
    # Ray's launcher allows two workers in all unless it is told otherwise.
    most, head, kinds = (
        int(config.get("max_workers", 2)),
        config["head_node_type"],
        config["available_node_types"],
    )
    workers = [
        NodeType(machine_of(kind["resources"]), int(kind.get("max_workers", 0 if name == head else most)))
        for name, kind in kinds.items()
    ]
    return Limits(machine_of(kinds[head]["resources"]), tuple(each for each in workers if each.most), most)


def _of_file(file: str) -> Limits | None:
    with reading(file):
        text = Path(file).expanduser().read_text("utf-8")
    try:
        return limits_of(yaml.safe_load(text))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is neither a RayCluster nor a cluster launcher's file in which each node type has "
            f"`resources` ({type(error).__name__})."
        ) from error


def _of_launcher(gcs_address: str) -> Limits | None:
    """On the head of a cluster from `ray up`, by the file that its autoscaler is running on."""
    flag = "--autoscaling-config="
    for process in psutil.process_iter(["cmdline"]):
        if f"--gcs-address={gcs_address}" in (words := process.info["cmdline"] or ()):
            for word in words:
                if word.startswith(flag):
                    with suppress(InputError):
                        return _of_file(word.removeprefix(flag))
    return None


def _reported() -> Limits | None:
    """Managed platforms report their node groups to the head. Ray's own autoscalers do not."""
    if not (groups := ray_internals.reported_node_groups()):
        return None
    types = [
        NodeType(machine_of(group.resources), sys.maxsize if group.max_count < 0 else group.max_count)
        for group in groups
        if group.max_count
    ]
    return Limits(Machine(0, 0), tuple(types))


def _of_kuberay() -> Limits | None:
    """The head pod of an autoscaling RayCluster may read that resource. Other pods may not."""
    if not (name := os.environ.get("RAY_CLUSTER_NAME")) or not _NAMESPACE.is_file():
        return None
    try:
        return limits_of(
            ray_internals.kubernetes_resource(_NAMESPACE.read_text().strip(), f"rayclusters/{name}")
        )
    except (OSError, KeyError, ValueError):
        return None
