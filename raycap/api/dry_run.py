"""Says what a job would do, and whether it can."""

from collections.abc import Mapping
from typing import Any

from raycap.errors import InputError
from raycap.job.workspace import Workspace
from raycap.steps.core.contract import Node


def describe(document: Mapping[str, Any], workspace: Workspace) -> dict[str, Any]:
    """Each step, whether it is stored, and whether it fits the cluster. Nothing is written."""
    (_, plan), cluster = workspace.planned(document), workspace.runtime.cluster

    def step(node: Node) -> dict[str, Any]:
        problem, fits, where = plan.problems.get(node), True, "the driver"
        stored = problem is None and not plan.missing(node)
        try:
            where = str(plan.place(node, cluster)) if node.step.needs() else where
        except InputError as error:
            fits, where = False, str(error)
        return {
            "name": node.name,
            "use": node.step.kind,
            "stored": stored,
            "fits": fits,
            "on": where,
            "problem": problem,
        }

    steps = [step(node) for node in plan.nodes]
    runnable = all(each["stored"] or (each["fits"] and not each["problem"]) for each in steps)
    return {"out": workspace.out.address, "cluster": str(cluster), "runnable": runnable, "steps": steps}
