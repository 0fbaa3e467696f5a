"""Says what a job would do, and whether it can."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from raycap.job.plan import demand, whole_job
from raycap.job.workspace import Workspace

if TYPE_CHECKING:
    from raycap.sizing.memory import Estimate


def describe(document: Mapping[str, Any], workspace: Workspace) -> dict[str, Any]:
    """Each step, whether it is stored, what it needs, and whether it fits the cluster. Nothing is written."""
    from raycap.estimating.assessment import Assessment

    (graph, plan), cluster = workspace.planned(document), workspace.runtime.cluster
    splits = demand(graph, whole_job(graph, workspace.corpus, plan.job.score_on))
    assessed = Assessment(plan, splits, workspace.prints, cluster)
    steps = [
        {"name": node.name, "use": node.step.kind, **vars(verdict), "estimate": _figures(verdict.estimate)}
        for node, verdict in assessed.verdicts.items()
    ]
    has_work = any(each["estimate"] for each in steps)
    return {
        "out": workspace.out.address,
        "cluster": str(cluster),
        "runnable": all(each["stored"] or (each["fits"] and not each["problem"]) for each in steps),
        "steps": steps,
        "missing": [asdict(each) for each in assessed.supplies.missing.values()],
        "memory_checked": not has_work or assessed.hardware is not None,
    }


def _figures(estimate: "Estimate | None") -> dict[str, int | None] | None:
    """In bytes. Memory is each worker's, and disk the most that the step holds in the store."""
    if estimate is None:
        return None
    return {
        "host_memory": estimate.host.total,
        "gpu_memory": estimate.gpu.total,
        "disk": estimate.disk + estimate.checkpoints,
        "weights": estimate.weights.total if estimate.weights else None,
        "trained_weights": estimate.weights.trained if estimate.weights else None,
    }
