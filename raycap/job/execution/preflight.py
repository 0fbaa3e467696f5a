"""Tries a job's models before any work, so that one which cannot be used does not fail it hours later."""

from collections.abc import Iterable, Mapping
from functools import partial

from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.pipeline.room import loaded_by
from raycap.pretrained import Source, require_access
from raycap.steps.core.contract import Node

_MOST_HOSTS = 16


def require_whole_models(nodes: Iterable[Node], runtime: Runtime) -> None:
    """A step that has stored anything has loaded its models before."""
    for node in nodes:
        if node.models and not any(each and each.is_stored for each in (node.fitted, *node.rows.values())):
            runtime.hush()
            for fault in node.step.checkpoint_faults(node.models):
                raise InputError(f"steps.{node.name}: {fault}")


def require_reachable_models(placed: Mapping[Node, Placement]) -> None:
    """Asks a worker on each machine that a step may run on. One that is slow to answer is passed over."""
    from raycap.engine.cluster.remote_calls import alive_nodes, on_nodes

    for on_gpus in (True, False):
        sources = {
            source
            for node, placement in placed.items()
            if placement.workers and bool(placement.gpus) == on_gpus
            for each in loaded_by(node)
            for field, source in each.models.items()
            if (each is node or each.step.still_reads(field)) and not field.endswith("_tokenizer")
        }
        machines = alive_nodes() if sources else []
        hosts = {
            each.host: each for each in machines if (each.machine.gpus if on_gpus else each.machine.cpus)
        }
        for asked, refusal in on_nodes(partial(_refusal, sources), [*hosts.values()][:_MOST_HOSTS]).items():
            if isinstance(refusal, str):
                raise InputError(f"On the node {asked.name}: {refusal}")


def _refusal(sources: Iterable[Source]) -> str | None:
    try:
        for source in sorted(sources, key=str):
            require_access(source)
    except InputError as error:
        return str(error)
    return None
